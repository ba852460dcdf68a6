import pytest
import tensorflow as tf

import stepsignal as ss
from helpers import Stages, check_demo, check_page
from stepsignal.adapters.tensorflow import TrackerHook
from tf_model import Model, next_of, ones, quartering, run, session, v1


def tracked(*callbacks, tensors=None, **options):
    history = ss.History()
    tracker = ss.Tracker([history, *callbacks], flush_every=10)
    return TrackerHook(tracker, tensors, **options), history


@pytest.mark.parametrize("resource", [True, False])
def test_the_step_is_never_stale_and_needs_no_second_run(resource):
    model = Model(resource).build()
    hook, history = tracked(tensors=["loss:0", "global_step:0", model.weight])
    with session(hook) as monitored:
        raw, runs = hook.tracker.native, []
        raw.run = lambda *args, run=raw.run, **options: runs.append(1) or run(*args, **options)
        for _ in range(200):
            monitored.run(model.train_op)
    window = history.window()
    assert window.steps.tolist() == window["global_step"].tolist() == list(range(1, 201))
    assert window["loss"].tolist() == quartering(1, 200)
    assert window["weight"].tolist() == [0.5**step for step in range(1, 201)]
    assert len(runs) == 200


@pytest.mark.usefixtures("control_flow")
def test_a_run_that_only_reads_is_no_step_and_neither_trains_nor_takes_a_batch():
    model = Model().build(next_of(ones(3))())
    stop = v1.train.StopAtStepHook(last_step=100)
    hook, history = tracked(dependencies=model.train_op)
    with session(stop, hook) as monitored:
        for _ in range(3):
            monitored.run({"nested": [model.train_op.name]})
            step, _, _ = monitored.run([model.step, model.weight, stop._global_step_tensor])
    assert step == 3
    assert history.window()["loss"].tolist() == quartering(1, 3)


def test_another_train_op_is_never_run():
    model = Model().build()
    other = v1.get_variable("other", initializer=1.0)
    other_op = v1.train.GradientDescentOptimizer(0.25).minimize(tf.square(other), var_list=[other])
    with tf.control_dependencies([other_op]):
        after_other = tf.constant(1.0) + 0
    hook, history = tracked(tensors={"loss": model.loss, "x": after_other, "other": other})
    with pytest.warns(UserWarning, match=r"\['x'\] are not recorded"):
        run(model.train_op, 2, hook)
    assert history.window()["other"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["assign", "no increment", "no global step"])
def test_train_ops_of_other_kinds(kind):
    if kind == "no global step":
        weight = v1.get_variable("weight", initializer=1.0, use_resource=True)
        with tf.control_dependencies([tf.square(weight, name="loss")]):
            train_op = weight.assign(weight * 0.5)
    else:
        model = Model().build(count=False)
        train_op = model.train_op
        if kind == "assign":
            train_op = tf.group(train_op, model.step.assign(model.step + 1))
    hook, history = tracked()
    run(train_op, 3, hook)
    assert history.window().steps.tolist() == [1, 2, 3]
    assert history.window()["loss"].tolist() == quartering(1, 3)


def test_accumulation_over_runs_is_one_step_with_the_mean_loss():
    model, scale = Model(), v1.placeholder(tf.float64, [])
    total = v1.get_variable("total", initializer=tf.constant(0.0, tf.float64), trainable=False)
    loss = tf.square(model.weight * scale, name="loss")
    accumulate = total.assign_add(tf.gradients(loss, model.weight)[0])
    apply = v1.train.GradientDescentOptimizer(0.0).apply_gradients(
        [(total + 0, model.weight)], model.step
    )
    _, validate = v1.metrics.mean(loss)
    hook, history = tracked()
    with session(hook) as monitored:
        for _ in range(2):
            monitored.run(validate, {scale: 100})
            for value in (1, 3):
                monitored.run(accumulate, {scale: value})
            monitored.run(apply)
    assert history.window().steps.tolist() == [1, 2]
    assert history.window()["loss"].tolist() == [5, 5]


@pytest.mark.usefixtures("control_flow")
def test_without_an_outfeed_a_loop_gives_its_last_step():
    _, last_loss = Model().loop(4)
    hook, history = tracked(tensors={"loss": last_loss})
    run(last_loss, 2, hook)
    assert history.window().steps.tolist() == [4, 8]
    assert history.window()["loss"].tolist() == [0.25**3, 0.25**7]


def test_setting_the_global_step_moves_the_position_without_a_row():
    model = Model().build()
    jump = model.step.assign(50)
    hook, history = tracked()
    with session(hook) as monitored:
        for fetch in (model.train_op, jump, model.train_op):
            monitored.run(fetch)
    assert history.window().steps.tolist() == [1, 51]


