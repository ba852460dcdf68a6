"""Holds CuPy arrays."""

from __future__ import annotations

from typing import Any, Sequence

import cupy

from stepsignal.arrays.numpy import fetch_in_turn
from stepsignal.arrays.pending import Pending, Started


def holder_for(kind: type) -> Any:
    return hold if issubclass(kind, cupy.ndarray) else None


def hold(array: Any) -> Pending:
    with array.device:  # otherwise the copy would be made on the current device
        held = array.copy(), cupy.cuda.get_current_stream()
    return Pending(held, array.shape, array.nbytes, _fetch, _start)


def _read(held: Any) -> Any:
    copy, stream = held
    with copy.device:
        stream.synchronize()  # `get` waits only for the current stream, which may be another one
        return copy.get()


_fetch = fetch_in_turn(_read)


def _start(held: Sequence[Any]) -> Started:
    """Mark the work that is queued so far. The arrays are read once that work is done."""
    events, side_streams = [], {}
    for device, stream in {(copy.device.id, stream) for copy, stream in held}:
        with cupy.cuda.Device(device):
            events.append(stream.record())
            # On a stream of its own, a read does not queue behind the steps that have come since.
            side_streams[device] = cupy.cuda.Stream(non_blocking=True)

    def read(copy: Any) -> Any:
        with copy.device, side_streams[copy.device.id]:
            return copy.get()

    def finish() -> list[Any]:
        for event in events:
            event.synchronize()
        return [read(copy) for copy, _ in held]

    return finish, lambda: all(event.done for event in events)
