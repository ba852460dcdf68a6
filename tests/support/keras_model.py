"""The contract's model and recipes on Keras. TESTED_KERAS=tf_keras chooses that package."""

import importlib
import itertools
import os
from dataclasses import replace

import numpy as np
import pytest

import stepsignal as ss
from stepsignal.adapters.keras import TrackerCallback

keras = importlib.import_module(os.environ.get("TESTED_KERAS", "keras"))
BACKEND = keras.backend.backend()
VERSION = tuple(int(part) for part in keras.__version__.split(".")[:2])
IS_KERAS_2 = VERSION < (3, 0)
needs_keras_3 = pytest.mark.skipif(IS_KERAS_2, reason="Keras 2 lacks it")
on_keras_2 = pytest.mark.skipif(not IS_KERAS_2, reason="only Keras 2 has it")
not_on_jax = pytest.mark.skipif(BACKEND == "jax", reason="its loop carries one optimizer")


def dense(job):
    start = keras.initializers.Constant(job.weight)
    return keras.layers.Dense(1, use_bias=False, kernel_initializer=start)


def sgd(job, **options):
    return keras.optimizers.SGD(job.lr, job.momentum, **options)


def model_for(job, kind=keras.Model, accumulation=None, optimizer=None, **options):
    inputs = keras.Input((1,))
    model = kind(inputs, dense(job)(inputs))
    accumulating = {"gradient_accumulation_steps": accumulation} if accumulation else {}
    model.compile(optimizer or sgd(job, **accumulating), "mse", **options)
    return model


def data(batches):
    inputs = np.array(batches, np.float32)[:, None]
    return inputs, np.zeros_like(inputs)


class Batches(keras.utils.Sequence):
    def __init__(self, job, **options):
        super().__init__(**options)
        self.inputs, self.targets = data(job.batches)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index : index + 1], self.targets[index : index + 1]


def fit(model, job, *callbacks, **options):
    options = {"verbose": 0, "shuffle": False, "initial_epoch": job.epochs_done, **options}
    if job.workers and BACKEND == "torch":
        import torch

        pairs = list(zip(*data(job.batches)))
        options["x"] = torch.utils.data.DataLoader(pairs, num_workers=job.workers)
    elif job.workers:
        in_processes = {"workers": job.workers, "use_multiprocessing": True}
        options.update(in_processes if IS_KERAS_2 else {})
        # Keras 3 carries what its workers have prefetched over to the next epoch, so its order
        # depends on their timing. With equal batches, two runs can still be compared.
        alike = replace(job, batches=job.batches[:1] * len(job.batches))
        options["x"] = Batches(job) if IS_KERAS_2 else Batches(alike, **in_processes)
    elif "x" not in options:
        batches = job.micro_batches if job.recipe == "accumulation" else job.batches
        options.update(zip("xy", data(batches)), batch_size=1)
    return model.fit(epochs=job.epochs, callbacks=list(callbacks), **options)


def tracked(*callbacks):
    history = ss.History()
    return TrackerCallback(ss.Tracker([history, *callbacks])), history


class BeforeStep(keras.callbacks.Callback):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def on_train_batch_begin(self, batch, logs=None):
        self.job.before_micro_batch()
        if self.job.recipe != "accumulation" or batch % 2 == 0:
            self.job.before_step()


class OwnStep(keras.Model):
    """A subclass writes `update`, once for all backends. It gives gradients in closed form."""

    def train_step(self, *arguments):
        if BACKEND != "jax":
            self.update(arguments[0][0])
            return {one.name: one.result() for one in self.metrics if one.name == "loss"}
        groups = [self.trainable_variables, [], self.optimizer.variables, self.metrics_variables]
        state, batch = arguments
        with keras.StatelessScope(
            list(zip(itertools.chain(*groups), itertools.chain(*state)))
        ) as scope:
            self.update(batch[0])
            logs = {"loss": self.metrics[0].result()}
        return logs, tuple([scope.get_current_value(one) for one in group] for group in groups)

    def show(self, outputs):
        """Keras 2 updates its metric whenever the loss is computed."""
        if IS_KERAS_2:
            self.compiled_loss(outputs * 0, outputs)
        else:
            self.metrics[0].update_state(keras.ops.mean(outputs**2))


