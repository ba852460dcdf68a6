"""Takes rows from the buffer to the callbacks, and decides when the next ones are due."""

from __future__ import annotations

import math
import threading
from time import time
from typing import TYPE_CHECKING

from stepsignal.core import checks
from stepsignal.core.buffer import ITEMS_PER_ROW, ClosedWindow, Rows
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.failures import attempt, raise_first
from stepsignal.core.group import Team
from stepsignal.core.interrupts import uninterrupted
from stepsignal.core.phase import Phase
from stepsignal.core.schedule import Schedule
from stepsignal.core.values import Values
from stepsignal.core.window import STEERING_PHASES, Window

if TYPE_CHECKING:
    from stepsignal.core.tracker import Tracker


class Delivery:
    def __init__(
        self,
        tracker: Tracker,
        dispatcher: Dispatcher,
        schedule: Schedule,
        team: Team,
        overlap: bool,
    ) -> None:
        self.rows: Rows = []
        #: Keeps a close from another thread out of a flush that is under way.
        self.lock = threading.RLock()
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._schedule = schedule
        self._team = team
        checks.instance("overlap", overlap, bool)
        self._overlap = overlap
        self._closed: list[ClosedWindow] = []  # waiting for their copy, or for the other ranks
        self._copying = 0  # how many of those the last scheduled close left behind

    @uninterrupted
    def flush(self, phase: Phase, report: Values | None = None, shared: bool = True) -> None:
        """Deliver the pending rows, and then ``report`` as a row of its own.

        ``shared`` is false for a call that the other ranks of a group may not be making.
        """
        with self.lock:
            self._close(phase)
            if report is not None:
                row = [self._tracker.step, time(), report]
                self._closed.append(ClosedWindow("report", self._tracker.epoch, row))
            self._deliver(phase, len(self._closed), shared)

    @uninterrupted
    def close_window(self, phase: Phase, shared: bool) -> None:
        """The schedule says so. With overlap, what closed the time before is delivered."""
        with self.lock:
            self._close(phase)
            if self._overlap and self._closed and (shared or not self._team.together):
                self._closed[-1].start_copy()
                self._deliver(phase, self._copying, shared)
            else:
                self._deliver(phase, len(self._closed), shared)

    def reschedule(self, phase: Phase) -> None:
        position = self._tracker.step if phase.trains else phase.recorded - phase.pass_start[1]
        if self._team.together and phase.trains:  # neither sinks nor clocks are the same on all
            self._schedule.restart(phase.recorded, position, math.inf, math.inf)
        else:
            rows_wanted = self._dispatcher.rows_wanted(phase.name)
            self._schedule.restart(phase.recorded, position, rows_wanted, time())

    def _close(self, phase: Phase) -> None:
        if self.rows:
            window = ClosedWindow(phase.name, self._tracker.epoch, self.rows)
            self._closed.append(window)
            del self.rows[: ITEMS_PER_ROW * len(window.table.steps)]

    def _deliver(self, phase: Phase, count: int, shared: bool) -> None:
        faults = (window.fetch() for window in self._closed[:count])
        errors: list[BaseException] = [fault for fault in faults if fault is not None]
        if self._team.together and shared:
            attempt(errors, self._share, self._closed[:count])
        elif self._team.together and any(one.phase == "train" for one in self._closed):
            count = 0  # they wait for the next exchange, and all later rows behind them
        if count or shared or not self._team.together:
            self._copying = len(self._closed) - count
        for _ in range(count):
            errors += self._post(self._closed.pop(0))
        errors += self._dispatcher.deliver()
        self.reschedule(phase)
        raise_first(errors)

    def _share(self, windows: list[ClosedWindow]) -> None:
        kind = "report" if windows and windows[-1].phase == "report" else "flush"
        tables = [(window.phase, window.table) for window in windows]
        merged, stop_reason = self._team.share((kind, self._tracker.step), tables)
        for window, table in zip(windows, merged):
            window.table = table
        if self._tracker.stop_reason is None:
            self._tracker.stop_reason = stop_reason

    def _post(self, window: ClosedWindow) -> list[BaseException]:
        if window.phase == "report" and not window.table.columns:
            return []
        if window.phase in STEERING_PHASES:
            for name, column in window.table.columns.items():
                self._tracker.latest[name] = column.values[-1]
        return self._dispatcher.post(self._tracker, Window(window.phase, window.table))
