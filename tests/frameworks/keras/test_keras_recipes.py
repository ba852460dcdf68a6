"""Several optimizers, Keras's own callbacks beside ours, and steps that users write."""

import copy
import json
import pickle
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import stepsignal as ss
from keras_model import (
    BACKEND,
    IS_KERAS_2,
    VERSION,
    BeforeStep,
    OwnStep,
    data,
    descend,
    endless,
    fit,
    gan,
    keras,
    model_for,
    needs_keras_3,
    not_on_jax,
    on_keras_2,
    sgd,
    tracked,
    with_multi_optimizer,
)
from stepsignal.adapters.keras import TrackerCallback, resume
from stepsignal.testing import Job

on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow")


def losses_in(history):
    return pytest.approx(history.window()["loss"].tolist(), rel=1e-4)


def whole_and_resumed(job, trigger, fail_at, start):
    """``start(job, callback)`` trains. Return the losses and its result, uninterrupted and not."""

    def run(name, fail_at=None):
        path, run_file = job.folder / name / "s", job.folder / name / "run"
        saving = ss.Snapshot(path, copy.deepcopy(trigger))
        callback, _ = tracked(ss.JsonLines(run_file), ss.Resume(path), saving)
        with callback:
            started = replace(job, folder=job.folder / name, fail_at=fail_at)
            result = start(started, BeforeStep(started), callback)
        return ss.read_run(run_file)["loss"].tolist(), result

    whole = run("whole")
    with pytest.raises(FloatingPointError):
        run("cut", fail_at)
    return whole, run("cut", fail_at=len(whole[0]))  # it fails if it starts afresh


# Optimizers


@pytest.mark.skipif(VERSION < (3, 16), reason="no MultiOptimizer")
def test_each_part_of_a_multi_optimizer_decays_and_resumes(tmp_path):
    job, (callback, history) = Job(tmp_path), tracked(ss.Decay("lr", 0.25, ss.At(2)))
    fit(with_multi_optimizer(job), job, callback)
    assert losses_in(history) == [job.loss_of(step, 2, 0.25) for step in range(1, 7)]

    def start(job, *callbacks):
        fit(with_multi_optimizer(job), job, *callbacks)

    whole, resumed = whole_and_resumed(replace(job, momentum=0.5), ss.At(2), 4, start)
    assert resumed == whole


@not_on_jax
def test_a_decay_is_refused_if_one_of_a_gans_optimizers_has_a_schedule(tmp_path):
    model, schedule = gan(Job(tmp_path)), keras.optimizers.schedules.CosineDecay(0.1, 10)
    model.compile(sgd(Job(tmp_path)), keras.optimizers.SGD(schedule))
    callback, _ = tracked(ss.Decay("lr", 0.5, ss.At(2)))
    with pytest.raises(ValueError, match="instead of a schedule"):
        fit(model, Job(tmp_path), callback)
    assert (callback.tracker.step, callback.tracker.phase) == (0, None)


@not_on_jax
def test_an_optimizer_outside_the_model_decays_and_resumes(tmp_path):
    def start(job, *callbacks):
        optimizer = sgd(job)

        class Outside(OwnStep):
            def train_step(self, batch):
                self.show(self(batch[0]))
                descend(optimizer, self.layers[-1], batch[0])
                return {}

        fit(model_for(job, Outside), job, *callbacks)

    job, (callback, history) = Job(tmp_path), tracked(ss.Decay("lr", 0.25, ss.At(2)))
    start(job, callback)
    assert losses_in(history) == [job.loss_of(step, 2, 0.25) for step in range(1, 7)]
    whole, resumed = whole_and_resumed(replace(job, momentum=0.5), ss.At(2), 4, start)
    assert resumed == whole


@not_on_jax
def test_a_decay_that_reaches_no_training_optimizer_is_warned_of(tmp_path):
    class Hiding(OwnStep):
        def update(self, x):
            self.show(self(x))
            descend(hidden, self.layers[-1], x)

    job = Job(tmp_path, 1)
    hidden = sgd(job)
    with pytest.warns(UserWarning, match="have made no update.*attributes of the model"):
        fit(model_for(job, Hiding), job, tracked(ss.Decay("lr", 0.5, ss.At(2)))[0])


