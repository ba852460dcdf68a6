"""Holds NumPy values, and gives every other library's values their final form on the host."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from stepsignal.arrays.pending import Fetch, PastLimitError, UnsupportedValueError
from stepsignal.support import limits

_WIDEST_ITEM = {"f": 8, "c": 16}


def hold(value: Any) -> Any:
    if type(value) is np.ndarray and not value.ndim and value.dtype.char in "fd":
        return value.item()  # a shortcut for 0-d float arrays, such as Chainer's losses
    if type(value).__name__.startswith("Masked"):
        raise UnsupportedValueError("a masked array; record its .filled() or .compressed()")
    array = np.array(value)
    if array.ndim > limits.DEPTH:
        raise PastLimitError(f"an array {limits.TOO_DEEP}; reshape it")
    return to_host_value(array)


def to_host_value(array: Any) -> Any:
    """Turn an array that nobody else owns into a Python scalar or a read-only array."""
    array = _in_plain_dtype(np.asarray(array))
    if array.ndim == 0:
        return array.item()
    array.flags.writeable = False
    return array


def fetch_in_turn(read: Callable[[Any], Any]) -> Fetch:
    """Return a fetch function that calls ``read`` on one array at a time."""

    def fetch(arrays: Sequence[Any]) -> list[Any]:
        # Read the newest first. That waits for the device, and then the others are ready.
        return [np.array(read(array)) for array in reversed(arrays)][::-1]

    return fetch


def _in_plain_dtype(array: Any) -> Any:
    """Return the array as booleans, numbers or text in one of NumPy's own dtypes, or refuse it."""
    dtype = array.dtype
    if dtype.type.__module__ != "numpy":  # bfloat16, float8 and int4 are add-ons
        return array.astype(np.float32 if "float" in dtype.name else np.int8)
    if dtype.kind in "biufcU" and dtype.itemsize <= _WIDEST_ITEM.get(dtype.kind, dtype.itemsize):
        return array
    if dtype.kind in "SOT":
        items = array.ravel().tolist()
        if all(isinstance(item, (str, bytes)) for item in items):
            # The dtype is object, because NumPy's fixed-width text drops trailing NULs.
            return np.array([_text(item) for item in items], dtype=object).reshape(array.shape)
    raise UnsupportedValueError(
        f"an array of dtype {dtype}; cast it to bool, text, or a number of at most 64 bits"
    )


def _text(item: str | bytes) -> str:
    return item.decode("utf-8", "surrogateescape") if isinstance(item, bytes) else item
