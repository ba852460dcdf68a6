"""A branch has the parent's running state, and the script's rate or schedule."""

import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.tensorflow import TensorFlowControls

optimizers = tf.keras.optimizers
needs_keras_3 = pytest.mark.skipif(tf.__version__ < "2.16", reason="it is of Keras 3")
needs_keras_2 = pytest.mark.skipif(tf.__version__ >= "2.16", reason="it is of Keras 2")


def train(folder, optimizer, steps, **options):
    """Every gradient is -1. Return the two weights."""
    model = tf.keras.layers.Dense(1, kernel_initializer="zeros")
    model.build([None, 1])
    weights, controls = model.trainable_variables, TensorFlowControls(model=model, sgd=optimizer)
    with ss.Tracker(
        ss.defaults(folder, **options), controls=controls, total_steps=steps
    ) as tracker:
        for _ in tracker.steps():
            scale = getattr(optimizer, "initial_scale", 1.0)
            optimizer.apply_gradients([(-scale * tf.ones(one.shape), one) for one in weights])
            tracker.record(loss=1.0)
    return [weight.numpy().item() for weight in weights]


def scaled(rate, momentum):
    return optimizers.LossScaleOptimizer(optimizers.SGD(rate, momentum), initial_scale=4.0)


@pytest.mark.varies
@pytest.mark.parametrize(
    "make",
    [
        optimizers.SGD,
        pytest.param(scaled, marks=needs_keras_3),
        pytest.param(lambda *given: optimizers.legacy.SGD(*given), marks=needs_keras_2),
    ],
)
def test_a_rate_and_a_schedule_replace_each_other(tmp_path, make):
    def halving():
        return make(optimizers.schedules.ExponentialDecay(1.0, 1, 0.5), 0.5)

    # Each move is half of the last one, and the rate: 1, 1.5, 1, 0.625 and then 2.3125.
    assert train(tmp_path / "a", make(1.0, 0.5), 2) == [2.5] * 2
    assert train(tmp_path / "b", halving(), 3, start_from=tmp_path / "a") == [3.5] * 2
    assert train(tmp_path / "b", halving(), 4, start_from=tmp_path / "a") == [4.125] * 2
    assert train(tmp_path / "c", make(2.0, 0.5), 5, start_from=tmp_path / "b") == [6.4375] * 2
    assert train(tmp_path / "d", halving(), 2, start_from=tmp_path / "a/snapshots/0") == [2] * 2


def test_a_rate_that_the_controls_have_by_name_is_the_scripts(tmp_path):
    for name, rate, parent in (("a", 1.0, None), ("b", 0.5, tmp_path / "a")):
        lr = tf.Variable(rate, trainable=False)
        controls = TensorFlowControls(weight=tf.Variable(1.0), lr=lr)
        with ss.Tracker(ss.defaults(tmp_path / name, start_from=parent), controls=controls):
            assert lr.numpy() == rate


def test_before_load_gives_a_weight_the_shape_that_it_has_grown_to(tmp_path):
    def begun(**options):
        model.weight = tf.Variable([1.0])
        return ss.Tracker(
            ss.defaults(tmp_path, **options), controls=TensorFlowControls(model=model)
        )

    model = tf.Module()
    with begun() as tracker:
        model.weight = tf.Variable([2.0, 3.0])
        tracker.record(loss=1.0)
    with pytest.raises(ValueError, match="before_load=function"), begun():
        pass
    with begun(before_load=lambda found: setattr(model, "weight", tf.Variable([0.0, 0.0]))):
        assert model.weight.numpy().tolist() == [2, 3]


def test_another_optimizer_starts_without_state_but_at_the_step_of_its_schedule(tmp_path):
    start, _ = train(tmp_path / "a", optimizers.RMSprop(1.0), 2)
    halving = optimizers.SGD(optimizers.schedules.ExponentialDecay(1.0, 1, 0.5), 0.5)
    weights = train(tmp_path / "b", halving, 3, start_from=tmp_path / "a")
    assert weights == pytest.approx([start + 0.25] * 2)
