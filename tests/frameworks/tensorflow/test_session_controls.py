import contextlib

import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import TrackerHook
from tf_model import Model, next_of, ones, run, session, v1


def adadelta_losses(epsilon, *callbacks):
    with tf.Graph().as_default():
        model, history = Model(), ss.History()
        loss = tf.square(model.weight, name="loss")
        with tf.control_dependencies([loss]):
            train_op = v1.train.AdadeltaOptimizer(1.0, epsilon=epsilon()).minimize(loss, model.step)
        run(train_op, 3, TrackerHook(ss.Tracker([history, *callbacks])))
    return history.window()["loss"].tolist()


def test_eps_decays_when_it_is_a_variable_of_any_name():
    class AtOnce(ss.Callback):
        def on_begin(self, tracker):
            tracker.controls.scale("eps", 0.25)

    decayed = adadelta_losses(lambda: v1.Variable(0.25, trainable=False), AtOnce())
    assert decayed == adadelta_losses(lambda: 0.0625) != adadelta_losses(lambda: 0.25)


def test_a_constant_is_refused_at_the_start():
    with pytest.raises(ValueError, match="'eps' is compiled into a constant.*tf.Variable"):
        adadelta_losses(lambda: 0.25, ss.Decay("eps", 0.5, ss.At(100)))


def test_a_snapshot_is_a_plain_checkpoint(tmp_path):
    tracker = ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(2))])
    run(Model().build().train_op, 3, TrackerHook(tracker))
    assert tf.train.load_variable(str(tmp_path / "s" / "model.ckpt"), "weight") == 0.25


def test_an_action_between_two_sessions_waits_for_the_second(tmp_path):
    history, model = ss.History(), Model().build()
    restore = ss.RestoreWeights(tmp_path / "s", ss.Above("error", 1))
    tracker = ss.Tracker([history, ss.Snapshot(tmp_path / "s", ss.At(1)), restore])
    with tracker:
        run(model.train_op, 3, TrackerHook(tracker), checkpoint_dir=str(tmp_path / "own"))
        with pytest.warns(UserWarning, match="when training next begins"):
            tracker.report(error=2)
        with tf.Graph().as_default():
            train_op = Model().build().train_op
            run(train_op, 1, TrackerHook(tracker), checkpoint_dir=str(tmp_path / "own"))
    assert history.window()["loss"].tolist() == [1, 1 / 4, 1 / 16, 1 / 4]


@pytest.mark.parametrize(
    ("scale", "lost"),
    [
        (lambda: 1.0, []),
        (lambda: next_of(ones(9))(), ["the input's position"]),
        (lambda: tf.random.uniform([], dtype=tf.float64), ["the graph's random ops"]),
    ],
)
def test_a_resume_says_what_it_cannot_restore(scale, lost, tmp_path, caplog):
    for _ in range(2):
        with tf.Graph().as_default():
            callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())]
            run(Model().build(scale()).train_op, 1, TrackerHook(ss.Tracker(callbacks)))
    said = [message for message in caplog.messages if "not restored" in message]
    assert len(said) == len(lost)
    assert all(part in line for part, line in zip(lost, said))


@pytest.mark.usefixtures("control_flow")
@pytest.mark.parametrize("has_dropout", [False, True])
def test_dropout_is_noticed_in_a_branch_and_under_an_optimizer_of_plain_assigns(
    has_dropout, tmp_path, caplog
):
    step, weight = v1.train.get_or_create_global_step(), v1.Variable(tf.random.normal([8]))
    read = tf.identity(weight)
    dropped = (lambda: tf.nn.dropout(read, rate=0.5)) if has_dropout else (lambda: read * 2)
    output = tf.cond(v1.placeholder_with_default(True, []), dropped, lambda: read)
    update = tf.group(weight.assign(weight - output), step.assign(step + 1))
    for _ in range(2):
        callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())]
        run(update, 1, TrackerHook(ss.Tracker(callbacks), {}))
    assert ("random ops" in caplog.text) == has_dropout


@pytest.mark.parametrize("first", [True, False])
def test_a_finished_run_trains_no_further_step(first, tmp_path):
    history = ss.History()
    for _ in range(2):
        with tf.Graph().as_default():
            saving = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.AtEnd())]
            hooks = [
                TrackerHook(ss.Tracker([history, *saving])),
                v1.train.StopAtStepHook(last_step=3),
            ]
            run(Model().build().train_op, 9, *(hooks if first else hooks[::-1]))
    assert history.window().steps.tolist() == [1, 2, 3]


