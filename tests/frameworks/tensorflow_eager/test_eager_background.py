"""Snapshots that a worker writes from a copy, against what a tf.train.Checkpoint writes."""

import math

import numpy as np
import pytest
import tensorflow as tf

import stepsignal as ss
from held_saves import files_written_by, held_until
from stepsignal.adapters.tensorflow import TensorFlowControls
from stepsignal.staging.buffers import HostBuffers

NAME = "model.ckpt"
CAN_COPY = hasattr(tf.train.experimental, "ShardingCallback")
copies = pytest.mark.skipif(
    not CAN_COPY, reason="this release does not show a checkpoint's tensors"
)


class Training:
    """A model with dense and sparse updates, and an iterator."""

    def __init__(self, **others):
        tf.keras.utils.set_random_seed(0)
        layers = tf.keras.layers
        self.model = tf.keras.Sequential(
            [tf.keras.Input([1]), layers.Embedding(9, 2), layers.Dense(1)]
        )
        self.optimizer = tf.keras.optimizers.SGD(0.1, 0.5)
        self.items = iter(tf.data.Dataset.range(6).shuffle(6, 0).batch(1).batch(1))
        self.controls = TensorFlowControls(
            model=self.model, optimizer=self.optimizer, items=self.items, **others
        )

    def step(self, item):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self.model(item) - 1) ** 2)
        weights = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    def run(self, *callbacks):
        weights = {}
        with ss.Tracker(callbacks, controls=self.controls) as tracker:
            for item in tracker.steps(self.items):
                self.step(item)
                tracker.record()
                weights[tracker.step] = self.model.get_weights()
        return weights


def tensors_in(folder):
    reader = tf.train.load_checkpoint(str(folder / NAME))
    dtypes = reader.get_variable_to_dtype_map()
    values = {name: reader.get_tensor(name) for name in dtypes if dtypes[name] != tf.variant}
    return dtypes, {name: np.asarray(value).tolist() for name, value in values.items()}


@copies
@pytest.mark.filterwarnings("ignore:the callbacks have changed")
def test_a_held_snapshot_has_its_step_and_resumes_exactly(tmp_path):
    with held_until(5, tmp_path) as held:
        whole = Training().run(ss.Snapshot(tmp_path / "s", ss.At(2)), held)
    model = Training().model
    tf.train.Checkpoint(model=model).read(str(tmp_path / "s" / NAME)).expect_partial()
    np.testing.assert_equal(model.get_weights(), whole[2])
    resumed = Training().run(ss.Resume(tmp_path / "s"))
    np.testing.assert_equal(resumed, {step: whole[step] for step in range(3, 7)})


@copies
def test_a_copy_gives_the_files_of_save(tmp_path):
    values = ("text", True, np.zeros([0, 2]), tf.ones([2], tf.bfloat16), [1, 2])
    odd = [tf.Variable(value, trainable=False) for value in values]
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0)
    table.insert(["key"], [1.0])
    training = Training(odd=odd, table=table)
    training.step(next(training.items))
    odd[-1].scatter_add(tf.IndexedSlices([1], [0]))  # from now on it is updated in place
    saved = files_written_by(training.controls.save, tmp_path / "saved", NAME)
    write = training.controls.stage()
    training.step(next(training.items))
    odd[-1].scatter_add(tf.IndexedSlices([1], [0]))
    table.insert(["key"], [2.0])
    copied = files_written_by(write, tmp_path / "copied", NAME)
    assert copied.keys() == saved.keys()
    assert all(copied[name] == saved[name] for name in saved if name.endswith(".json"))
    assert tensors_in(tmp_path / "copied") == tensors_in(tmp_path / "saved")


@copies
def test_the_check_reads_buffers_that_the_next_copy_reuses():
    training, buffers = Training(), HostBuffers()
    training.step(next(training.items))
    first = training.controls.copy_state(buffers)
    for variable in (training.model.weights[0], training.optimizer.variables[-1]):
        variable.assign(tf.fill(variable.shape, math.inf))
    assert first.find_non_finite() == {}
    second, expected = training.controls.copy_state(buffers), training.controls.find_non_finite()
    assert second.find_non_finite() == first.find_non_finite() == expected
    assert len(expected) == 2


@pytest.mark.skipif(CAN_COPY, reason="this release shows a checkpoint's tensors")
def test_an_older_release_is_left_to_save():
    assert Training().controls.copy_state(HostBuffers()) is None
