"""Monitors and rollbacks, beside what Keras's users have in a ``fit``."""

import gc
import math
import weakref
from dataclasses import replace

import numpy as np
import pytest

import stepsignal as ss
from keras_model import (
    BACKEND,
    VERSION,
    BeforeStep,
    data,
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
from stepsignal.adapters.keras import TrackerCallback
from stepsignal.testing import Job

NAN = math.nan
in_executions = pytest.mark.skipif(
    BACKEND == "torch" and VERSION < (3, 16), reason="it runs one step at a time"
)


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """As many users write one: without a config."""

    def __init__(self):
        self._inner = keras.optimizers.schedules.ExponentialDecay(0.125, 1, 0.5)

    def __call__(self, step):
        return self._inner(step)


def rates_in(history, name="lr"):
    rows = history.window()
    return dict(zip(rows.steps_of(name).tolist(), rows[name].tolist()))


def recovering(folder, every, *others, trigger=None, **options):
    path, history = folder / "{step}", ss.History()
    saving = ss.Snapshot(path, ss.Every(every, at_start=True))
    listed = [history, saving, ss.Rollback(path, trigger or ss.Spike()), *others]
    return TrackerCallback(ss.Tracker(listed, **{"flush_every": 1, **options})), history


def weights_of(model):
    return [one.item() for one in model.get_weights()]


def rollbacks_in(history):
    reports, name = history.window("report"), "rollback/to_step"
    return list(zip(reports.steps_of(name).tolist(), reports[name].tolist()))


# Settings


@pytest.mark.parametrize(
    ("size", "steps"), [(1, range(1, 7)), pytest.param(2, (2, 3, 5, 6), marks=in_executions)]
)
def test_a_step_has_the_rate_that_the_schedule_gave_it(size, steps, tmp_path):
    job, (callback, history) = Job(tmp_path), tracked(ss.OptimizerSettings("lr", "momentum"))
    optimizer = keras.optimizers.SGD(Halving(), 0.25)
    fit(model_for(job, optimizer=optimizer, steps_per_execution=size), job, callback)
    assert rates_in(history) == pytest.approx({step: 0.25 * 0.5**step for step in steps})
    assert set(history.window()["momentum"].tolist()) == {0.25}


@needs_keras_3
@pytest.mark.parametrize("size", [1, pytest.param(3, marks=in_executions)])
@pytest.mark.varies
def test_the_rate_under_accumulation_is_that_of_the_update(size, tmp_path):
    job, (callback, history) = Job(tmp_path, 1, batches=(1,) * 3), tracked(ss.OptimizerSettings())
    optimizer = keras.optimizers.SGD(Halving(), gradient_accumulation_steps=2)
    model = model_for(job, optimizer=optimizer, steps_per_execution=size)
    fit(model, job, callback)
    assert rates_in(history) == pytest.approx({1: (1 - weights_of(model)[0]) / 2})


@on_keras_2
@pytest.mark.varies
def test_the_rate_of_a_legacy_optimizer_includes_its_decay(tmp_path):
    job, (callback, history) = Job(tmp_path, 1), tracked(ss.OptimizerSettings())
    fit(model_for(job, optimizer=keras.optimizers.legacy.SGD(0.12, decay=1.0)), job, callback)
    assert rates_in(history) == pytest.approx({1: 0.12, 2: 0.06, 3: 0.04})


def test_a_rate_that_a_later_callback_sets_for_each_batch_is_that_batchs(tmp_path):
    class Warmup(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if BACKEND == "jax":
                self.model.jax_state_sync()
            self.model.optimizer.learning_rate = (batch + 1) / 64

    job, (callback, history) = Job(tmp_path, 1), tracked(ss.OptimizerSettings())
    fit(model_for(job), job, callback, Warmup())
    assert rates_in(history) == {1: 1 / 64, 2: 2 / 64, 3: 3 / 64}


@not_on_jax
def test_a_gans_optimizers_are_known_by_their_attributes(tmp_path):
    job, settings = Job(tmp_path, 1), ss.OptimizerSettings("lr", "second.lr")
    callback, history = tracked(settings, ss.Decay("second.lr", 0.5, ss.At(1)))
    fit(gan(job), job, callback)
    assert rates_in(history) == {1: job.lr, 2: job.lr, 3: job.lr}  # not the unused default's
    assert rates_in(history, "second.lr") == {1: job.lr, 2: job.lr / 2, 3: job.lr / 2}


@pytest.mark.skipif(VERSION < (3, 16), reason="no MultiOptimizer")
@pytest.mark.varies
def test_the_parts_of_a_multi_optimizer_are_known_by_their_names(tmp_path):
    job = Job(tmp_path, 1)
    callback, _ = tracked(ss.OptimizerSettings("a.lr", "b.lr"), ss.Decay("b.lr", 0.5, ss.At(1)))
    fit(with_multi_optimizer(job), job, callback)
    assert [callback.tracker.latest[name] for name in ("a.lr", "b.lr")] == [2 * job.lr, job.lr]


@pytest.mark.parametrize(("name", "message"), [("critic.lr", "'optimizer'"), ("rho", "'momentum'")])
def test_an_unknown_setting_is_refused_with_the_known_ones(name, message, tmp_path):
    job, (callback, _) = Job(tmp_path), tracked(ss.OptimizerSettings(name))
    with pytest.raises(ValueError, match=message):
        fit(model_for(job), job, callback)
    assert callback.tracker.step == 0


# Rollbacks


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("poison", [NAN, 30.0])
@pytest.mark.varies
def test_a_late_rollback_leaves_the_schedule_going(poison, overlap, tmp_path):
    job = Job(tmp_path, 1, batches=(1, 1, poison, 1, 1, 1, 1, 1))
    trigger = ss.Spike() if math.isnan(poison) else ss.Above("loss", 100)
    callback, history = recovering(tmp_path, 2, trigger=trigger, flush_every=2, overlap=overlap)
    model = model_for(job, optimizer=keras.optimizers.SGD(Halving()))
    fit(model, job, callback)
    assert rollbacks_in(history) == [(4, 2)]
    kept = np.prod([1 - 0.5 * 0.5**step for step in (1, 2, 5, 6, 7, 8)])
    assert weights_of(model) == pytest.approx([kept])


@not_on_jax
@pytest.mark.parametrize("is_legacy", [False, pytest.param(True, marks=on_keras_2)])
@pytest.mark.varies
def test_optimizers_that_had_no_state_yet_start_afresh(is_legacy, tmp_path):
    def trained(batches):
        job, kinds = Job(tmp_path, 1, batches=batches), keras.optimizers
        kind, model = (kinds.legacy if is_legacy else kinds).Adagrad, gan(job)
        model.compile(
            kind(0.25), keras.mixed_precision.LossScaleOptimizer(kind(0.5), initial_scale=1.0)
        )
        fit(model, job, recovering(tmp_path / str(len(batches)), 100)[0])
        return weights_of(model)

    assert trained((1.5, NAN, 1, 0.5)) == pytest.approx(trained((1, 0.5)))


@needs_keras_3
@in_executions
def test_a_rollback_drops_the_gradients_and_losses_that_wait(tmp_path):
    job = Job(tmp_path, 1, batches=(1, NAN, NAN, 1, 1, 1))
    callback, history = recovering(tmp_path, 100)
    model = model_for(job, accumulation=2, steps_per_execution=3)
    fit(model, job, callback)
    assert rollbacks_in(history) == [(1, 0)]
    assert weights_of(model) == pytest.approx([(1 - job.lr) * (1 - 2 * job.lr)])


@needs_keras_3
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_the_average_goes_back_to_the_first_weights(swap_on_epoch, tmp_path):
    job = Job(tmp_path, 2, batches=(1.0,))
    batches = (data([x]) for x in (NAN, 1.0, 1.0, 1.0))
    callback, history = recovering(tmp_path, 100, flush_every=None)
    model = model_for(job, optimizer=sgd(job, use_ema=True, ema_momentum=0.5))
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch)
    fit(model, job, callback, swap, x=batches, steps_per_epoch=1, validation_data=data([1]))
    assert rollbacks_in(history) == [(1, 0)]
    assert history.window("report")["eval/loss"][0] == 1
    assert weights_of(model) == pytest.approx([(1 + job.weight_after(1)) / 2])


def test_keras_own_mean_recovers_but_is_never_empty(tmp_path):
    def logged(*batches):
        job = Job(tmp_path, 1, batches=batches, lr=0.0)
        callback, _ = recovering(tmp_path / str(len(batches)), 100)
        return fit(model_for(job), job, callback).history["loss"][0]

    assert logged(5, NAN, 1, 3) == 5
    assert math.isnan(logged(1, NAN))


def test_a_backup_never_holds_what_a_rollback_undoes(tmp_path):
    job = Job(tmp_path, 1, batches=(1, NAN, 1), fail_at=3)

    def run(job):
        callback, history = recovering(tmp_path / "s", 100, flush_every=None)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"), save_freq=2)
        with callback:
            fit(model_for(job), job, BeforeStep(job), callback, backup)
        return history

    with pytest.raises(FloatingPointError):
        run(replace(job))
    history = run(replace(job, fail_at=None))
    assert history.window()["loss"].tolist() == [1]


def test_a_resumed_run_rolls_back_to_a_snapshot_of_the_one_before(tmp_path):
    def run(**options):
        job = Job(tmp_path, 1, batches=(1, 0.5, NAN, 1.5), momentum=0.5, **options)
        callback, _ = recovering(tmp_path, 2, ss.Resume(tmp_path / "{step}"))
        model = model_for(job)
        with callback:
            fit(model, job, BeforeStep(job), callback)
        return weights_of(model)

    with pytest.raises(FloatingPointError):
        run(fail_at=3)
    clean = Job(tmp_path, 1, batches=(1, 0.5, 1.5), momentum=0.5)
    model = model_for(clean)
    fit(model, clean)
    assert run() == pytest.approx(weights_of(model))


# Evaluations and speed


def test_an_evaluation_at_the_start_leaves_training_whole(tmp_path):
    class Evaluates(ss.Callback):
        trigger = ss.Every(2, at_start=True)

        def on_trigger(self, tracker):
            tracker.native.evaluate(*data([1]), verbose=0, callbacks=[callback])

    job, (callback, history) = Job(tmp_path, fail_at=5), tracked(Evaluates(), ss.Averages())
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    with pytest.raises(FloatingPointError), callback:
        fit(model_for(job), job, BeforeStep(job), callback, backup, validation_data=data([1]))
    reports = history.window("report")
    assert reports.steps_of("eval/loss").tolist() == [0, 2, 3, 4]
    expected = [job.weight_after(step) ** 2 for step in (0, 2, 3, 4)]
    assert reports["eval/loss"].tolist() == pytest.approx(expected)
    assert list(tmp_path.glob("backup/**/tracker.json"))


@pytest.mark.varies
def test_averages_add_nothing_to_a_test(tmp_path):
    job, (callback, history) = Job(tmp_path, 1), tracked(ss.Averages(), ss.Memory())
    model = model_for(job)
    validated = fit(model, job, callback, validation_data=data([2])).history["val_loss"]
    with callback.tracker as tracker:
        model.evaluate(*data([1]), verbose=0, callbacks=[callback])
    assert [tracker.latest["eval/loss"]] == validated
    assert history.window("report")["test/loss"].tolist() == pytest.approx([validated[0] / 4])


@pytest.mark.varies
@pytest.mark.parametrize("save_freq", ["epoch", 2])
def test_the_speed_leaves_out_validation_and_checkpoints(save_freq, tmp_path):
    now = [0.0]

    def passing(seconds):
        return lambda *_, **__: now.append(now[-1] + seconds)

    job, (callback, history) = Job(tmp_path), tracked(ss.Throughput(clock=lambda: now[-1]))
    model, path = model_for(job), str(tmp_path / "m.weights.h5")
    model.save_weights = passing(1e6)
    saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=save_freq)
    clock = keras.callbacks.LambdaCallback(on_test_begin=passing(1e6))
    clock.on_train_batch_begin = passing(1024)
    fit(model, job, saving, callback, clock, validation_data=data([1]), validation_freq=2)
    assert set(history.window()["speed/steps_per_second"].tolist()) == {1 / 1024}


