"""Holds arrays of unknown libraries, by reading them at once through NumPy's protocols."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from stepsignal.arrays import numpy as numpy_arrays
from stepsignal.arrays.pending import UnsupportedValueError


def holder_for(kind: type) -> Any:
    if hasattr(kind, "__array__"):
        return lambda value: _hold(np.asarray, value)
    if hasattr(kind, "__dlpack__") and hasattr(np, "from_dlpack"):  # since NumPy 1.22
        return lambda value: _hold(np.from_dlpack, value)
    return None


def _hold(convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        array = convert(value)
    except Exception as error:  # each library refuses in its own way
        raise UnsupportedValueError(
            f"a {type(value).__name__} that NumPy cannot read ({error}); "
            "copy it to the host, or use register_array_type"
        ) from error
    return numpy_arrays.hold(array)
