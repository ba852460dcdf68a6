"""Lets arrays be added up without wrapping around."""

from __future__ import annotations

from typing import Any

import numpy as np

_LARGEST_SAFE_TERM = 2**31


def array_of(values: Any) -> Any:
    """Return Python's numbers as an array whose integers have 64 bits.

    NumPy 1 on Windows would give them 32 bits, and sums would wrap.
    """
    array = np.array(values)
    return array.astype(np.int64) if array.dtype == np.int32 else array


def widened(array: Any) -> Any:
    """Return the array in a type in which sums neither wrap nor round a short float."""
    if array.dtype.kind in "fc":
        return array.astype(np.float64 if array.dtype.kind == "f" else np.complex128)
    is_large = array.size and max(-int(array.min()), int(array.max())) > _LARGEST_SAFE_TERM
    return array.astype(object if is_large else np.int64)  # Python's integers have no limit


def narrowed(result: Any) -> Any:
    """Return a result of `widened` arrays in one of NumPy's own types."""
    if not (isinstance(result, np.ndarray) and result.dtype == object):
        return np.array(result)
    items = result.ravel().tolist()
    if {*map(type, items)} != {int}:
        return result.astype(np.float64)
    for kind in (np.int64, np.uint64):
        if np.iinfo(kind).min <= min(items) and max(items) <= np.iinfo(kind).max:
            return result.astype(kind)
    raise OverflowError(
        "the sum of an array of integers does not fit into 64 bits; record it as floats, or its "
        "items as separate numbers"
    )
