"""Reports, actions between sessions, and restarts. Each epoch of two steps quarters the weight."""

import contextlib
import os
import signal

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from helpers import firings
from stepsignal.adapters.tensorflow import TrackerHook
from stepsignal.testing import Job
from stepsignal.testing.stopping_contract import ending_by_sigterm
from tf_estimator import estimator
from tf_model import ones, v1
from tf_recipes import Recipe, batches_of, dtype_of

WORSE = {"name": "eval/output", "mode": "max"}  # so the first epoch stays the best


def train_in_epochs(folder, epochs, *callbacks, after_training=None, after_evaluation=None):
    model = estimator(folder / "model")
    tracker = ss.Tracker([ss.JsonLines(folder / "run.jsonl"), *callbacks])
    hook = TrackerHook(tracker)
    with tracker:
        for _ in tracker.epochs(epochs):
            model.train(lambda: ones(2), [hook])
            if after_training:
                after_training(tracker)
            results = model.evaluate(lambda: ones(1), hooks=[hook])
            if after_evaluation:
                after_evaluation(tracker, results)
    return tracker


def train_and_evaluate(folder, *callbacks, **options):
    hook = TrackerHook(ss.Tracker([ss.JsonLines(folder / "run.jsonl"), *callbacks], **options))
    tf.estimator.train_and_evaluate(
        estimator(folder / "model", save_checkpoints_steps=2),
        tf.estimator.TrainSpec(lambda: ones(-1), 100, [hook]),
        tf.estimator.EvalSpec(lambda: ones(1), hooks=[hook], throttle_secs=0),
    )


def saved(path, name="weight"):
    return tf.train.load_variable(str(path), name)


def test_the_loop_may_report_values_of_its_own_beside_the_metrics(tmp_path):
    def report(tracker, results):
        tracker.report({"own": 1})

    (missed, steps), (own_missed, own_steps) = (
        firings(ss.Stalled(**WORSE)),
        firings(ss.Stalled("own", mode="min")),
    )
    train_in_epochs(tmp_path, 2, missed, own_missed, after_evaluation=report)
    assert steps == own_steps == [4]
    reports = ss.read_run(tmp_path / "run.jsonl", "report")
    assert reports["eval/output"].tolist() == [1 / 4, 1 / 16]


def test_a_test_run_or_an_older_checkpoint_is_no_best_score(tmp_path):
    model, history = estimator(tmp_path), ss.History()
    improved, steps = firings(ss.Improved(**WORSE))
    hook = TrackerHook(ss.Tracker([history, improved]))
    with hook.tracker:
        model.train(lambda: ones(2), [hook])
        model.evaluate(lambda: ones(1), hooks=[hook], name="test")
        model.evaluate(lambda: ones(1), None, [hook], str(tmp_path / "model.ckpt-0"))
        assert steps == []
        model.evaluate(lambda: ones(1), hooks=[hook], name="validation")
    assert steps == [2]
    assert history.window("report")["test/output"].tolist() == [1 / 4]
    assert history.window("report")["eval/output"].tolist() == [1, 1 / 4]


def test_actions_after_the_last_session_reach_the_checkpoint(tmp_path):
    first, lowest = tmp_path / "first", tmp_path / "lowest"
    train_in_epochs(
        tmp_path,
        2,
        ss.Snapshot(first, ss.Improved(**WORSE)),
        ss.Snapshot(lowest, ss.Improved("eval/loss")),
        ss.Decay("lr", 0.5, ss.Stalled(**WORSE)),
        ss.RestoreWeights(first, ss.AtEnd()),
    )
    assert saved(lowest / "model.ckpt") == 1 / 16
    assert [saved(tmp_path / "model", name) for name in ("weight", "lr", "global_step")] == [
        1 / 4,
        1 / 8,
        4,
    ]


@pytest.mark.filterwarnings("ignore:.*has not appeared")  # at the end of each training
def test_each_call_may_be_a_run_of_its_own_and_each_start_a_process(tmp_path):
    for _ in range(2):
        keep = [ss.Snapshot(tmp_path / "best", ss.Improved(**WORSE))]
        hooks = [TrackerHook(ss.Tracker([*keep, ss.Decay("lr", 0.5, ss.Stalled(**WORSE))]))]
        model = estimator(tmp_path / "model").train(lambda: ones(2), hooks)
        model.evaluate(lambda: ones(1), hooks=hooks)
        assert saved(tmp_path / "best" / "model.ckpt") == 1 / 4
    assert saved(tmp_path / "model", "lr") == 1 / 8
    with pytest.warns(UserWarning, match="no model is in training"):
        model.evaluate(lambda: ones(1).map(lambda x: 100 * x), hooks=hooks)  # other data
    assert saved(tmp_path / "best" / "model.ckpt") == 1 / 4


