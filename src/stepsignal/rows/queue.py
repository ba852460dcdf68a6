"""Queues the open window's rows, and the closed windows that await a copy or other ranks."""

from __future__ import annotations

from typing import NamedTuple

from stepsignal.arrays.pending import Replicas
from stepsignal.rows.closed import ITEMS_PER_ROW, ClosedWindow, Rows
from stepsignal.rows.names import Values
from stepsignal.rows.replicas import give_rules
from stepsignal.rows.rules import Rules
from stepsignal.rows.timing import Stopwatch
from stepsignal.rows.values import as_dict
from stepsignal.support import checks
from stepsignal.support.part import Part

#: With more windows than this on their way to the host, the host waits for the oldest. The device
#: still has the others' steps to run. This bounds how late a value is, and how long a signal's save
#: has to wait for the steps that are queued.
MOST_COPYING = 4


class Report(NamedTuple):
    values: Values
    #: Whether triggers may read it.
    steers: bool
    is_of_evaluation: bool


class RowQueue(Part):
    def __init__(self, overlap: bool, stopwatch: Stopwatch | None, rules: Rules) -> None:
        checks.instance("overlap", overlap, bool)
        self.rows: Rows = []
        self.overlap, self._stopwatch, self._rules = overlap, stopwatch, rules
        self._closed: list[ClosedWindow] = []
        self._overlapping = 0  # how many closed windows the last `take` left behind
        #: The closed windows that the clock has closed and that have not been fetched, oldest
        #: first. Each has the size of its arrays in bytes.
        self._copying: dict[ClosedWindow, int] = {}

    def close(self, phase: str, epoch: int, recorded: int) -> None:
        """Close the open window, if it has any rows."""
        if self.rows:
            window = self._window(phase, epoch, self.rows)
            self._closed.append(window)
            del self.rows[: ITEMS_PER_ROW * len(window.table.steps)]
            if self._stopwatch is not None and phase == "train":
                self._stopwatch.close(window, recorded)

    def close_by_clock(self, phase: str, epoch: int, recorded: int, nbytes: int) -> None:
        """Close the open window, whose arrays take ``nbytes``, and start its copy."""
        if self.rows:  # a callback may have flushed them
            self.close(phase, epoch, recorded)
            window = self._closed[-1]
            window.is_closed_by_clock = True
            self._copying[window] = nbytes
            window.start_copy()

    def size_of_copying(self) -> tuple[int, int]:
        """Return the rows, and the bytes of arrays, in the windows that `take_arrived` awaits."""
        return sum(len(one.table.steps) for one in self._copying), sum(self._copying.values())

    def _window(self, phase: str, epoch: int, rows: Rows) -> ClosedWindow:
        for values in rows[2::ITEMS_PER_ROW] if Replicas.are_in_use else ():
            give_rules(as_dict(values), self._rules)
        return ClosedWindow(phase, epoch, rows)

    def fetch(self, windows: list[ClosedWindow], on_schedule: bool) -> list[BaseException]:
        """Bring the windows' values to the host, and return the device's errors."""
        if self._stopwatch is None:
            return [*filter(None, map(ClosedWindow.fetch, windows))]
        return [*filter(None, (self._stopwatch.fetch(window, on_schedule) for window in windows))]

    def last_values(self) -> Values | None:
        """Return the newest row's values, to be changed in place, or None if its window closed."""
        if not self.rows:
            return None
        values = self.rows[-1] = as_dict(self.rows[-1])
        return values

    def add_report(
        self, step: int, epoch: int, time: float, report: Report, awaits_ranks: bool = False
    ) -> None:
        """Queue a report as a closed window of one row."""
        window = self._window("report", epoch, [step, time, report.values])
        window.steers, window.is_of_evaluation = report.steers, report.is_of_evaluation
        window.awaits_ranks = awaits_ranks
        self._closed.append(window)

    def take(self, all_ranks: bool, on_schedule: bool) -> list[ClosedWindow]:
        """Remove and return the closed windows that are ready to be delivered.

        ``all_ranks`` says that every process makes this call at the same point. With ``overlap``, a
        scheduled flush only starts the newest window's copy, and returns the windows that the
        previous call left behind.
        """
        count = len(self._closed)
        self._copying.clear()
        if not all_ranks and any(window.awaits_ranks for window in self._closed):
            # These windows wait for the next exchange between ranks, and later rows queue behind
            # them. They are fetched already, or a long evaluation would fill the device.
            self.fetch(self._closed, on_schedule)
            return []
        if self.overlap and on_schedule and all_ranks and count:
            self._closed[-1].start_copy()
            count = self._overlapping
        taken, self._closed = self._closed[:count], self._closed[count:]
        self._overlapping = len(self._closed)
        return taken

    def take_arrived(self, recorded: int, is_together: bool) -> list[ClosedWindow]:
        """Remove and return the windows that the clock has closed and whose copies are done.

        ``is_together`` says that training rows have to wait for those of other processes.
        """
        arrived = []
        for window in list(self._copying):
            if window.is_copying():
                if self._stopwatch is not None:
                    self._stopwatch.note_unfinished(self._copying, recorded)
                if len(self._copying) <= MOST_COPYING:
                    break
            del self._copying[window]
            arrived.append(window)
        if is_together and any(window.awaits_ranks for window in self._closed):
            self.fetch(arrived, True)  # as in `take`, they queue behind the training rows
            return []
        count = len(self._closed) - len(self._copying)
        taken, self._closed = self._closed[:count], self._closed[count:]
        return taken