@pytest.mark.skipif(BACKEND != "torch", reason="needs PyTorch")
def test_a_decay_of_pytorchs_own_optimizer_is_refused(tmp_path):
    import torch

    model = model_for(Job(tmp_path), OwnStep)
    model.own = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ValueError, match="torch.optim"):
        fit(model, Job(tmp_path), tracked(ss.Decay("lr", 0.5, ss.At(2)))[0])


@pytest.mark.parametrize("is_legacy", [False, pytest.param(True, marks=on_keras_2)])
@pytest.mark.varies
def test_the_loss_scale_and_the_moments_are_resumed(is_legacy, tmp_path):
    def start(job, *callbacks):
        adam = (keras.optimizers.legacy if is_legacy else keras.optimizers).Adam(0.1)
        options = {"initial_scale": 4.0, "dynamic_growth_steps": 2}
        scaler = keras.mixed_precision.LossScaleOptimizer(adam, **options)
        fit(model_for(job, optimizer=scaler), job, *callbacks)
        return float(scaler.loss_scale if IS_KERAS_2 else scaler.dynamic_scale.numpy())

    whole, resumed = whole_and_resumed(Job(tmp_path), (1, "epoch"), 5, start)
    assert (resumed, whole[1]) == (whole, 32)


@needs_keras_3
def test_a_group_that_spans_a_resumed_epochs_end_has_its_mean(tmp_path):
    def run(epochs):
        path, job = tmp_path / "s", Job(tmp_path, epochs, lr=0.0)
        callback, history = tracked(ss.Resume(path), ss.Snapshot(path, (1, "epoch")))
        fit(model_for(job, accumulation=2), job, callback)
        return history.window()["loss"].tolist()

    assert run(1) + run(2) == [(1 + 0.25) / 2, (2.25 + 1) / 2, (0.25 + 2.25) / 2]


# Steps that users write


@on_tensorflow
@pytest.mark.varies
def test_a_step_that_is_a_tf_function_has_its_losses(tmp_path):
    import tensorflow as tf

    class Decorated(keras.Model):
        @tf.function
        def train_step(self, batch):
            return keras.Model.train_step(self, batch)

    job, (callback, history) = Job(tmp_path, 1), tracked()
    model = model_for(job, Decorated)
    fit(model, job)  # so that it has been traced without the callback
    fit(model, job, callback)
    assert losses_in(history) == [job.loss_of(step) for step in (4, 5, 6)]


@on_keras_2
@pytest.mark.varies
def test_a_step_that_splits_its_batch_has_the_mean_of_the_parts(tmp_path):
    class Splitting(OwnStep):
        def update(self, x):
            self.show(self(x[:1]))
            self.show(self(x[1:]))

    job, (callback, history), (x, y) = Job(tmp_path, 1), tracked(), data([1, 2, 4])
    logged = fit(model_for(job, Splitting), job, callback, x=x, y=y, batch_size=3).history
    assert history.window()["loss"].tolist() == logged["loss"] == [7]


def test_a_function_that_is_made_again_in_mid_run_is_followed(tmp_path):
    job, (callback, history) = Job(tmp_path), tracked()
    model = model_for(job)
    again = keras.callbacks.LambdaCallback(lambda *_: model.make_train_function(force=True))
    fit(model, job, callback, again)
    fit(model, job)
    assert losses_in(history) == [job.loss_of(step) for step in range(1, 7)]


def test_the_model_can_be_copied_and_saved_in_mid_run(tmp_path):
    job, (callback, history), copies = Job(tmp_path), tracked(), []
    model = model_for(job)

    def keep(epoch, logs):
        if not epoch:
            copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(model))])

    saving = keras.callbacks.ModelCheckpoint(str(tmp_path / ("saved" if IS_KERAS_2 else "m.keras")))
    keeping = keras.callbacks.LambdaCallback(on_epoch_end=keep)
    fit(model, job, callback, keeping, saving, validation_data=data([1]))
    assert [one.get_weights()[0].item() for one in copies] == pytest.approx(
        [job.weight_after(3)] * 2
    )
    assert losses_in(history) == [job.loss_of(step) for step in range(1, 7)]