def descend(optimizer, layer, x):
    gradient = 2 * layer(x) * x
    optimizer.apply_gradients([(gradient, layer.kernel)])


class TwoPasses(OwnStep):
    def update(self, x):
        layer = self.layers[-1]
        self.show(layer(x))
        layer.kernel.assign(layer.kernel * 2)
        self.show(layer(x))
        layer.kernel.assign(layer.kernel / 2)
        descend(self.optimizer, layer, x)


class Gan(OwnStep):
    """As in Keras's examples, it has optimizers of its own, and compiles a default one too."""

    def compile(self, first, second):
        super().compile(loss="mse")
        self.first, self.second = first, second

    def update(self, x):
        self.show((self.layers[1](x) + self.layers[2](x)) / 2)
        descend(self.first, self.layers[1], x)
        descend(self.second, self.layers[2], x)


def gan(job):
    inputs = keras.Input((1,))
    model = Gan(inputs, keras.layers.Average()([dense(job)(inputs), dense(job)(inputs)]))
    model.compile(sgd(job), sgd(job))
    return model


def with_multi_optimizer(job):
    inputs, layers = keras.Input((1,)), [dense(job), dense(job)]
    model = keras.Model(inputs, keras.layers.Average()([one(inputs) for one in layers]))
    # Each weight gets half of the gradient.
    optimizers = [keras.optimizers.SGD(2 * job.lr, job.momentum, name=name) for name in "ab"]
    chosen = keras.optimizers.MultiOptimizer(lambda one: optimizers[one is layers[1].kernel])
    model.compile(chosen, "mse")
    return model


class SwapsForValidation(keras.callbacks.Callback):
    """Keras 2 has no SwapEMAWeights, so its users write one."""

    def on_test_begin(self, logs=None):
        self.trained = self.model.get_weights()
        self.model.set_weights([(one + 1) / 2 for one in self.trained])

    def on_test_end(self, logs=None):
        self.model.set_weights(self.trained)


def recipe_for(job):
    """The model, the callbacks beside ours, and the options of `fit`."""
    callbacks, recipe = keras.callbacks, job.recipe
    if recipe == "skipped update":
        scaler = keras.mixed_precision.LossScaleOptimizer(sgd(job), initial_scale=4.0)
        return model_for(job, optimizer=scaler), [], {}
    if recipe == "two optimizers":  # JAX's loop carries only the compiled optimizer's state
        return with_multi_optimizer(job) if BACKEND == "jax" else gan(job), [], {}
    if recipe == "swapped weights" and IS_KERAS_2:
        return model_for(job), [SwapsForValidation()], {}
    if recipe == "swapped weights":
        optimizer = sgd(job, use_ema=True, ema_momentum=0.5)
        return model_for(job, optimizer=optimizer), [callbacks.SwapEMAWeights()], {}
    if recipe == "own schedule":
        halving = callbacks.LearningRateScheduler(lambda epoch, lr: lr / 2 if epoch else lr)
        job.folder.mkdir(parents=True, exist_ok=True)
        path = str(job.folder / "{epoch}.weights.h5")
        return (
            model_for(job),
            [halving, callbacks.ModelCheckpoint(path, save_weights_only=True)],
            {},
        )
    if recipe == "endless data":
        return model_for(job), [], {"x": endless(job), "steps_per_epoch": len(job.batches)}
    kind = TwoPasses if recipe == "two passes" else keras.Model
    return model_for(job, kind, accumulation=2 if recipe == "accumulation" else None), [], {}


def endless(job):
    if BACKEND != "tensorflow":
        return (data([x]) for x in itertools.cycle(job.stream))
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(data(job.stream)).batch(1).repeat()
