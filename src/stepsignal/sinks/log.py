"""The sink that writes a line through ``logging``."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import deque
from typing import Any

from stepsignal.core.callback import Sink
from stepsignal.core.trigger import TriggerLike, as_trigger
from stepsignal.rows.names import RESERVED
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.sinks.text import format_values
from stepsignal.support.lines import log_line
from stepsignal.tracker import Tracker


class Log(Sink):
    """Logs the values as they were at each step where ``trigger`` fires.

    The line waits for that step's window, so it costs no extra wait for the device.

    It goes to the logger "stepsignal.log" at the level INFO, or to stderr if logging has no
    handler.
    """

    def __init__(self, trigger: TriggerLike) -> None:
        self.trigger = as_trigger(trigger)
        self._values: dict[str, Any] = {}  # the latest values from before `_window`
        self._window: Window | None = None
        #: The step and epoch of each line that waits for its window.
        self._pending: deque[tuple[int, int]] = deque()
        self._delivered_step = 0

    def on_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._delivered_step = tracker.step

    def on_trigger(self, tracker: Tracker) -> None:
        row = tracker.trigger_row
        if row is not None:
            _write(row["step"], row["epoch"], {**self._values_at(row["step"]), **_values_in(row)})
        elif tracker.step != self._delivered_step:
            self._pending.append((tracker.step, tracker.epoch))
        else:
            _write(tracker.step, tracker.epoch, self._values_at(math.inf))

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase not in STEERING_PHASES:
            return
        self._values = self._values_at(math.inf)
        self._window = window
        self._delivered_step = window.table.steps[-1]
        self._write_pending(self._delivered_step)

    def __exit__(self, *details: object) -> None:
        self._write_pending(math.inf)  # the tracker was moved to those steps, and no rows came

    def _write_pending(self, last_step: float) -> None:
        while self._pending and self._pending[0][0] <= last_step:
            step, epoch = self._pending.popleft()
            _write(step, epoch, self._values_at(step))

    def _values_at(self, step: float) -> dict[str, Any]:
        """Return each name's latest value up to this step."""
        found = dict(self._values)
        if self._window is not None:
            row_count = bisect_right(self._window.table.steps, step)
            for name, (values, rows) in self._window.table.columns.items():
                count = bisect_right(rows, row_count - 1)
                if count:
                    found[name] = values[count - 1]
        return found


def _values_in(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in RESERVED}


def _write(step: int, epoch: int, values: dict[str, Any]) -> None:
    log_line(f"step {step}, epoch {epoch}: {format_values(values)}".rstrip(": "))