# Keras's own callbacks


def backed_up(job, is_first, **options):
    """The loss falls, so with the mode "max" the first epoch stays the best."""
    worse = ss.Stalled("eval/loss", mode="max")
    callback, _ = tracked(
        ss.JsonLines(job.folder / "run"),
        ss.Snapshot(job.folder / "best", ss.Improved("eval/loss", mode="max")),
        ss.Decay("lr", 0.5, worse),
        ss.StopWhen(ss.Stalled("eval/loss", 3, mode="max")),
    )
    listed = [callback, keras.callbacks.BackupAndRestore(str(job.folder / "backup"), **options)]
    model = model_for(job) if BACKEND == "jax" else gan(job)
    with callback:
        ordered = listed if is_first else listed[::-1]
        fit(model, job, BeforeStep(job), *ordered, validation_data=data([1]))
    best = json.loads((job.folder / "best" / "snapshot.json").read_text())["tracker"]["step"]
    return best, ss.read_run(job.folder / "run")["loss"].tolist()


@pytest.mark.parametrize(("is_first", "save_freq"), [(True, "epoch"), (False, "epoch"), (True, 4)])
def test_a_restart_from_a_backup_keeps_the_best_and_the_patience(is_first, save_freq, tmp_path):
    job = Job(tmp_path, epochs=9)
    with pytest.raises(FloatingPointError):
        backed_up(replace(job, fail_at=9), is_first, save_freq=save_freq)
    best, losses = backed_up(replace(job, fail_at=7), is_first, save_freq=save_freq)
    expected = [job.loss_of(step, 6, 0.5) for step in range(1, 10)]
    assert (best, len(losses), losses[:9]) == (3, 12, pytest.approx(expected, rel=1e-4))
    assert not list(tmp_path.glob("backup/**/*.json")) + list(tmp_path.glob("best.*"))


def test_a_kill_between_a_backup_and_the_trackers_state_keeps_the_best(tmp_path):
    with pytest.raises(FloatingPointError):
        backed_up(Job(tmp_path, epochs=3, fail_at=4), True)
    (state,) = tmp_path.glob("backup/**/stepsignal")
    shutil.copytree(state, tmp_path / "older")
    with pytest.raises(FloatingPointError):
        backed_up(Job(tmp_path, epochs=3, fail_at=4), True)
    shutil.rmtree(state)
    shutil.move(tmp_path / "older", state)
    with pytest.warns(UserWarning, match="is of update 3, and the backup of update 6"):
        best, losses = backed_up(Job(tmp_path, epochs=3), True)
    assert (best, len(losses)) == (3, 9)


@pytest.mark.parametrize("saved_at", [2, 4])
def test_of_a_backup_and_a_snapshot_the_newer_one_wins(saved_at, tmp_path):
    def run(fail_at):
        job, path = Job(tmp_path, fail_at=fail_at), tmp_path / "s"
        callback, history = tracked(ss.Resume(path), ss.Snapshot(path, ss.At(saved_at)))
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        with callback, pytest.raises(FloatingPointError) if fail_at else nullcontext():
            fit(model_for(job), job, BeforeStep(job), callback, backup)
        return history

    run(fail_at=6)
    steps = range(max(3, saved_at) + 1, 7)
    assert losses_in(run(None)) == [Job(tmp_path).loss_of(step) for step in steps]


@pytest.mark.parametrize("trigger", [(2, "epoch"), ss.At(6)], ids=["epoch", "last batch"])
@pytest.mark.varies
def test_the_monitors_of_keras_go_on(trigger, tmp_path):
    def start(job, *listed):
        callbacks, model = keras.callbacks, model_for(job, metrics=["mae"])
        watching = {"monitor": "loss", "mode": "max"}
        path = str(job.folder / "{epoch}.weights.h5")
        others = [
            callbacks.ReduceLROnPlateau(patience=2, factor=0.5, **watching),
            callbacks.ModelCheckpoint(
                path, save_best_only=True, save_weights_only=True, **watching
            ),
            callbacks.EarlyStopping(patience=3, restore_best_weights=True, **watching),
        ]
        logged = fit(model, job, *listed, *others).history["loss"]
        saved = [one.name for one in job.folder.glob("*.h5")]
        return model.get_weights()[0].item(), saved, logged[-2:]

    whole, resumed = whole_and_resumed(Job(tmp_path, epochs=9), trigger, 8, start)
    assert resumed == whole
    assert whole[1][:2] == (pytest.approx(Job(tmp_path).weight_after(3)), ["1.weights.h5"])


