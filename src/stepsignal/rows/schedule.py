"""Decides when the open window closes, by thresholds that a step checks in a few comparisons."""

from __future__ import annotations

import math
from enum import Enum

from stepsignal.rows.closed import ITEMS_PER_ROW, Rows
from stepsignal.rows.values import count_values
from stepsignal.support.checks import optional_whole_number

DEFAULT_STEPS = 100
DEFAULT_SECONDS = 1.0
BYTE_LIMIT = 64 * 2**20

# About what Python spends on a row, and on each number in it.
_ROW_BYTES = 320
_VALUE_BYTES = 64
_MOST_FAST_STEPS = 256
_TIMER_SECONDS = 0.02


class Due(Enum):
    """Why a window must close."""

    FULL = "it has its steps, its rows or its bytes"
    CLOCK = "its time is up"


class Schedule:
    """The steps, rows, time and bytes at which the open window closes.

    A step of plain numbers need not call `why_due` before step ``slow_path_at`` or the time
    ``slow_path_time``. Steps are counted as in ``Phase.recorded``.

    Windows that the clock has closed count towards the rows and bytes until they are delivered.
    """

    def __init__(self, flush_every: int | None) -> None:
        flush_every = optional_whole_number("flush_every", flush_every, 1)
        self.every = flush_every or DEFAULT_STEPS
        self._seconds = DEFAULT_SECONDS if flush_every is None else math.inf
        self.restart(0, 0, math.inf, 0.0)

    def restart(self, recorded: int, position: int, rows_wanted: float, now: float) -> None:
        """Schedule a new window, to close by the next multiple of `every` after ``position``.

        ``position`` is the step, or outside training the batch. It advances with ``recorded``.
        """
        self._due_recorded = recorded + self.every - position % self.every
        self._due_rows = rows_wanted
        #: The size of the open window's arrays.
        self.array_bytes = 0
        #: The rows of the windows that the clock has closed, and that are on their way to the host.
        self.copying_rows = self._copying_bytes = 0
        self._array_byte_limit: float = BYTE_LIMIT
        self.slow_path_time = self._due_time = now + self._seconds
        self.slow_path_at: float = 0

    def count_copying(self, rows: int, nbytes: int, rows_wanted: float) -> None:
        """Note what is still on its way to the host, and the rows that callbacks want next."""
        self.copying_rows, self._copying_bytes, self._due_rows = rows, nbytes, rows_wanted
        self.slow_path_at = 0

    def leave_out(self, start: float, end: float) -> None:
        """Keep this time from the open window's, or a slow sink would make every window short."""
        self._due_time = min(self._due_time + end - start, end + self._seconds)
        self.slow_path_time = self._due_time

    def slow_path_at_next_step(self) -> None:
        self.slow_path_at = 0

    def slow_path_by(self, recorded: float) -> None:
        self.slow_path_at = min(self.slow_path_at, recorded)

    def slow_path_after_timer(self, now: float) -> None:
        self.slow_path_time = min(self._due_time, now + _TIMER_SECONDS)

    def add_bytes(self, nbytes: int) -> None:
        self.array_bytes += nbytes

    def is_at_multiple(self, recorded: int) -> bool:
        return recorded >= self._due_recorded

    def plan_slow_path(self, recorded: int, rows: int, typical_row: object) -> None:
        """Set the next step that takes the slow path, and the bytes that are left for arrays.

        The window has ``rows`` rows so far. Those to come are assumed to be like ``typical_row``.
        """
        rows += self.copying_rows
        ahead = min(self._due_recorded - recorded, self._due_rows - rows, _MOST_FAST_STEPS)
        self.slow_path_at = 0 if self.copying_rows else recorded + int(ahead)
        self._array_byte_limit = BYTE_LIMIT - (rows + ahead) * (
            _ROW_BYTES + _VALUE_BYTES * count_values(typical_row)
        )

    def why_due(self, recorded: int, buffer: Rows, nbytes: int, now: float) -> Due | None:
        """Count a step's ``nbytes`` of arrays, and return why the window must close, or None.

        If it stays open, this also plans the next step that takes the slow path.
        """
        rows = len(buffer) // ITEMS_PER_ROW
        if recorded >= self._due_recorded or rows + self.copying_rows >= self._due_rows:
            return Due.FULL
        if recorded >= self.slow_path_at and rows:
            self.plan_slow_path(recorded, rows, buffer[-1])
        self.array_bytes += nbytes
        # The window is full if one more step like this one would not fit.
        if self._copying_bytes + self.array_bytes + nbytes > self._array_byte_limit:
            return Due.FULL
        return Due.CLOCK if now >= self._due_time else None
