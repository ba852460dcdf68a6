"""Restarts of scripts in stages, and of runs whose other callbacks swap or keep the weights."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest

import stepsignal as ss
from keras_model import (
    BeforeStep,
    SwapsForValidation,
    data,
    fit,
    keras,
    model_for,
    needs_keras_3,
    sgd,
    tracked,
)
from released import SAMPLES
from stepsignal.adapters.keras import TrackerCallback
from stepsignal.testing import Job

INPUTS = np.random.RandomState(0).randn(6, 3).astype("float32")


def in_stages(folder, fail_at=None, frozen=(0, 1, None)):
    """The stages take 3, 4 and 3 steps. The second is stopped inside an epoch.

    The first two have the same settings, and equally many weights of other shapes.
    """
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(1)])
    saving = ss.defaults(folder, snapshot=ss.At(2) | ss.At(5) | ss.At(8) | ss.AtEnd())
    tracker, job = ss.Tracker([*saving, ss.StopWhen(ss.At(7))]), Job(folder, fail_at=fail_at)
    kinds = keras.optimizers
    for index, epochs, kind in zip(frozen, (1, 2, 1), (kinds.Adam, kinds.Adam, kinds.RMSprop)):
        for number, layer in enumerate(model.layers):
            layer.trainable = number != index
        model.compile(kind(0.05), "mse")
        with TrackerCallback(tracker) as callback:
            listed = [BeforeStep(job), callback]
            model.fit(INPUTS, INPUTS[:, 0], 2, epochs, 0, listed, shuffle=False)
    losses = ss.read_run(folder / "run.jsonl")["loss"].tolist()
    return losses, [weight.tolist() for weight in model.get_weights()]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return in_stages(tmp_path_factory.mktemp("whole"))


@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize(
    "saved_at", [2, 3, pytest.param(5, marks=pytest.mark.varies), 7, 8], ids="step {}".format
)
def test_a_script_in_stages_resumes_exactly(saved_at, uninterrupted, tmp_path):
    with pytest.raises(FloatingPointError):
        in_stages(tmp_path, fail_at=saved_at + 1)
    assert in_stages(tmp_path, fail_at=11 - saved_at) == uninterrupted  # it repeats no step
    assert len(uninterrupted[0]) == 10


def test_a_resume_with_other_trainable_weights_is_refused(tmp_path):
    with pytest.raises(FloatingPointError):
        in_stages(tmp_path, fail_at=3)
    with pytest.raises(ValueError, match="'model.trainable' was '2 of 4.*is now '4 of 4"):
        in_stages(tmp_path, fail_at=1, frozen=[None])


@pytest.mark.parametrize("resumed_from", ["best", "snapshots/{step}"])
@pytest.mark.varies
def test_a_fit_that_kerass_callbacks_steer_is_the_same_after_a_restart(resumed_from, tmp_path):
    """Keras's callbacks want the loss to rise, so they lose patience while our best improves."""

    def start(folder, fail_at=None):
        job, kinds = Job(folder, epochs=9, fail_at=fail_at), keras.callbacks
        callback, _ = tracked(
            ss.JsonLines(folder / "run.jsonl"),
            ss.Resume(folder / resumed_from),
            ss.Snapshot(folder / "best", ss.Improved("eval/loss")),
            ss.Snapshot(folder / "snapshots/{step}", ss.AtEnd()),
        )
        others = [
            kinds.ReduceLROnPlateau(patience=1, factor=0.5, mode="max"),
            kinds.EarlyStopping(patience=2, mode="max", restore_best_weights=True),
        ]
        model = model_for(job)
        with callback:
            fit(model, job, BeforeStep(job), callback, *others, validation_data=data([1]))
        rows = (ss.read_run(folder / "run.jsonl", phase) for phase in ("train", "report"))
        return [
            list(part.steps) + list(part[part.names[0]]) for part in rows
        ], callback.tracker.epoch

    whole = start(tmp_path / "whole")
    assert start(tmp_path / "whole", fail_at=1) == whole
    assert whole[1] == 3
    if resumed_from == "best":
        with pytest.raises(FloatingPointError):
            start(tmp_path / "cut", fail_at=8)
        assert start(tmp_path / "cut", fail_at=4) == whole


def test_early_stopping_restores_its_best_weights_in_a_finished_run_too(tmp_path):
    for fail_at in (None, 1):
        job, (callback, _) = Job(tmp_path, 9, fail_at=fail_at), tracked(*ss.defaults(tmp_path))
        stopping = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
        model = model_for(job)
        fit(model, job, BeforeStep(job), callback, stopping)
        assert model.get_weights()[0].item() == pytest.approx(job.weight_after(3))


class SwapsUntilEpochsEnd(SwapsForValidation):
    def on_test_end(self, logs=None):
        pass

    def on_epoch_end(self, epoch, logs=None):
        super().on_test_end()


def averaged(job):
    return model_for(job, optimizer=sgd(job, use_ema=True, ema_momentum=0.5))


