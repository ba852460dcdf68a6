"""Keeps the work that waits for the next safe point."""

from __future__ import annotations

from typing import Any, Callable

from stepsignal.core.calls import LOOP, Call, CallQueue
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer
from stepsignal.layers.signals import Signals
from stepsignal.support.errors import raise_first

_STAGE = "at_safe_point"


class WaitingWork(Layer):
    def __init__(self, dispatcher: Dispatcher, signals: Signals) -> None:
        self._dispatcher = dispatcher
        self._signals = signals
        #: Each has a function as its argument. Its owner is the callback that asked for it.
        self.calls: list[Call] = []

    def add(self, function: Callable[[], object]) -> None:
        """Keep a function for `run`, unless an equal one is waiting already."""
        if all(call.argument != function for call in self.calls):
            running = self._dispatcher.running
            self.calls.append(
                Call(running[-1].current.owner if running else LOOP, _STAGE, function)
            )

    def run(self, tracker: Any) -> None:
        """Call the functions by priority, and then any that they have asked for.

        Each is called once. One that asks for itself again waits for the next safe point.
        """
        with self._signals.guard.lock:
            queues = self._dispatcher.running
            done = [queue.current.argument for queue in queues if queue.stage == _STAGE]
            errors: list[BaseException] = []
            while True:
                calls = [call for call in self.calls if call.argument not in done]
                if not calls:
                    break
                self.calls = [call for call in self.calls if call.argument in done]
                done += [call.argument for call in calls]
                calls.sort(key=self._priority_of, reverse=True)
                self._dispatcher.run(CallQueue(_STAGE, calls), tracker, errors)
        raise_first(errors)

    def _priority_of(self, call: Call) -> float:
        return 0 if call.owner == LOOP else self._dispatcher.callbacks[call.owner].priority

    # Hooks

    def training_finishing(self, tracker: Any) -> None:
        self.run(tracker)  # all of a clean end is a safe point

    def training_ended(self, succeeded: bool) -> None:
        self.calls = []

    def run_closed(self, errors: list[BaseException], error: BaseException | None) -> None:
        self.calls = []


def do_nothing() -> None:
    """Stand in for work, so that the next safe point is not passed by on the fast path."""
