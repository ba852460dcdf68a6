"""Chainer variables, on any of its backends."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np

from stepsignal.arrays import numpy as numpy_arrays
from stepsignal.arrays.in_turn import fetch_in_turn
from stepsignal.arrays.pending import Pending, UnsupportedValueError

_fetch = fetch_in_turn(chainer.backend.CpuDevice().send)


def holder_for(kind: type) -> Any:
    return hold if issubclass(kind, chainer.Variable) else None


def hold(value: Any) -> Any:
    array = value.array if isinstance(value, chainer.Variable) else value
    if array is None:
        raise UnsupportedValueError("a variable that has no array yet; initialize it first")
    if isinstance(array, (np.ndarray, np.generic)):
        return numpy_arrays.hold(array)
    return Pending(array.copy(), array.shape, array.nbytes, _fetch)
