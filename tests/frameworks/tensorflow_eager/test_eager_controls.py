from functools import partial

import pytest
import tensorflow as tf

import stepsignal as ss
from released import ReleasedControlsSample
from stepsignal.adapters.tensorflow import TensorFlowControls
from stepsignal.testing import ControlsContract


def step(model, optimizer, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(tf.constant([[x]], tf.float32)) ** 2)
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    return loss


class TestTensorFlowControls(ControlsContract, ReleasedControlsSample):
    sample = "tensorflow-controls"

    @pytest.mark.skipif(tf.__version__ < "2.16", reason="the sample was written under Keras 3")
    def test_a_snapshot_of_release_0_2_gives_the_same_run(self, tmp_path):
        super().test_a_snapshot_of_release_0_2_gives_the_same_run(tmp_path)

    def make(self, job):
        tf.keras.utils.set_random_seed(0)
        tf.random.get_global_generator().reset_from_seed(0)
        start = tf.keras.initializers.Constant(job.weight)
        dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=start)
        model = tf.keras.Sequential([tf.keras.Input([1]), dense])
        optimizer = tf.keras.optimizers.SGD(job.lr, job.momentum)
        rng = tf.random.Generator.from_seed(1)

        def draw():
            return float(tf.random.get_global_generator().uniform([]) * tf.random.uniform([]))

        controls = TensorFlowControls(model=model, optimizer=optimizer, rng=rng)
        return controls, partial(step, model, optimizer), draw


def test_an_iterator_and_a_generator_go_on_from_their_own_place(tmp_path):
    def run(name, total):
        items, rng = iter(tf.data.Dataset.range(8).shuffle(8, 0)), tf.random.Generator.from_seed(0)
        controls = TensorFlowControls(weight=tf.Variable(1.0), items=items, rng=rng)
        callbacks, seen = [ss.Resume(tmp_path / name), ss.Snapshot(tmp_path / name, ss.AtEnd())], []
        with ss.Tracker(callbacks, controls=controls, total_steps=total) as tracker:
            for item in tracker.steps(items):
                seen.append((int(item), float(rng.normal([]))))
                tracker.record()
        return seen

    assert run("cut", 3) + run("cut", 8) == run("whole", 8)


def test_a_scheduled_rate_cannot_decay():
    optimizer = tf.keras.optimizers.SGD(tf.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))
    with pytest.raises(ValueError, match="cannot decay"):
        TensorFlowControls(optimizer=optimizer).scale("lr", 0.5)


def test_the_first_loss_after_a_resume_has_the_saved_scale(tmp_path):
    def losses():
        weight, history, path = (
            tf.keras.layers.Dense(1, None, False, "ones"),
            ss.History(),
            tmp_path,
        )
        weight.build([None, 1])
        optimizer = tf.keras.mixed_precision.LossScaleOptimizer(
            tf.keras.optimizers.SGD(0.125), dynamic_growth_steps=1
        )
        scaled = getattr(optimizer, "get_scaled_loss", None)  # Keras 2
        callbacks = [history, ss.Resume(path / "s"), ss.Snapshot(path / "s", ss.At(2))]
        controls = TensorFlowControls(model=weight, optimizer=optimizer)
        with ss.Tracker(callbacks, controls=controls) as tracker:
            for _ in tracker.steps(range(4)):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(weight(tf.ones([1, 1])) ** 2)
                    large = (scaled or optimizer.scale_loss)(loss)
                gradients = tape.gradient(large, weight.trainable_variables)
                gradients = optimizer.get_unscaled_gradients(gradients) if scaled else gradients
                optimizer.apply_gradients(zip(gradients, weight.trainable_variables))
                tracker.record(loss=loss)
        return history.window()["loss"].tolist()

    assert losses()[2:] == losses() == [0.75**4, 0.75**6]


def test_a_shuffled_dataset_is_warned_of_at_the_resume(tmp_path):
    def train(data):
        callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", ss.At(1))]
        with ss.Tracker(callbacks, controls=TensorFlowControls(w=tf.Variable(1.0))) as tracker:
            for _ in tracker.steps(data.batch(1)):
                tracker.record()

    train(tf.data.Dataset.range(3).shuffle(3))
    train(tf.data.Dataset.range(3))
    with pytest.warns(UserWarning, match="shuffled dataset is not restored"):
        train(tf.data.Dataset.range(3).shuffle(3))


def test_a_resume_names_the_functions_whose_random_state_is_lost(tmp_path, caplog):
    generator = tf.random.Generator.from_seed(0)

    @tf.function
    def with_own_counter():
        return tf.random.normal([])

    @tf.function
    def with_generator():
        return generator.normal([])

    with_own_counter(), with_generator()
    controls = TensorFlowControls(weight=tf.Variable(1.0), generator=generator)
    controls.save(str(tmp_path / "model.ckpt"))
    controls.load(str(tmp_path / "model.ckpt"))
    assert "'with_own_counter'" in caplog.text
    assert "with_generator" not in caplog.text


def trainer(optimizer):
    model = tf.keras.layers.Dense(2, None, False, "ones")
    model.build([None, 1])
    return model, partial(step, model, optimizer)


class Halving(tf.keras.optimizers.schedules.LearningRateSchedule):
    """Like many, it has no get_config."""

    def __call__(self, step):
        return 0.25 * 0.5 ** tf.cast(step, tf.float32)


