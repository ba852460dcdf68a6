"""Holds Chainer's variables, on any of its backends."""

from __future__ import annotations

from typing import Any

import chainer
import chainerx

from stepsignal.arrays import holders
from stepsignal.arrays.numpy import fetch_in_turn
from stepsignal.arrays.pending import Pending, UnsupportedValueError

_OWN_ARRAYS = (chainerx.ndarray, chainer.backends.intel64.mdarray)
_fetch = fetch_in_turn(chainer.backend.CpuDevice().send)


def holder_for(kind: type) -> Any:
    return hold if issubclass(kind, (chainer.Variable, chainerx.ndarray)) else None


def hold(value: Any) -> Any:
    array = value.array if isinstance(value, chainer.Variable) else value
    if array is None:
        raise UnsupportedValueError("a variable that has no array yet; initialize it first")
    if isinstance(array, _OWN_ARRAYS):
        return Pending(array.copy(), array.shape, array.nbytes, _fetch)
    return holders.hold(array)