def test_a_resume_does_not_wind_back_the_last_epoch(tmp_path):
    for epochs in (1, 2):
        path = tmp_path / "epoch-{epoch}"
        train_in_epochs(tmp_path, epochs, ss.Resume(path), ss.Snapshot(path, (1, "epoch")))
    assert ss.read_run(tmp_path / "run.jsonl").epochs.tolist() == [0, 0, 1, 1]
    assert saved(tmp_path / "epoch-2" / "model.ckpt") == 1 / 16


@pytest.mark.parametrize("stop_at", [2, 99], ids=["stopped early", "at its last epoch"])
def test_a_finished_loop_over_epochs_writes_and_counts_nothing_more(stop_at, tmp_path):
    def start():
        saving = ss.Resume(tmp_path / "s", keep_stop=True), ss.Snapshot(tmp_path / "s", ss.AtEnd())
        tracker = train_in_epochs(tmp_path, 2, *saving, ss.StopWhen(ss.At(stop_at)))
        return tracker.step, tracker.epoch, (tmp_path / "run.jsonl").read_bytes()

    assert start() == start()


@pytest.mark.parametrize("crash", ["after_training", "after_evaluation", "none"])
def test_a_restart_from_model_dir_goes_on_with_epochs_patience_and_best(crash, tmp_path):
    def fail(tracker, *results):
        if tracker.step == 4:
            raise ZeroDivisionError

    def start(epochs, **options):
        keep = ss.Snapshot(tmp_path / "best", ss.Improved(**WORSE))
        decay = ss.Decay("lr", 0.5, ss.Stalled(**WORSE))
        return train_in_epochs(tmp_path, epochs, keep, decay, **options)

    if crash == "none":
        assert [start(2).epoch, start(2).epoch] == [2, 2]  # the second has nothing left to do
    else:
        with pytest.raises(ZeroDivisionError):
            start(3, **{crash: fail})
    assert start(3).epoch == 3
    assert ss.read_run(tmp_path / "run.jsonl").epochs.tolist() == [0, 0, 1, 1, 2, 2]
    assert saved(tmp_path / "best" / "model.ckpt") == 1 / 4
    assert saved(tmp_path / "model", "lr") == 0.25 / 4
    assert saved(tmp_path / "model") == 0.75**2 / 16


def test_train_and_evaluate_goes_on_with_the_decay_of_its_last_checkpoint(tmp_path):
    def start(fail_at):
        decay = ss.Decay("lr", 0.5, ss.Stalled(**WORSE))
        fail = ss.when(ss.At(fail_at))(lambda tracker: 1 / 0)
        train_and_evaluate(tmp_path, decay, fail, ss.StopWhen(ss.Stalled(patience=2, **WORSE)))

    with pytest.raises(ZeroDivisionError):
        start(fail_at=5)
    start(fail_at=99)
    reports = ss.read_run(tmp_path / "run.jsonl", "report")
    assert reports["eval/output"].tolist() == [1 / 4, 1 / 16, 0.75**2 / 16]


def test_a_finished_run_that_evaluates_again_counts_no_further_miss(tmp_path):
    for _ in range(2):
        train_and_evaluate(tmp_path, ss.Decay("lr", 0.5, ss.Stalled(**WORSE)), total_steps=4)
        assert [saved(tmp_path / "model", name) for name in ("global_step", "lr")] == [4, 1 / 8]


@pytest.mark.parametrize("recipe", ["accumulation", "skipped update", "own schedule", "two passes"])
def test_a_recipe_has_its_own_losses(recipe, tmp_path):
    job, history = Job(tmp_path, recipe=recipe), ss.History()
    batches = [x for done in range(6) for x in batches_of(job, done)]
    if recipe == "skipped update":
        batches.insert(2, 1e18)

    def model_fn(features, mode):
        built = Recipe(job, features)
        return tf.estimator.EstimatorSpec(mode, loss=built.loss, train_op=built.runs[0])

    tf.estimator.Estimator(model_fn, str(tmp_path)).train(
        lambda: tf.data.Dataset.from_tensor_slices(tf.constant(batches, dtype_of(job))),
        [TrackerHook(ss.Tracker([history]))],
    )
    expected = [job.loss_of(step) for step in range(1, 7)]
    assert history.window()["loss"].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["test", "holdout"])
