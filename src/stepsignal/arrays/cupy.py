"""CuPy arrays."""

from __future__ import annotations

from typing import Any

import cupy

from stepsignal.arrays.in_turn import fetch_in_turn
from stepsignal.arrays.pending import Pending

_fetch = fetch_in_turn(cupy.asnumpy)


def holder_for(kind: type) -> Any:
    return hold if issubclass(kind, cupy.ndarray) else None


def hold(array: Any) -> Pending:
    with array.device:  # or the copy would be made on the current one
        return Pending(array.copy(), array.shape, array.nbytes, _fetch)
