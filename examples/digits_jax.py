"""Softmax regression in JAX: jit, donated buffers, five steps to a lax.scan, and Controls."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import shared
import stepsignal as ss

FOLDER = "runs/digits-jax"
LOOP = 5


class State(ss.Controls):
    """The loop reads these attributes at each call, so it sees what actions have done."""

    def __init__(self):
        self.params = {"weights": jnp.zeros((64, 10)), "bias": jnp.zeros(10)}
        self.lr = 1.0

    def scale(self, name, factor):
        if name != "lr":
            raise ValueError(f"only 'lr' can decay, got {name!r}")
        self.lr *= factor

    def stage(self):
        """Copy the state, since the next call donates it, and return what writes the copy later."""
        copy = jax.tree.map(np.array, {"lr": self.lr, **self.params})
        return lambda path: np.savez(path + ".npz", **copy)

    def save(self, path):
        self.stage()(path)

    def load_weights(self, path):
        with np.load(path + ".npz") as saved:
            self.params = {name: jnp.asarray(saved[name]) for name in self.params}

    def load(self, path):
        self.load_weights(path)
        with np.load(path + ".npz") as saved:
            self.lr = float(saved["lr"])


def scores(params, images):
    return images @ params["weights"] + params["bias"]


def loss_of(params, images, labels):
    return -jax.nn.log_softmax(scores(params, images))[jnp.arange(len(labels)), labels].mean()


@partial(jax.jit, donate_argnums=0)
def train_loop(params, lr, batches):
    def step(params, batch):
        loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
        return jax.tree.map(lambda old, gradient: old - lr * gradient, params, gradients), loss

    return jax.lax.scan(step, params, batches)


(images, labels), validation = shared.load_data()
shape = (-1, LOOP, shared.BATCH_SIZE)
loops = list(zip(images.reshape(*shape, 64), labels.reshape(shape)))

state, worse = State(), ss.Stalled("eval/accuracy", 2, mode="max")
callbacks = [
    *ss.defaults(FOLDER, best="eval/accuracy", mode="max"),
    ss.RestoreWeights(f"{FOLDER}/best", worse),
    ss.Decay("lr", 0.5, worse),
]
with ss.Tracker(callbacks, controls=state, overlap=True) as tracker:
    for _ in tracker.epochs(shared.EPOCHS):
        for batches in tracker.steps(loops):
            state.params, losses = train_loop(state.params, state.lr, batches)
            tracker.record_loop(LOOP, each={"loss": losses})
        right = scores(state.params, validation[0]).argmax(axis=1) == validation[1]
        tracker.report({"eval/accuracy": right.mean()})

shared.summarize(FOLDER)
