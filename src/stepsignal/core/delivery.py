"""Takes rows from the buffer to the callbacks, and decides when the next ones are due."""

from __future__ import annotations

import threading
from time import time
from typing import TYPE_CHECKING

from stepsignal.core.buffer import Buffer
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.failures import raise_first
from stepsignal.core.interrupts import uninterrupted
from stepsignal.core.phase import Phase
from stepsignal.core.schedule import Schedule
from stepsignal.core.values import Values
from stepsignal.core.window import STEERING_PHASES, Window

if TYPE_CHECKING:
    from stepsignal.core.tracker import Tracker


class Delivery:
    def __init__(self, tracker: Tracker, dispatcher: Dispatcher, schedule: Schedule) -> None:
        self.buffer = Buffer()
        #: Keeps a close from another thread out of a flush that is under way.
        self.lock = threading.RLock()
        self._tracker = tracker
        self._dispatcher = dispatcher
        self._schedule = schedule

    @uninterrupted
    def flush(self, phase: Phase, report: Values | None = None) -> None:
        """Deliver the pending rows, and then ``report`` as a row of its own."""
        with self.lock:
            errors = self._post(self.buffer, phase.name)
            if report is not None:
                single = Buffer()
                single.rows.append((self._tracker.step, time(), report))
                errors += self._post(single, "report")
            errors += self._dispatcher.deliver()
            self.reschedule(phase)
        raise_first(errors)

    def reschedule(self, phase: Phase) -> None:
        position = self._tracker.step if phase.trains else phase.recorded - phase.pass_start[1]
        rows_wanted = self._dispatcher.rows_wanted(phase.name)
        self._schedule.restart(phase.recorded, position, rows_wanted, time())

    def _post(self, buffer: Buffer, phase: str) -> list[BaseException]:
        if not buffer.rows:
            return []
        table, fault = buffer.read(self._tracker.epoch)
        if phase in STEERING_PHASES:
            for name, column in table.columns.items():
                self._tracker.latest[name] = column.values[-1]
        buffer.drop(len(table.steps))
        errors = self._dispatcher.post(self._tracker, Window(phase, table))
        return errors if fault is None else [fault, *errors]