def test_one_hook_serves_graphs_in_turn_and_follows_a_restore(tmp_path):
    hook, history = tracked()
    for _ in range(2):
        hook.tracker.step = 0
        with tf.Graph().as_default():
            run(Model().build().train_op, 3, hook, checkpoint_dir=str(tmp_path))
    assert history.window().steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert history.window()["loss"].tolist() == quartering(1, 6)


def test_a_recovery_goes_back_within_the_same_run(tmp_path):
    class PreemptOnce(v1.train.SessionRunHook):
        runs = 0

        def before_run(self, run_context):
            self.runs += 1
            if self.runs == 8:
                raise tf.errors.AbortedError(None, None, "preempted")

    stages, path = Stages(), tmp_path / "run.jsonl"
    hook, history = tracked(stages, ss.JsonLines(path))
    options = {"checkpoint_dir": str(tmp_path), "save_checkpoint_steps": 5}
    run(Model().build().train_op, 10, hook, PreemptOnce(), **options)
    assert history.window().steps.tolist() == [1, 2, 3, 4, 5, 6, 7, 6, 7, 8]
    assert ss.read_run(path)["loss"].tolist() == quartering(1, 8)
    assert stages.count("begin") == stages.count("end") == 1


@pytest.mark.parametrize("error", [ZeroDivisionError(), KeyboardInterrupt()])
def test_a_crash_closes_the_run_before_it_reaches_the_caller(error):
    stages, model = Stages(), Model().build()
    hook, history = tracked(stages)
    with pytest.raises(type(error)), session(hook) as monitored:
        for _ in range(7):
            monitored.run(model.train_op)
        raise error
    assert len(history.window()) == 7
    assert stages.exit_error is error


def test_a_stop_between_two_runs_costs_no_further_step():
    model = Model().build()
    hook, _ = tracked()
    with session(hook) as monitored:
        while not monitored.should_stop():
            monitored.run(model.train_op)
            if hook.tracker.step == 4:
                hook.tracker.request_stop("enough")
        assert monitored.run(model.step) == 4


def test_training_stops_at_the_total():
    history = ss.History()
    run(Model().build().train_op, 9, TrackerHook(ss.Tracker([history], total_steps=4)))
    assert history.window()["loss"].tolist() == quartering(1, 4)


def test_the_callers_list_of_hooks_and_the_savers_listeners_are_left_as_they_were(tmp_path):
    model, listeners = Model().build(), [v1.train.CheckpointSaverListener()]
    saver = v1.train.CheckpointSaverHook(
        str(tmp_path), save_steps=2, saver=v1.train.Saver(), listeners=listeners
    )
    hook, history = tracked()
    hooks = [saver, hook, hook]
    with v1.train.MonitoredSession(hooks=hooks) as monitored:
        for _ in range(3):
            monitored.run(model.train_op)
    assert history.window()["loss"].tolist() == quartering(1, 3)
    assert (hooks, len(listeners)) == ([saver, hook, hook], 1)


def test_epochs_end_after_their_validation():
    stages, model = Stages(), Model().build()
    stop = ss.when((2, "epoch"))(lambda tracker: tracker.request_stop("two"))
    hook, history = tracked(stages, stop, steps_per_epoch=2)
    with session(hook) as monitored:
        while not monitored.should_stop():
            monitored.run(model.train_op)
            if hook.tracker.step % 2 == 0:
                hook.tracker.report(weight=monitored.run(model.weight))
    assert history.window().epochs.tolist() == [0, 0, 1, 1]
    assert stages.seen[-4:-1] == ["report window [4]", "train epoch_end 4", "train end 4"]


def test_several_unrelated_losses_are_not_guessed_at():
    model = Model()
    for scale in (1.0, 2.0):
        v1.losses.add_loss(model.weight * scale)
    with pytest.warns(UserWarning, match="several losses"):
        tracked()[0].begin()


@pytest.mark.usefixtures("control_flow")
def test_bad_tensors_fail_at_begin():
    model = Model()
    model.loop(2)
    tf.constant(1.0, name="accuracy")
    with tf.Graph().as_default():
        foreign = tf.constant(1.0)
    for tensor, message in [
        ("acuracy:0", "nearest names.*'accuracy:0'"),
        (model.loss, "Outfeed"),
        (model.loss.name, "Outfeed"),
        (foreign, "not from the graph"),
    ]:
        with pytest.raises(ValueError, match=message):
            tracked(tensors={"x": tensor})[0].begin()
    with pytest.raises(ValueError, match="reserved"):
        tracked(tensors={"step": model.step})
    with pytest.raises(TypeError, match="got 3"):
        tracked(tensors=[3])


def test_the_demo_learns(tmp_path):
    check_demo("tensorflow", tmp_path)


def test_the_examples_in_the_manual(tmp_path):
    sections = "Plain sessions", "Monitored sessions", "Ascend"
    check_page("docs/tensorflow.md", tmp_path, *sections, session=3, monitored=20, outfeed=10)