SWAPPERS = [
    pytest.param(SwapsUntilEpochsEnd, id="own"),
    pytest.param(
        lambda: keras.callbacks.SwapEMAWeights(swap_on_epoch=True), marks=needs_keras_3, id="EMA"
    ),
]


@pytest.mark.parametrize("swapper", SWAPPERS)
@pytest.mark.varies
def test_a_best_snapshot_has_the_scored_weights_and_goes_on_from_the_trained(swapper, tmp_path):
    def start(batches, fail_at=None):
        job, best = Job(tmp_path, 2, batches=batches, fail_at=fail_at), tmp_path / "best"
        saving = ss.Snapshot(best, ss.Improved("eval/loss", mode="max"))
        history = ss.History()
        listed = [history, saving, ss.Resume(best), ss.Rollback(best, ss.Spike())]
        model, tracker = averaged(job), ss.Tracker(listed, flush_every=1)
        failing = pytest.raises(FloatingPointError) if fail_at else nullcontext()
        with failing, TrackerCallback(tracker) as callback:
            fit(model, job, BeforeStep(job), callback, swapper(), validation_data=data([1]))
        ss.load_snapshot(best, tracker.controls)
        return history, model.get_weights()[0].item()

    history, weight = start((1.0, 0.5, 1.5), fail_at=4)
    trained = Job(None).weight_after(3)
    assert history.window("report")["eval/loss"].tolist() == pytest.approx([weight**2])
    assert weight != pytest.approx(trained)
    resumed, _, rolled_back = start((1.0, np.nan, 1.0))[0].window()["loss"]
    assert [resumed, rolled_back] == pytest.approx([trained**2] * 2)


def test_kerass_callbacks_keep_the_weights_that_were_scored_and_not_restored_ones(tmp_path):
    job, best = Job(tmp_path, 2), tmp_path / "best"
    callback, _ = tracked(
        ss.Snapshot(best, ss.Improved("eval/loss", mode="max")),
        ss.RestoreWeights(best, ss.Stalled("eval/loss", mode="max")),
    )
    path, model = str(tmp_path / "m.weights.h5"), model_for(job)
    saving = keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True)
    stopping = keras.callbacks.EarlyStopping(restore_best_weights=True)
    fit(model, job, callback, saving, stopping, validation_data=data([1]))
    model.load_weights(path)
    kept = [model.get_weights()[0].item(), stopping.best_weights[0].item()]
    assert kept == pytest.approx([job.weight_after(6)] * 2)


@needs_keras_3
def test_weights_that_are_restored_as_a_run_stops_outlast_the_average(tmp_path):
    job, best, worse = Job(tmp_path, 9), tmp_path / "best", ss.Stalled("eval/loss", mode="max")
    saving = ss.Snapshot(best, ss.Improved("eval/loss", mode="max"))
    callback, history = tracked(saving, ss.RestoreWeights(best, worse), ss.StopWhen(worse))
    model = averaged(job)
    fit(model, job, callback, keras.callbacks.SwapEMAWeights(True), validation_data=data([1]))
    best_score = history.window("report")["eval/loss"][0]
    assert model.get_weights()[0].item() ** 2 == pytest.approx(best_score)


def test_an_evaluation_after_training_saves_the_weights_that_it_scored(tmp_path):
    job, best = Job(tmp_path, 1), tmp_path / "best"
    callback, model = tracked(ss.Snapshot(best, ss.Improved("eval/loss")))[0], model_for(job)
    fit(model, job, callback)
    score = model.evaluate(*data([1]), verbose=0, callbacks=[SwapsForValidation(), callback])
    assert model.get_weights()[0].item() == pytest.approx(job.weight_after(3))
    ss.load_snapshot(best, callback.tracker.controls)
    assert model.get_weights()[0].item() ** 2 == pytest.approx(score)


@needs_keras_3
def test_a_snapshot_that_release_0_2_saved_during_a_swap_still_loads(tmp_path):
    """That release ran this with ``Job(epochs=1)``, and without the `Resume`."""
    job, best = Job(tmp_path, 2), shutil.copytree(SAMPLES / "0.2/keras-swapped", tmp_path / "best")
    saving = ss.Snapshot(best, ss.Improved("eval/loss", mode="max"))
    (callback, history), model = tracked(saving, ss.Resume(best)), averaged(job)
    fit(model, job, callback, keras.callbacks.SwapEMAWeights(), validation_data=data([1]))
    assert history.window()["loss"].tolist() == pytest.approx([*map(job.loss_of, (4, 5, 6))])
    scored = ss.load_snapshot(best, callback.tracker.controls).latest["eval/loss"]
    assert model.get_weights()[0].item() ** 2 == pytest.approx(scored)
    callback.tracker.controls.roll_back(str(best / "model.weights.h5"))
    assert model.get_weights()[0].item() == pytest.approx(job.weight_after(3))
