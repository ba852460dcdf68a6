"""The clock of the training loop. It never goes back, whatever is done to the system's time."""

from __future__ import annotations

import time as _system
from typing import Iterable

#: Seconds since some arbitrary moment. On Windows, ``time.monotonic`` ticks only every 16 ms.
time = _system.perf_counter

_NOTABLE_SECONDS = 0.1
_offset = 0.0


def as_unix_times(readings: Iterable[float]) -> list[float]:
    """Turn recent readings of `time` into the system's time.

    The offset between the clocks is updated only when it has changed notably, so that the
    noise of reading it cannot put two rows out of order.
    """
    global _offset
    before, system, after = time(), _system.time(), time()
    if not system - after - _NOTABLE_SECONDS < _offset < system - before + _NOTABLE_SECONDS:
        _offset = system - after
    offset = _offset
    return [reading + offset for reading in readings]
