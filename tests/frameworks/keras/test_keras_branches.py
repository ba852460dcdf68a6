"""A branch has the parent's running state, and the script's schedules and patience."""

from contextlib import nullcontext

import pytest

import stepsignal as ss
from keras_model import data, fit, keras, model_for, needs_keras_3, on_keras_2
from stepsignal.adapters.keras import TrackerCallback
from stepsignal.testing import Job

SGD, RATE = keras.optimizers.SGD, 0.0625


def halving():
    return keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.5)


def weight_after(rates):
    """The closed form of the job under Keras's SGD with the momentum 0.5."""
    weight, velocity = 1.0, 0.0
    for step, rate in enumerate(rates, 1):
        velocity = 0.5 * velocity - rate * 2 * weight * Job(None).batch_of(step) ** 2
        weight += velocity
    return pytest.approx(weight, rel=1e-4)


def train(folder, optimizer, epochs, *others, snapshot=None, start_from=None, **options):
    job = Job(folder, epochs)
    model = model_for(job, optimizer=optimizer)
    saving = ss.defaults(folder, snapshot=snapshot or ss.AtEnd(), start_from=start_from)
    tracker = ss.Tracker(saving)
    fit(model, job, *others, TrackerCallback(tracker), **options)
    return model.get_weights()[0].item() if not options else tracker


def scaled(rate, momentum):
    return keras.optimizers.LossScaleOptimizer(SGD(rate, momentum), initial_scale=4.0)


def legacy(rate, momentum):
    return keras.optimizers.legacy.SGD(rate, momentum)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(SGD, marks=pytest.mark.varies),
        pytest.param(scaled, marks=needs_keras_3),
        pytest.param(legacy, marks=[on_keras_2, pytest.mark.varies]),
    ],
)
def test_a_rate_and_a_schedule_replace_each_other(tmp_path, make):
    train(tmp_path / "a", make(RATE, 0.5), 1)
    rates = [RATE] * 3 + [RATE / 8, RATE / 16, RATE / 32]
    weight = train(tmp_path / "b", make(halving(), 0.5), 2, start_from=tmp_path / "a")
    assert weight == weight_after(rates)
    weight = train(tmp_path / "c", make(RATE / 2, 0.5), 3, start_from=tmp_path / "b")
    assert weight == weight_after(rates + [RATE / 2] * 3)


def test_another_optimizer_starts_without_state_but_at_the_step_of_its_schedule(tmp_path):
    start = train(tmp_path / "a", keras.optimizers.RMSprop(RATE), 1)
    with pytest.warns(UserWarning, match="optimizers have changed"):
        weight = train(tmp_path / "b", SGD(halving(), 0.5), 2, start_from=tmp_path / "a")
    rates = [0] * 3 + [RATE / 8, RATE / 16, RATE / 32]
    assert weight / start == weight_after(rates)


@pytest.mark.parametrize("step", [3, 4])
def test_a_scheduler_callback_gives_the_rates_that_it_would_have_reached(tmp_path, step):
    train(tmp_path / "a", SGD(RATE, 0.5), 2, snapshot=ss.At(step))
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
    weight = train(tmp_path / "b", SGD(RATE, 0.5), 3, scheduler, start_from=tmp_path / "a")
    assert weight == weight_after([RATE] * step + [RATE / 4] * (6 - step) + [RATE / 8] * 3)


def test_keras_own_patience_is_new(tmp_path):
    def stopped_in(name, **options):
        stopping = keras.callbacks.EarlyStopping("val_loss", patience=1, mode="max")
        options["validation_data"] = data([1.0])
        return train(tmp_path / name, SGD(RATE), 9, stopping, **options).epoch

    assert (stopped_in("a"), stopped_in("b", start_from=tmp_path / "a")) == (2, 4)


@pytest.mark.parametrize("is_in_one_block", [False, True])
def test_a_script_in_stages_branches_in_the_fit_that_saved(tmp_path, is_in_one_block):
    def in_stages(name, rate, **options):
        model = model_for(Job(None))
        tracker = ss.Tracker(ss.defaults(tmp_path / name, snapshot=ss.At(4), **options))
        with tracker if is_in_one_block else nullcontext():
            for epochs, optimizer in ((1, SGD(0.0)), (2, SGD(rate, 0.5))):
                model.compile(optimizer, "mse")
                fit(model, Job(None, epochs), TrackerCallback(tracker))
        return model.get_weights()[0].item()

    in_stages("a", RATE)
    weight = in_stages("b", RATE / 2, start_from=tmp_path / "a")
    assert weight == weight_after([0] * 3 + [RATE] + [RATE / 2] * 5)


def test_the_error_for_a_model_of_another_shape_names_before_load(tmp_path):
    train(tmp_path, SGD(RATE), 1)
    wider = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, use_bias=False)])
    wider.compile(SGD(RATE), "mse")
    with pytest.raises(ValueError, match="before_load=function"):
        fit(wider, Job(None), TrackerCallback(ss.Tracker(ss.defaults(tmp_path))))
