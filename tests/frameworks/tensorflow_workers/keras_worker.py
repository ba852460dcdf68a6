"""Keras's fit on two replicas: of two workers, or without TF_CONFIG of one process."""

import importlib
import os
import sys

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from stepsignal.adapters.keras import TrackerCallback, group
from stepsignal.process.rank import process_rank
from stores import join_toy_store
from tf_cluster import two_replicas

keras, rank = importlib.import_module(sys.argv[1]), process_rank()
strategy = two_replicas()

# The last batch of 3 goes to the replicas as 2 and 1, so a plain mean of the two would be wrong.
INPUTS = np.array([1, 2, 3, 1, 0.5, 1, 1, 1, 3, 1, 1, 2, 2, 2, 0.5], "float32")


def expected(steps, decay_at=None):
    """Of (w x)^2. Each replica's gradient is of its own mean, and those two are averaged."""
    weight, rate, losses = 1.0, 0.01, []
    for step in range(steps):
        squares = INPUTS[step % 4 * 4 :][:4] ** 2
        losses.append(weight**2 * squares.mean())
        rate *= 0.5 if step == decay_at else 1
        weight -= rate * weight * (squares[:2].mean() + squares[2:].mean())
    return pytest.approx(losses, rel=1e-5)


def fit(*callbacks, others=(), size=1, is_tracked=True):
    with strategy.scope():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(keras.optimizers.SGD(0.01), "mse", steps_per_execution=size)
    data = tf.data.Dataset.from_tensor_slices((INPUTS[:, None], 0 * INPUTS[:, None])).batch(4)
    rows = Rows()
    callback = TrackerCallback(ss.Tracker([rows, *callbacks], flush_every=2))
    listed = [*[callback] * is_tracked, *others]
    model.fit(data, validation_data=data, epochs=2, verbose=0, callbacks=listed)
    return rows.losses, callback.tracker


class Rows(ss.Callback):
    def __init__(self):
        self.losses = []

    def on_window(self, tracker, window):
        self.losses += window["loss"].tolist() if window.phase == "train" else []


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        assert epoch == 0, "crash"


def each_step_has_its_loss(size):
    losses, tracker = fit(size=size)
    assert losses == expected(8), losses
    assert tracker.group.size == 1 + ("TF_CONFIG" in os.environ)


def stops_and_resumes(path):
    def steering():
        return ss.Resume(path), ss.Snapshot(path, ss.At(2)), ss.Decay("lr", 0.5, ss.At(1))

    stop = [ss.StopWhen(ss.Below("loss", 2))] * (rank == 0)
    assert fit(*steering(), *stop)[0] == expected(2, decay_at=1)
    losses = fit(*steering())[0]
    assert losses == pytest.approx(expected(8, decay_at=1).expected[2:], rel=1e-5), losses


def goes_on_from_a_backup():
    with pytest.raises(AssertionError, match="crash"):
        fit(others=[keras.callbacks.BackupAndRestore("backup"), Crash()])
    losses, tracker = fit(others=[keras.callbacks.BackupAndRestore("backup")])
    assert (losses, tracker.step) == (pytest.approx(expected(8).expected[4:], rel=1e-5), 8), losses


class Halves(keras.callbacks.Callback):
    def on_test_begin(self, logs=None):
        self.model.set_weights([weight / 2 for weight in self.model.get_weights()])

    def on_test_end(self, logs=None):
        self.model.set_weights([weight * 2 for weight in self.model.get_weights()])


def resumes_the_trained_weights_of_a_best_snapshot():
    for first in (0, 4):
        best = ss.Snapshot("best", ss.Improved("eval/loss", mode="max"))
        losses = fit(best, ss.Resume("best"), others=[Halves()])[0]
        assert losses == pytest.approx(expected(8).expected[first:], rel=1e-5), losses
    assert os.path.exists("best/model.weights.h5.trained.npz")


def the_chief_alone_is_not_kept_waiting():
    group._ROLL_CALL_SECONDS = 0.5
    losses, tracker = fit(is_tracked=rank == 0)
    assert (losses[:1], tracker.group.size) == ([2.5] * (rank == 0), 1), losses


each_step_has_its_loss(1)
if not hasattr(keras, "ops"):  # Keras 3 itself fails at this
    each_step_has_its_loss(3)
stops_and_resumes("last")
if "TF_CONFIG" in os.environ:
    stops_and_resumes(f"{join_toy_store()}/last")
    goes_on_from_a_backup()
    resumes_the_trained_weights_of_a_best_snapshot()
    the_chief_alone_is_not_kept_waiting()