@needs_keras_3
@pytest.mark.parametrize(
    "trigger", [(1, "epoch"), ss.Below("eval/loss", 1)], ids=["epoch", "score"]
)
def test_a_snapshot_of_swapped_weights_resumes_the_trained_ones(trigger, tmp_path):
    def start(job, *callbacks):
        model = model_for(job, optimizer=sgd(job, use_ema=True, ema_momentum=0.5))
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
        fit(model, job, *callbacks, swap, validation_data=data([1]))

    job = Job(tmp_path)
    _, (resumed, _) = whole_and_resumed(job, trigger, 5, start)
    assert resumed == pytest.approx([job.loss_of(step) for step in range(1, 7)], rel=1e-4)


@needs_keras_3
def test_weights_that_are_restored_during_a_swap_are_trained_on(tmp_path):
    job, best = Job(tmp_path, 3), tmp_path / "best"
    callback, history = tracked(
        ss.Snapshot(best, ss.Improved("eval/loss", mode="max")),
        ss.RestoreWeights(best, ss.Stalled("eval/loss", mode="max")),
    )
    model = model_for(job, optimizer=sgd(job, use_ema=True, ema_momentum=0.5))
    fit(model, job, callback, keras.callbacks.SwapEMAWeights(), validation_data=data([1]))
    assert history.window()["loss"][6] == pytest.approx(history.window("report")["eval/loss"][0])


@pytest.mark.parametrize("order", [1, -1])
def test_a_score_that_another_callback_adds_is_reported(order, tmp_path):
    class Scores(keras.callbacks.Callback):
        def on_test_end(self, logs=None):
            logs["f1"] = 0.5

    job, (callback, history) = Job(tmp_path, 1), tracked()
    fit(model_for(job), job, *[Scores(), callback][::order], validation_data=data([1]))
    assert (callback.tracker.latest["eval/f1"], len(history.window("report"))) == (0.5, 1)


# Data, and the other loops


def test_passing_over_endless_data_is_given_up_in_the_end(tmp_path, monkeypatch):
    def run(epochs):
        job, path = Job(tmp_path, epochs), tmp_path / "s"
        callback, history = tracked(ss.Resume(path), ss.Snapshot(path, (1, "epoch")))
        fit(model_for(job), job, callback, x=endless(job), steps_per_epoch=3)
        return history.window().steps.tolist()

    run(2)
    monkeypatch.setattr(resume, "_SECONDS_TO_PASS_OVER_DATA", -1)
    with pytest.warns(UserWarning, match="2 epochs.*given up"):
        assert run(3) == [7, 8, 9]


def test_arrays_that_span_epochs_go_on(tmp_path):
    def start(job, *callbacks):
        fit(model_for(job), job, *callbacks, steps_per_epoch=2)

    job = Job(tmp_path, 4, batches=(1.0, 0.5, 1.5, 0.25, 1.25, 0.75))
    whole, resumed = whole_and_resumed(job, ss.At(5), 7, start)
    assert resumed == whole


@pytest.mark.skipif(BACKEND != "tensorflow" or VERSION >= (3, 16), reason="the order is restored")
@pytest.mark.varies
def test_arrays_that_tensorflow_shuffles_are_warned_of(tmp_path):
    def run():
        callback, _ = tracked(ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.At(1)))
        fit(model_for(Job(tmp_path)), Job(tmp_path), callback, shuffle=True)

    run()
    with pytest.warns(UserWarning, match="order of data that Keras.*shuffles"):
        run()