def test_each_optimizer_has_its_own_rate(tmp_path):
    actor, critic = tf.keras.optimizers.SGD(Halving()), tf.keras.optimizers.SGD(0.25)
    (model, first), (_, second), history = trainer(actor), trainer(critic), ss.History()
    callbacks = [history, ss.OptimizerSettings("lr", "critic.lr"), ss.Snapshot(tmp_path, ss.At(9))]
    controls = TensorFlowControls(model=model, actor=actor, critic=critic)
    with ss.Tracker([*callbacks, ss.Decay("critic.lr", 0.5, ss.At(2))], controls=controls) as run:
        for _ in range(3):
            run.record(loss=first(1) + second(1))
    assert history.window()["lr"].tolist() == [1 / 4, 1 / 8, 1 / 16]
    assert history.window()["critic.lr"].tolist() == [1 / 4, 1 / 4, 1 / 8]


OPTIMIZERS = {
    "Adam": lambda: tf.keras.optimizers.Adam(Halving(), use_ema=True),
    "Adagrad": lambda: tf.keras.optimizers.Adagrad(0.25),
    "Nadam": lambda: tf.keras.optimizers.Nadam(0.25),
    "scaled": lambda: tf.keras.mixed_precision.LossScaleOptimizer(
        tf.keras.optimizers.RMSprop(0.25), dynamic_growth_steps=2
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rollback_to_the_start_gives_the_optimizer_its_first_state(name, tmp_path):
    optimizer, fresh, path = OPTIMIZERS[name](), OPTIMIZERS[name](), str(tmp_path / "model.ckpt")
    model, train_on = trainer(optimizer)
    own = {
        "average": [tf.Variable([1.0], False)],
        "count": tf.Variable(0),
        "heat": tf.Variable(1.0, False),
    }
    items = iter(tf.data.Dataset.range(9))
    controls = TensorFlowControls(model=model, optimizer=optimizer, items=items, **own)
    controls.save(path)
    for x in (1, 1, float("nan")):
        train_on(x), next(items)
    own["average"][0].assign([2.0]), own["count"].assign(3), own["heat"].assign(4)
    count = int(optimizer.iterations)
    controls.roll_back(path)
    assert model.get_weights()[0].tolist() == [[1, 1]]
    assert [float(one.numpy().sum()) for one in (*own["average"], own["count"], own["heat"])] == [
        1,
        3,
        4,
    ]
    assert (int(next(items)), int(optimizer.iterations)) == (3, count)

    inner, fresh_inner = (getattr(one, "inner_optimizer", one) for one in (optimizer, fresh))
    fresh_inner.build(model.trainable_variables)
    for variable, first in zip(inner.variables, fresh_inner.variables):
        if "average" in variable.name:
            assert variable.numpy().tolist() == [[1, 1]]
        elif len(variable.shape):
            assert variable.numpy().tolist() == first.numpy().tolist()
        else:
            assert variable.numpy() > 0
    if hasattr(optimizer, "dynamic_scale"):
        assert float(optimizer.dynamic_scale.numpy()) == optimizer.initial_scale


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_model_without_weights_is_warned_of_at_the_first_snapshot(is_compiled, tmp_path, caplog):
    model, path = tf.keras.layers.Dense(1), str(tmp_path / "model.ckpt")
    if is_compiled:
        model.optimizer = tf.keras.optimizers.SGD()
    controls = TensorFlowControls(model=model)
    controls.save(path)
    assert "call the model once" in caplog.text
    model(tf.ones([1, 1]))
    with pytest.raises(ValueError, match="lacks weights"):
        controls.roll_back(path)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("operation", ["load_weights", "roll_back"])
def test_a_compiled_models_optimizer_keeps_its_rate_and_count(operation, steps_before, tmp_path):
    model = tf.keras.Sequential(
        [tf.keras.Input([1]), tf.keras.layers.Dense(1, None, False, "ones")]
    )
    optimizer, path = tf.keras.optimizers.SGD(0.125, 0.5), str(tmp_path / "model.ckpt")
    model.compile(optimizer, "mse")
    controls = TensorFlowControls(model=model, optimizer=optimizer)
    for _ in range(steps_before):
        step(model, optimizer, 1)
    controls.save(path)
    controls.scale("lr", 0.5)
    step(model, optimizer, 1)
    getattr(controls, operation)(path)
    assert model.get_weights()[0].item() == 0.75**steps_before
    assert (controls.learning_rates(), int(optimizer.iterations)) == ([0.0625], steps_before + 1)


def linear():
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    return tf.keras.Sequential([tf.keras.Input((1,)), layer])


def test_load_weights_leaves_an_optimizer_that_the_model_holds_under_any_name(tmp_path):
    model, optimizer = linear(), tf.keras.optimizers.Adam(0.1)
    model.stepper = optimizer
    controls = TensorFlowControls(model=model, optimizer=optimizer)
    step(model, optimizer, 1.0)
    controls.save(str(tmp_path / "model.ckpt"))
    step(model, optimizer, 1.0)
    controls.load_weights(str(tmp_path / "model.ckpt"))
    assert model.get_weights()[0].item() == pytest.approx(0.9, rel=1e-4)
    assert int(optimizer.iterations) == 2


@pytest.mark.parametrize("saved_at", [0, 4])
def test_adams_updates_have_their_usual_size_after_an_early_rollback(saved_at, tmp_path):
    model, optimizer = linear(), tf.keras.optimizers.Adam(1e-4)
    controls = TensorFlowControls(model=model, optimizer=optimizer)
    for _ in range(saved_at):
        step(model, optimizer, 1.0)
    controls.save(str(tmp_path / "model.ckpt"))
    step(model, optimizer, 1.0)
    optimizer.iterations.assign(5000)
    controls.roll_back(str(tmp_path / "model.ckpt"))
    weights = [float(step(model, optimizer, 1.0)) ** 0.5 for _ in range(15)]
    assert (weights[0] - weights[-1]) / 14 == pytest.approx(1e-4, rel=0.05)
