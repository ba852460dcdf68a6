"""Copies what a ``tf.train.Checkpoint`` would write, and writes it later from host memory."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from stepsignal.staging.buffers import HostBuffers


class Copy(NamedTuple):
    #: Writes what ``checkpoint.write`` would have written at a path.
    write: Callable[[str], object]
    #: The copy of each float variable, by the id of the object that has saved it.
    variables: dict[int, Any]


class _Gathered(Exception):
    """Ends a checkpoint's ``write`` before it has written a tensor."""


class _Gatherer:
    """A sharding callback. It is the one public way to see the tensors that a checkpoint writes."""

    description = "Hand the tensors to stepsignal."

    def __init__(self) -> None:
        self.entries: Sequence[Any] = ()

    def __call__(self, entries: Sequence[Any]) -> Any:
        if tf.executing_eagerly():  # the callback is traced if other tasks have variables too
            self.entries = entries
        raise _Gathered


def copy_checkpoint(checkpoint: Any, buffers: HostBuffers) -> Copy | None:
    """Return a copy, or None if this checkpoint or this release of TensorFlow allows none."""
    if not hasattr(tf.train.experimental, "ShardingCallback"):
        return None
    tf.train.experimental.ShardingCallback.register(_Gatherer)
    gatherer = _Gatherer()
    options = tf.train.CheckpointOptions(experimental_sharding_callback=gatherer)
    with TemporaryDirectory() as folder:
        with suppress(_Gathered):
            checkpoint.write(os.path.join(folder, "unused"), options)
        entries, gatherer.entries = gatherer.entries, ()
        if os.listdir(folder) or not entries:  # an object with a saver of its own has written
            return None
    if any("CUSTOM" in entry.tensor.device for entry in entries):  # those are DTensors
        return None
    floats = [entry for entry in entries if entry.dtype.is_floating and entry.shape.num_elements()]
    blocks = buffers.take([one.shape.num_elements() * one.dtype.size for one in floats])
    copies = {}
    for entry, block in zip(floats, blocks):
        copies[id(entry)] = np.ndarray(entry.shape, entry.dtype.as_numpy_dtype, block)
        np.copyto(copies[id(entry)], np.asarray(entry.tensor))
    with tf.device("CPU:0"):
        values = [copies[id(one)] if id(one) in copies else _kept(one.tensor) for one in entries]
    names = [entry.checkpoint_key for entry in entries]
    slices = [entry.slice_spec for entry in entries]
    variables = {id(entry.trackable): copies[id(entry)] for entry in floats}
    return Copy(partial(_write, names, slices, values), variables)


def _kept(tensor: Any) -> Any:
    """Return a tensor that keeps this value. That of a variable may share the variable's memory."""
    return tensor if tensor.dtype == tf.variant else tf.raw_ops.DeepCopy(x=tensor)


def _write(names: list[str], slices: list[str], values: list[Any], path: str) -> None:
    with tf.device("CPU:0"):
        tensors = [_shared(one) if isinstance(one, np.ndarray) else one for one in values]
        tf.raw_ops.SaveV2(prefix=path, tensor_names=names, shape_and_slices=slices, tensors=tensors)


def _shared(array: Any) -> Any:
    """Return a tensor in the array's memory. NumPy can hand over bfloat16 only as integers."""
    bits = tf.experimental.dlpack.from_dlpack(array.view(f"i{array.itemsize}").__dlpack__())
    return tf.bitcast(bits, tf.as_dtype(array.dtype))
