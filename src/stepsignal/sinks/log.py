"""The sink that writes a line through ``logging``."""

from __future__ import annotations

import logging
import sys
from bisect import bisect_right
from collections import deque
from typing import Any

from stepsignal.core.callback import Sink
from stepsignal.core.tracker import Tracker
from stepsignal.core.triggers import TriggerLike, as_trigger
from stepsignal.core.window import STEERING_PHASES, Window, table_of
from stepsignal.sinks.text import format_values


def log_line(message: str) -> None:
    """Log at INFO, and see to it that a program which never set up logging shows it too."""
    from tqdm import tqdm

    logger = logging.getLogger("stepsignal.log")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    with tqdm.external_write_mode(file=sys.stderr):  # above a progress bar, not through it
        if logger.hasHandlers():
            logger.info("%s", message)
        elif logger.isEnabledFor(logging.INFO):
            print(message, file=sys.stderr)


class Log(Sink):
    """Logs the values as they were at each step where ``trigger`` fires.

    The line waits for that step's window, so it costs no extra wait for the device.
    """

    def __init__(self, trigger: TriggerLike) -> None:
        self.trigger = as_trigger(trigger)
        self._values: dict[str, Any] = {}
        self._owed: deque[tuple[int, int]] = deque()  # step and epoch
        self._undelivered = False

    def on_step_end(self, tracker: Tracker) -> None:
        self._undelivered |= tracker.phase == "train"

    def on_trigger(self, tracker: Tracker) -> None:
        if self._undelivered:
            self._owed.append((tracker.step, tracker.epoch))
        else:
            self._write(tracker.step, tracker.epoch)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase not in STEERING_PHASES:
            return
        steps = table_of(window).steps
        while self._owed and self._owed[0][0] <= steps[-1]:
            step, epoch = self._owed.popleft()
            self._take_values(window, bisect_right(steps, step))
            self._write(step, epoch)
        self._take_values(window, len(window))
        self._undelivered = steps[-1] < tracker.step

    def _take_values(self, window: Window, row_count: int) -> None:
        for name, (values, rows) in table_of(window).columns.items():
            count = bisect_right(rows, row_count - 1)
            if count:
                self._values[name] = values[count - 1]

    def _write(self, step: int, epoch: int) -> None:
        log_line(f"step {step}, epoch {epoch}: {format_values(self._values)}".rstrip(": "))
