"""Calls the callbacks: by priority, with windows in row order, and all of them even if one fails.

A *stage* is a method of the callbacks, such as ``on_begin``. It is run as a queue of calls. A
callback that flushes or reports starts another queue inside its own call. The outer queue then
waits, with one exception: a window that some callbacks have yet to get is handed to them first, so
that every callback sees the windows in their order.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from operator import itemgetter
from typing import Any, Iterable, Sequence

from stepsignal.core.callback import Callback, Sink
from stepsignal.core.calls import LOOP, Call, CallQueue, Delivery
from stepsignal.core.failures import ErrorPolicy, StuckSink
from stepsignal.core.listeners import Listeners, TriggerCheck, find_triggers
from stepsignal.rows.window import Window
from stepsignal.support.errors import raise_first
from stepsignal.support.part import Part

_BY_OWNER = itemgetter(0)


class Dispatcher(Part):
    def __init__(self, callbacks: Sequence[Callback], policy: ErrorPolicy) -> None:
        #: In running order. Elsewhere a callback is known by its index here.
        self.callbacks = callbacks
        self.policy = policy
        self.owned_triggers = find_triggers(callbacks)
        self.triggers = [owned.trigger for owned in self.owned_triggers]
        #: The indices of the callbacks that take part in the open run.
        self.entered: list[int] = []
        #: The queues that are being worked through, with the innermost last.
        self.running: list[CallQueue] = []
        self._find_listeners()

    # A run's beginning and end

    def enter(self, with_sinks: bool) -> None:
        """Call each callback's ``__enter__``. One that is left out hears nothing of this run."""
        for index, callback in enumerate(self.callbacks):
            if isinstance(callback, Sink) and not with_sinks:
                continue
            try:
                callback.__enter__()
            except BaseException as error:
                raise_first(self.policy.handle(callback, "__enter__", error))
            else:
                self.entered.append(index)
        self._find_listeners()

    def exit(self, error: BaseException | None) -> None:
        """Call the ``__exit__`` of those that were entered, in reverse order."""
        details = (type(error), error, error.__traceback__) if error else (None, None, None)
        errors: list[BaseException] = []
        while self.entered:
            callback = self.callbacks[self.entered.pop()]
            try:
                callback.__exit__(*details)
            except BaseException as failure:
                errors += self.policy.handle(callback, "__exit__", failure)
        self.running = []
        self._find_listeners()
        raise_first(errors)

    def _find_listeners(self) -> None:
        self.listeners = Listeners(self._entered_by_index(), self.owned_triggers)
        #: For each callback that has ``on_window``, the windows that it has yet to get.
        self._inboxes: dict[int, deque[Window]] = {
            call.owner: deque() for call in self.listeners.calls["on_window"]
        }
        self._rows_delivered: Counter[str] = Counter()

    def _entered_by_index(self) -> dict[int, Callback]:
        return {index: self.callbacks[index] for index in self.entered}

    # Making calls

    def stage(
        self, name: str, tracker: Any, with_triggers: bool = False, arguments: tuple[Any, ...] = ()
    ) -> None:
        """Call one stage of the callbacks.

        If ``with_triggers`` is true, the stage's triggers are checked first, with the tracker and
        the ``arguments``. Each callback that is fired gets ``on_trigger`` right after its stage.
        """
        errors: list[BaseException] = []
        calls = self.listeners.calls[name]
        checks = self.listeners.checks[name]
        if checks and with_triggers:
            fired = self.check_triggers(checks, (tracker, *arguments), errors)
            if fired:
                calls = _in_order(calls, [Call(owner, "on_trigger") for owner in fired])
        if calls:
            self.run(CallQueue(name, calls, tracker.phase), tracker, errors)
        if errors:
            raise_first(errors)

    def check_triggers(
        self, checks: list[TriggerCheck], arguments: tuple[Any, ...], errors: list[BaseException]
    ) -> set[int]:
        """Return the indices of the callbacks whose triggers fire."""
        fired: set[int] = set()
        for trigger, name, method, owners in checks:
            try:
                if method(*arguments):
                    fired.update(owners)
            except BaseException as error:
                errors += self.policy.handle(trigger, name, error)
        return fired

    def deliver(
        self, tracker: Any, deliveries: Iterable[Delivery], errors: list[BaseException]
    ) -> None:
        """Give each callback each window, and right after it the firings of that window's rows."""
        inboxes = self._inboxes
        calls = [Call(owner, "on_window", left) for owner in inboxes for left in inboxes[owner]]
        for window, firings in deliveries:
            if window is None:
                calls += firings
                continue
            self._rows_delivered[window.phase] += len(window)
            for inbox in inboxes.values():
                inbox.append(window)
            calls += _in_order([Call(owner, "on_window", window) for owner in inboxes], firings)
        self.run(CallQueue("on_window", calls), tracker, errors)

    def run_calls(self, stage: str, calls: Iterable[Call], tracker: Any) -> None:
        """Make all these calls, and then raise the first error, if there was one."""
        errors: list[BaseException] = []
        self.run(CallQueue(stage, calls), tracker, errors)
        raise_first(errors)

    def run(self, queue: CallQueue, tracker: Any, errors: list[BaseException]) -> None:
        """Make all the calls of a queue, and collect their errors."""
        running, calls, depth = self.running, queue.calls, len(self.running)
        try:
            running.append(queue)
            while calls or queue.handed_back:
                owner, stage, argument, _ = call = (queue.handed_back or calls).popleft()
                if depth and queue.stage == "on_window" and self._hand_back(call, depth):
                    continue
                queue.current = call
                try:
                    if stage == "on_window":
                        inbox = self._inboxes.get(owner)
                        if inbox and inbox[0] is argument:  # or an inner queue has delivered it
                            self.callbacks[owner].on_window(tracker, inbox.popleft())
                    elif callable(argument):
                        argument()
                    else:
                        getattr(self.callbacks[owner], stage)(tracker)
                except StuckSink as stuck:
                    self._leave_out(owner)
                    errors += self._blame(owner, stage, TimeoutError(*stuck.args))
                except BaseException as error:
                    errors += self._blame(owner, stage, error)
        finally:
            del running[depth:]

    def _hand_back(self, call: Call, depth: int) -> bool:
        """Put a call off if its owner is busy with a window, and return whether it was put off.

        Say that a callback reports in its ``on_window``. The report is delivered at once, but not
        to that callback, which is still in its first call. It gets the report when that returns.
        """
        for outer in self.running[:depth]:
            if outer.stage == "on_window" and outer.current.owner == call.owner:
                first = outer.handed_back = outer.handed_back or deque()
                while outer.calls and outer.calls[0].owner == call.owner:
                    first.append(outer.calls.popleft())
                first.append(call)
                return True
        return False

    def _blame(self, owner: int, stage: str, error: BaseException) -> list[BaseException]:
        if owner == LOOP:
            return [error]
        return self.policy.handle(self.callbacks[owner], stage, error)

    def _leave_out(self, owner: int) -> None:
        """Leave a stuck sink out for the rest of the run, since each call would be stuck too."""
        if owner in self.entered:
            self.entered.remove(owner)
            self.listeners = Listeners(self._entered_by_index(), self.owned_triggers)
            self._inboxes.pop(owner, None)

    # What is going on

    @property
    def trigger_row(self) -> dict[str, Any] | None:
        """In ``on_trigger``, the row that fired a value trigger; otherwise None."""
        current = self.running[-1].current if self.running else None
        return current.argument if current and current.stage == "on_trigger" else None

    @property
    def firing_serial(self) -> int:
        """In ``on_trigger``, the serial number that goes with `trigger_row`."""
        return self.running[-1].current.serial

    def is_in_step_end(self, phase: str) -> bool:
        """Return whether the ``on_step_end`` of that phase is the innermost stage that runs."""
        queue = self.running[-1] if self.running else None
        if queue is None or queue.phase != phase:
            return False
        return "on_step_end" in (queue.stage, queue.current.stage)

    def running_callback(self) -> Callback | None:
        running = self.running[-1:]  # a copy, because other threads ask too
        owner = running[0].current.owner if running else LOOP
        return None if owner == LOOP else self.callbacks[owner]

    def running_sink_call(self) -> object:
        """If a sink is being called, return a value that tells this call from any other."""
        running = self.running[-1:]
        if running and isinstance(self.running_callback(), Sink):
            return running[0], id(running[0].current)
        return None

    def rows_wanted(self, phase: str) -> float:
        """Return the number of rows at which some callback wants the open window to close."""
        wanted = math.inf
        for size in self.listeners.row_counts:
            wanted = min(wanted, size - self._rows_delivered[phase] % size)
        return wanted


def _in_order(calls: list[Call], firings: list[Call]) -> list[Call]:
    """Return the calls by callback, and for each callback its stage before its firings."""
    return sorted(calls + firings, key=_BY_OWNER) if firings else calls
