"""Finds NaN and infinities among the values of a window."""

from __future__ import annotations

import cmath
from contextlib import suppress
from typing import Any, Sequence

import numpy as np


def is_finite(value: Any) -> bool:
    """Return False for a NaN or an infinity, or an array that holds one. Text counts as finite."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "fc" or bool(np.isfinite(value).all())
    return not isinstance(value, (float, complex)) or cmath.isfinite(value)


def are_finite(values: Sequence[Any]) -> bool:
    with suppress(TypeError, OverflowError):  # if the sum is finite, so is every value
        if np.ndarray not in map(type, values) and cmath.isfinite(sum(values)):
            return True
    return all(map(is_finite, values))
