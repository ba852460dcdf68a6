"""Holds TensorFlow 2's eager tensors, which never change, and its variables, which do."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from stepsignal.arrays import numpy as numpy_arrays
from stepsignal.arrays.pending import Pending, Replicas, UnsupportedValueError, shape_of

_fetch = numpy_arrays.fetch_in_turn(lambda tensor: tensor.numpy())


def holder_for(kind: type) -> Any:
    if issubclass(kind, (tf.Tensor, tf.Variable)):
        return hold
    return {"PerReplica": _hold_replicas, "Mirrored": _hold_mirrored}.get(kind.__name__)


def _hold_mirrored(value: Any) -> Any:
    return hold(value.values[0])


def _hold_replicas(value: Any) -> Any:
    parts = [hold(part if tf.is_tensor(part) else tf.constant(part)) for part in value.values]
    if any(shape_of(part) or isinstance(part, str) for part in parts):
        raise UnsupportedValueError(
            "a PerReplica of arrays or text; pass it through strategy.gather or strategy.reduce"
        )
    return Replicas(parts)


def hold(value: Any) -> Any:
    if not tf.executing_eagerly() or not hasattr(value, "numpy"):
        raise UnsupportedValueError(
            "a graph tensor, which has no value yet; return it from the tf.function and "
            "record it outside, or use TrackerHook or Outfeed"
        )
    if value.dtype in (tf.resource, tf.variant):
        raise UnsupportedValueError(f"a tensor of dtype {value.dtype.name}; record its contents")
    tensor = tf.convert_to_tensor(value)  # a variable's next update does not change this
    if ":CPU:" in tensor.device:
        return numpy_arrays.hold(tensor.numpy())
    return Pending(
        tensor, tuple(tensor.shape), tensor.shape.num_elements() * tensor.dtype.size, _fetch
    )