def test_each_tracker_goes_on_from_its_own_state_beside_the_checkpoint(tmp_path):
    def start():
        with tf.Graph().as_default():
            trackers = ss.Tracker(), ss.Tracker()
            train_op = Model().build().train_op
            scaffold = v1.train.Scaffold(saver=v1.train.Saver(max_to_keep=2))
            options = {"checkpoint_dir": str(tmp_path), "save_checkpoint_steps": 2}
            run(train_op, 3, *map(TrackerHook, trackers), scaffold=scaffold, **options)
        return [tracker.run_id for tracker in trackers]

    ids = start()
    assert start() == ids != ids[::-1]
    states = sorted(path.name for path in tmp_path.glob("*.stepsignal.json"))
    assert states == [f"model.ckpt-{step}.stepsignal.json" for step in (5, 6)]


def test_a_state_that_cannot_be_saved_does_not_end_training(tmp_path):
    tracker = ss.Tracker()
    tracker.state["lock"] = object()
    with pytest.warns(UserWarning, match="lock.*afresh"):
        run(Model().build().train_op, 2, TrackerHook(tracker), checkpoint_dir=str(tmp_path))
    assert tracker.step == 2


def test_restoring_the_weights_includes_their_moving_averages(tmp_path):
    model, averages = Model().build(), v1.train.ExponentialMovingAverage(0.5)
    with tf.control_dependencies([model.train_op]):
        train_op = averages.apply([model.weight])
    saving = [ss.Snapshot(tmp_path / "s", ss.At(1)), ss.RestoreWeights(tmp_path / "s", ss.AtEnd())]
    run(train_op, 3, TrackerHook(ss.Tracker(saving)), checkpoint_dir=str(tmp_path / "own"))
    for name in ("weight", averages.average_name(model.weight)):
        saved = tf.train.load_variable(str(tmp_path / "s" / "model.ckpt"), name)
        assert tf.train.load_variable(str(tmp_path / "own"), name) == saved >= 0.5


@pytest.mark.parametrize("change", ["nothing", "callbacks", "run file"])
@pytest.mark.parametrize("crashes", [False, True])
def test_another_program_does_not_inherit_a_finished_run(change, crashes, tmp_path, recwarn):
    def start(name, *callbacks, fails=False):
        tracker = ss.Tracker([ss.JsonLines(tmp_path / name), *callbacks])
        with tf.Graph().as_default(), contextlib.suppress(ZeroDivisionError):
            train_op = Model().build().train_op
            options = {"checkpoint_dir": str(tmp_path / "own"), "save_checkpoint_steps": 1}
            with session(TrackerHook(tracker), **options) as monitored:
                monitored.run(train_op)
                if fails:
                    raise ZeroDivisionError
        return tracker.run_id

    first = start("a.jsonl", fails=crashes)
    name, more = "b.jsonl" if change == "run file" else "a.jsonl", change == "callbacks"
    second = start(name, *[ss.StopWhen(ss.At(9))] * more)
    assert (second == first) == (crashes or change == "nothing")
    assert any("have changed" in str(one.message) for one in recwarn) == (crashes and more)


def test_a_kill_while_a_checkpoint_is_rewritten_loses_nothing(tmp_path):
    class Killed(v1.train.Saver):
        def save(self, session, path, global_step=None, **options):
            if global_step == 2 and (tmp_path / "model.ckpt-2.index").exists() and kills:
                (tmp_path / "model.ckpt-2.index").write_bytes(b"")
                raise ZeroDivisionError
            return super().save(session, path, global_step, **options)

    def start(steps):
        with tf.Graph().as_default():
            best, train_op = tmp_path / "best", Model().build().train_op
            restore = ss.RestoreWeights(best, ss.AtEnd())
            hook = TrackerHook(ss.Tracker([history, ss.Snapshot(best, ss.At(1)), restore]))
            scaffold = v1.train.Scaffold(saver=Killed(max_to_keep=1))
            run(train_op, steps, hook, checkpoint_dir=str(tmp_path), scaffold=scaffold)

    history, kills = ss.History(), True
    with pytest.raises(ZeroDivisionError):
        start(2)
    kills = False
    start(1)
    assert history.window().steps.tolist() == [1, 2, 3]
    assert history.window()["loss"].tolist() == [1, 1 / 4, 1 / 4]
    assert [path.name for path in tmp_path.glob("*.index")] == ["model.ckpt-3.index"]