@on_keras_2
@pytest.mark.varies
def test_dropout_under_keras_2_is_warned_of(tmp_path):
    def run():
        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        path = tmp_path / "s"
        fit(model, Job(tmp_path, 1), tracked(ss.Resume(path), ss.Snapshot(path, ss.At(1)))[0])

    run()
    with pytest.warns(UserWarning, match="random layers is not restored"):
        run()


@pytest.mark.parametrize("size", [1, 1 if BACKEND == "torch" and VERSION < (3, 16) else 2])
@pytest.mark.varies
def test_predict_is_a_phase(size, tmp_path):
    weights = []

    class Reads(ss.Callback):
        def on_step_end(self, tracker):
            tracker.add(batch=tracker.batch)
            weights.append(tracker.native.get_weights()[0].item())

    (callback, history), model = (
        tracked(Reads()),
        model_for(Job(tmp_path), steps_per_execution=size),
    )
    inputs = data([1, 2, 3])[0]
    if size == 1:
        model = keras.Model(model.input, model.output)  # which is not compiled
    outputs = model.predict(inputs, batch_size=1, verbose=0, callbacks=[callback])
    np.testing.assert_array_equal(outputs, inputs)
    model.predict(inputs, batch_size=1, verbose=0)
    assert history.window("predict")["batch"].tolist() == list(range(size, 4))
    assert (set(weights), callback.tracker.step, callback.tracker.phase) == ({1}, 0, None)


@pytest.mark.parametrize("fit_validates", [True, False])
def test_an_evaluation_after_a_validated_fit_is_no_best_score(fit_validates, tmp_path):
    job, best = Job(tmp_path, 1), tmp_path / "best"
    (callback, history), model = (
        tracked(ss.Snapshot(best, ss.Improved("eval/loss"))),
        model_for(job),
    )
    with callback.tracker as tracker:
        fit(model, job, callback, validation_data=data([2]) if fit_validates else None)
        tested = model.evaluate(*data([1]), verbose=0, callbacks=[TrackerCallback(tracker)])
    scores = json.loads((best / "snapshot.json").read_text())["scores"]
    assert scores["min eval/loss"] == pytest.approx(4 * tested if fit_validates else tested)
    assert history.window("report")["eval/loss"].tolist().count(tested) == (not fit_validates)
    assert tracker.latest.get("test/loss") == (tested if fit_validates else None)


def test_an_evaluation_of_the_validation_data_or_inside_the_fit_steers(tmp_path):
    job, (callback, history), validation = Job(tmp_path, 1), tracked(), data([2])
    model, other = model_for(job), TrackerCallback(callback.tracker)
    inside = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: model.evaluate(*data([3]), verbose=0, callbacks=[other])
    )
    with callback.tracker as tracker:
        for _ in range(2):
            fit(model, job, callback, inside, validation_data=validation, validation_freq=2)
            score = model.evaluate(*validation, verbose=0, callbacks=[callback])
            assert tracker.latest["eval/loss"] == score
    assert "test/loss" not in history.window("report")


def test_data_that_the_script_has_placed_is_not_passed_over(tmp_path, caplog):
    def run(epochs, done):
        job, path = Job(tmp_path, epochs, recipe="endless data"), tmp_path / "s"
        callback, history = tracked(ss.Resume(path), ss.Snapshot(path, (1, "epoch")))
        placed = (data([job.batch_of(step)]) for step in range(3 * done + 1, 20))
        fit(model_for(job), job, callback, x=placed, steps_per_epoch=3, initial_epoch=done)
        assert losses_in(history) == [job.loss_of(n) for n in range(3 * done + 1, 3 * epochs + 1)]

    run(1, 0)
    run(2, 1)
    assert "passing over" not in caplog.text


def test_the_score_of_another_model_saves_no_best_model(tmp_path):
    job, best = Job(tmp_path, 1), tmp_path / "best"
    callback, model = tracked(ss.Snapshot(best, ss.Improved("eval/loss")))[0], model_for(job)
    fit(model, job, callback)
    model_for(job).evaluate(*data([1]), verbose=0, callbacks=[callback])
    assert (best.exists(), callback.tracker.latest["test/loss"]) == (False, 1)
