"""Holds CuPy arrays."""

from __future__ import annotations

from typing import Any

import cupy

from stepsignal.arrays.numpy import fetch_in_turn
from stepsignal.arrays.pending import Pending


def holder_for(kind: type) -> Any:
    return hold if issubclass(kind, cupy.ndarray) else None


def hold(array: Any) -> Pending:
    with array.device:  # otherwise the copy would be made on the current device
        held = array.copy(), cupy.cuda.get_current_stream()
    return Pending(held, array.shape, array.nbytes, _fetch)


def _read(held: Any) -> Any:
    copy, stream = held
    with copy.device:
        stream.synchronize()  # `get` waits only for the current stream, which may be another one
        return copy.get()


_fetch = fetch_in_turn(_read)