def test_averages_come_once_and_those_of_a_test_do_not_steer(name, tmp_path):
    model, history = estimator(tmp_path), ss.History()
    (by_loss, steps), (by_own, own_steps) = (
        firings(ss.Improved(f"eval/{n}", mode="min")) for n in ("loss", "y")
    )
    tracker = ss.Tracker([history, ss.Averages("loss", "y"), by_loss, by_own])
    hooks = [TrackerHook(tracker, {"loss": "loss", "y": "output"})]
    with tracker:
        for evaluation in ("first", "second"):
            model.train(lambda: ones(2), hooks)
            model.evaluate(lambda: ones(2), hooks=hooks, name=evaluation)
        warning = pytest.warns(UserWarning, match="'holdout' counts as a test, because 'second'")
        with warning if name == "holdout" else contextlib.nullcontext():
            model.evaluate(lambda: ones(2).map(lambda x: x / 2), hooks=hooks, name=name)
    assert steps == own_steps == [2, 4]
    reports = history.window("report")
    assert reports["eval/loss"].tolist() == [1 / 16, 1 / 256]
    assert reports["test/loss"].tolist() == [1 / 1024]


def test_an_evaluation_without_a_batch_has_no_score(tmp_path):
    model, history = estimator(tmp_path), ss.History()
    hooks = [TrackerHook(ss.Tracker([history]))]
    model.train(lambda: ones(2), hooks)
    model.evaluate(lambda: ones(0), hooks=hooks)
    assert len(history.window("report")) == 0


@pytest.mark.filterwarnings("ignore:.*has not appeared")
def test_an_evaluation_after_a_skipped_training_goes_on_with_best_and_patience(tmp_path):
    def start(*max_steps, evaluates=True):
        (improved, bests), (missed, misses) = (
            firings(ss.Improved(**WORSE)),
            firings(ss.Stalled(**WORSE)),
        )
        model, hooks = estimator(tmp_path), [TrackerHook(ss.Tracker([improved, missed]))]
        for limit in max_steps:
            model.train(lambda: ones(-1), hooks, max_steps=limit)
            if evaluates:
                model.evaluate(lambda: ones(1), hooks=hooks)
        return bests, misses

    assert start(2) == ([2], [])
    assert start(2, 2, 4) == ([], [4])
    start(6, evaluates=False)
    assert start(6) == ([], [6])


def test_a_loop_that_skips_its_first_trainings_counts_each_evaluation_once(tmp_path):
    def start(epochs):
        stop = ss.StopWhen(ss.Stalled(patience=2, **WORSE))
        keep = ss.Snapshot(tmp_path / "best", ss.Improved(**WORSE))
        model, tracker = estimator(tmp_path / "model"), ss.Tracker([stop, keep])
        hooks = [TrackerHook(tracker)]
        with tracker:
            for epoch in tracker.epochs(epochs):
                model.train(lambda: ones(-1), hooks, max_steps=2 * (epoch + 1))
                model.evaluate(lambda: ones(1), hooks=hooks)
        return tracker.step, tracker.stop_requested

    assert start(2) == (4, False)
    assert not start(1)[1]  # nothing trains
    assert start(9) == (6, True)
    assert saved(tmp_path / "best" / "model.ckpt") == 1 / 4


@pytest.mark.parametrize("max_times", [0, 1])
def test_a_rollback_comes_before_the_error_for_a_nan(max_times, tmp_path):
    history, path = ss.History(), tmp_path / "snapshots" / "{step}"
    model = estimator(tmp_path / "model", save_checkpoints_steps=1)
    rollback = ss.Rollback(path, ss.Spike(), max_times=max_times)
    callbacks = [history, ss.Snapshot(path, ss.Every(2, at_start=True)), rollback]
    batches = tf.data.Dataset.from_tensor_slices
    with (
        contextlib.nullcontext()
        if max_times
        else pytest.raises(v1.train.NanLossDuringTrainingError)
    ):
        model.train(
            lambda: batches(np.array([1, 1, 1, np.nan, 1])),
            [TrackerHook(ss.Tracker([*callbacks, ss.OptimizerSettings()]))],
        )
    expected = [1, 1 / 4, 1 / 16, np.nan, *[1 / 16] * max_times]
    np.testing.assert_equal(history.window()["loss"], expected)
    assert history.window()["lr"].tolist() == [0.25] * len(expected)
    assert not max_times or saved(tmp_path / "model" / "model.ckpt-4") == 1 / 4