@pytest.mark.parametrize("saved_at", [0, 4])
def test_adams_updates_have_their_usual_size_after_an_early_rollback(saved_at, tmp_path):
    """The gradient hardly changes, so that each update is as large as the rate."""
    job = Job(tmp_path, epochs=1, batches=(*[1.0] * 600, math.nan, *[1.0] * 20))
    model = model_for(job, optimizer=keras.optimizers.Adam(1e-5))
    saving = ss.Snapshot(
        tmp_path / "s", ss.At(saved_at) if saved_at else ss.Every(999, at_start=True)
    )
    history = ss.History()
    tracker = ss.Tracker([history, saving, ss.Rollback(tmp_path / "s", ss.Spike())], flush_every=1)
    fit(model, job, TrackerCallback(tracker))
    weights = np.sqrt(history.window()["loss"][601:])
    assert -np.diff(weights) == pytest.approx(np.full(19, 1e-5), rel=0.1)


def test_a_closed_tracker_holds_no_model(tmp_path):
    job, tracker = Job(tmp_path), ss.Tracker(ss.defaults(tmp_path, best="eval/loss"))
    model = model_for(job)
    fit(model, job, TrackerCallback(tracker), validation_data=data([1.0]))
    assert ss.load_snapshot(tmp_path / "best", tracker.controls).step == 6
    alive = weakref.ref(model)
    del model
    keras.backend.clear_session()
    gc.collect()  # Keras's own objects have cycles
    assert (alive(), tracker.controls) == (None, None)
