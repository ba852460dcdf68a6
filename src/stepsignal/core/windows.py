"""Closes windows, and takes them from the device to the callbacks.

The rows of a window wait on the device until it closes. `Windows.flush` then copies them to the
host, merges them with those of other processes, lets the monitors add their values, shows them to
the value triggers, and hands them to the callbacks.

A flush waits for the device. A window that the clock closes does not, since with slow steps that
would leave the device idle after every few of them. It only starts its copy, and each later step
calls `Windows.deliver_arrived`, until that or a flush has delivered it.
"""

from __future__ import annotations

import math
from typing import Any

from stepsignal.core.calls import Delivery
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.failures import attributed
from stepsignal.core.firings import ValueTriggers
from stepsignal.core.layer import Layers
from stepsignal.core.measuring import Monitors
from stepsignal.core.progress import Phase, Progress
from stepsignal.core.watched import UnusedRules
from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.names import Values, as_test_results
from stepsignal.rows.queue import Report, RowQueue
from stepsignal.rows.schedule import Schedule
from stepsignal.rows.timing import Stopwatch
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.support.clock import time
from stepsignal.support.errors import attempt, raise_first
from stepsignal.support.part import Part


class Windows(Part):
    def __init__(
        self,
        progress: Progress,
        dispatcher: Dispatcher,
        layers: Layers,
        flush_every: int | None,
        overlap: bool,
    ) -> None:
        self._progress = progress
        self._dispatcher = dispatcher
        self._layers = layers
        self._value_triggers = ValueTriggers(dispatcher, layers)
        self.schedule = Schedule(flush_every)
        self.monitors = Monitors(dispatcher.callbacks, dispatcher.policy)
        self.unused_rules = UnusedRules(progress.rules.keys)
        clock = self.monitors.clock
        #: It times the training windows, if some monitor wants that.
        self.stopwatch = None if clock is None else Stopwatch(clock)
        self.queue = RowQueue(overlap, self.stopwatch, progress.rules)
        #: The serial number of the newest window that has reached the host. The first has 1.
        self.serial = 0

    def flush(
        self,
        tracker: Any,
        is_collective: bool = False,
        report: Report | None = None,
        on_schedule: bool = False,
    ) -> None:
        """Close the open window, and deliver it and then ``report``.

        Args:
            is_collective: Every process of a group makes this flush at the same point. Only then
                can training rows be merged; otherwise they wait for the next such flush.
            on_schedule: The window is due. With ``overlap``, it then only starts its copy.
        """
        self._layers.protection.run(self._flush, tracker, is_collective, report, on_schedule)

    def _flush(
        self, tracker: Any, is_collective: bool, report: Report | None, on_schedule: bool
    ) -> None:
        progress, queue, peers = self._progress, self.queue, self._layers.peers
        phase = progress.current
        if phase is None:
            return
        self.monitors.refuse_flush_in_measure()
        queue.close(phase.name, progress.epoch, phase.recorded)
        if report is not None:
            queue.add_report(progress.step, progress.epoch, time(), report)
        closed = queue.take(is_collective or not peers.is_together, on_schedule)
        errors = queue.fetch(closed, on_schedule)
        if self.stopwatch is not None and not on_schedule:
            self.stopwatch.note_idle(progress.training.recorded)
        if is_collective and peers.is_together:
            attempt(errors, peers.merge, "flush" if report is None else "report", closed)
        self._deliver(tracker, closed, errors)
        self.reschedule(phase)
        self.skip_idle_time()
        raise_first(errors)

    def deliver_arrived(self, tracker: Any, closes_window: bool = False) -> None:
        """Deliver the windows that the clock has closed and whose copies are done.

        Args:
            closes_window: The open window's time is up, so it is closed first.
        """
        self._layers.protection.run(self._deliver_arrived, tracker, closes_window)

    def _deliver_arrived(self, tracker: Any, closes_window: bool) -> None:
        phase, queue, schedule = self._progress.current, self.queue, self.schedule
        if phase is None:
            return
        self.monitors.refuse_flush_in_measure()
        if closes_window:
            epoch = self._progress.epoch
            queue.close_by_clock(phase.name, epoch, phase.recorded, schedule.array_bytes)
            self.reschedule(phase)
        closed = queue.take_arrived(phase.recorded, self._layers.peers.is_together)
        errors = queue.fetch(closed, on_schedule=True)
        if closed:
            began = time()
            self._deliver(tracker, closed, errors)
            schedule.leave_out(began, time())
        schedule.count_copying(*queue.size_of_copying(), self._dispatcher.rows_wanted(phase.name))
        raise_first(errors)

    def _deliver(
        self, tracker: Any, closed: list[ClosedWindow], errors: list[BaseException]
    ) -> None:
        for error in errors:
            attributed(error)
        closed = [one for one in closed if not one.is_empty_report]
        self._layers.call("screen_windows", tracker, closed)
        self.serial += len(closed)
        windows = [self._measure(tracker, one, errors) for one in closed]
        has_value_triggers = self._dispatcher.listeners.checks["on_window"]
        deliveries = []
        for window in windows:
            firings = []
            if has_value_triggers and window.steers and not window.is_repeat:
                firings = self._value_triggers.firings(tracker, window, self.serial, errors)
            deliveries.append(Delivery(window, firings))
        self._layers.call("arrange_deliveries", deliveries)
        self._dispatcher.deliver(tracker, deliveries, errors)

    def _measure(self, tracker: Any, closed: ClosedWindow, errors: list[BaseException]) -> Window:
        """Return the window with the monitors' values, and update ``tracker.latest`` from it."""
        table = closed.table
        window = Window(closed.phase, table, closed.timing, closed.is_repeat, steers=closed.steers)
        if self.monitors.all:
            errors += self.monitors.measure(tracker, window)
        if self.unused_rules.keys:
            attempt(errors, self.unused_rules.note_names, table.columns)
        if closed.phase in STEERING_PHASES:
            for name, column in table.columns.items():
                tracker.latest[name] = column.values[-1]
        return window

    def report_late(self, tracker: Any, phase: Phase, held: Values) -> None:
        """Report values of a step whose window has closed. Not every process need do so."""
        progress = self._progress
        self.queue.close(phase.name, progress.epoch, phase.recorded)
        report = report_in(phase, held)
        self.queue.add_report(progress.step, progress.epoch, time(), report, bool(phase.trains))
        self.flush(tracker)

    def reschedule(self, phase: Phase) -> None:
        """Work out when the next window of this phase closes."""
        rows, now = self._dispatcher.rows_wanted(phase.name), time()
        if not phase.trains:
            position = phase.recorded - phase.pass_began_at
        else:
            position = self._progress.step
            if self._layers.peers.is_together:
                rows = now = math.inf  # sinks and clocks differ between processes, and steps do not
        self.schedule.restart(phase.recorded, position, rows, now)

    def skip_idle_time(self) -> None:
        """Keep the time since the last flush out of training's speed, unless a step has come."""
        if self.stopwatch is not None:
            self.stopwatch.skip_idle_time(self._progress.training.recorded)


def report_in(phase: Phase, held: Values) -> Report:
    """Return the report that these values make in this phase."""
    values = as_test_results(held) if phase.is_test else held
    return Report(values, phase.steers, is_of_evaluation=phase.name == "eval")