def test_an_evaluation_may_come_before_the_first_step(tmp_path):
    model, history = estimator(tmp_path), ss.History()

    @ss.when(ss.Every(100, at_start=True))
    def evaluate(tracker):
        model.evaluate(lambda: ones(1), hooks=hooks)

    hooks = [TrackerHook(ss.Tracker([history, evaluate]))]
    model.train(lambda: ones(2), hooks)
    assert history.window("report").steps.tolist() == [0]
    assert history.window("report")["eval/loss"].tolist() == [1]
    assert history.window()["loss"].tolist() == [1, 1 / 4]


def test_after_sigterm_model_dir_has_that_step_and_the_evaluations_keep_theirs(tmp_path):
    def start(signal_at):
        @ss.when(ss.Every(1))
        def preempt(tracker):
            if tracker.step == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

        hook = TrackerHook(ss.Tracker([*ss.defaults(tmp_path), preempt]))
        tf.estimator.train_and_evaluate(
            estimator(tmp_path / "model", save_checkpoints_steps=3),
            tf.estimator.TrainSpec(lambda: ones(-1), 7, [hook]),
            tf.estimator.EvalSpec(lambda: ones(1), hooks=[hook], throttle_secs=0),
        )

    for step in (2, 3, 4):
        with ending_by_sigterm():
            start(step)
        assert saved(tmp_path / "model", "global_step") == step
        assert saved(tmp_path / "model") == 0.5**step
    start(None)
    assert ss.read_run(tmp_path / "run.jsonl")["loss"].tolist() == [0.25**n for n in range(7)]
    reports = ss.read_run(tmp_path / "run.jsonl", "report")
    assert reports["eval/output"].tolist() == [0.5**3, 0.5**6, 0.5**7]


def test_what_the_loop_reports_of_an_earlier_starts_checkpoint_does_not_steer(tmp_path):
    def start(epochs):
        missed, steps = firings(ss.Stalled("eval/own", mode="max"))
        model, tracker = estimator(tmp_path), ss.Tracker([missed])
        with tracker:
            for epoch in tracker.epochs(epochs):
                model.train(lambda: ones(-1), [TrackerHook(tracker)], max_steps=2 * (epoch + 1))
                results = model.evaluate(lambda: ones(1), hooks=[TrackerHook(tracker)])
                tracker.report({"eval/own": results["output"]})
        return steps

    assert (start(2), start(3)) == ([4], [6])


def test_after_sigterm_at_the_last_step_the_evaluation_belongs_to_the_same_run(tmp_path):
    preempt = ss.when(ss.At(2))(lambda tracker: os.kill(os.getpid(), signal.SIGTERM))
    trackers = [ss.Tracker([*ss.defaults(tmp_path), preempt]) for _ in range(2)]

    def start(tracker):
        hooks = [TrackerHook(tracker)]
        model = estimator(tmp_path / "model").train(lambda: ones(-1), hooks, max_steps=2)
        model.evaluate(lambda: ones(1), hooks=hooks)

    with ending_by_sigterm():
        start(trackers[0])
    start(trackers[1])
    assert trackers[0].run_id == trackers[1].run_id
    assert ss.read_run(tmp_path / "run.jsonl")["loss"].tolist() == [1, 1 / 4]
    assert ss.read_run(tmp_path / "run.jsonl", "report")["eval/output"].tolist() == [1 / 4]


def test_a_branch_goes_on_in_its_own_model_dir_with_the_scripts_rate(tmp_path):
    parent, branch = tmp_path / "a", tmp_path / "b"
    saving = ss.Snapshot(parent / "last", ss.At(epoch=2))
    train_in_epochs(parent, 2, ss.Decay("lr", 0.5, ss.At(4)), saving)
    for epochs in (3, 4):  # it has no snapshot, so the second start has only its model_dir
        train_in_epochs(branch, epochs, ss.Resume(branch / "last", start_from=parent / "last"))
    rows = ss.read_run(branch / "run.jsonl")
    assert rows.steps.tolist() == [5, 6, 7, 8]
    assert rows["loss"].tolist() == [0.25 ** (step - 1) for step in rows.steps]
