"""Keeps the calls that an interruption would otherwise lose, or make too early.

A snapshot for a score is taken inside a callback, while others are still *due* at that step. And a
signal brings a window's rows early, so what they fire is *postponed* until the window would have
closed. Both kinds of call are saved, and a resumed run makes them at the same moments.
"""

from __future__ import annotations

from typing import Any

from stepsignal.core.callback import Sink
from stepsignal.core.calls import Call, CallQueue, Delivery
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.rest import Rest


class UnfinishedCalls(Layer):
    def __init__(self, dispatcher: Dispatcher, interruptions: Interruptions, rest: Rest) -> None:
        self._dispatcher = dispatcher
        self._interruptions = interruptions
        self._rest = rest
        self.postponed: list[Call] = []
        # The calls of a loaded state wait here until training has begun.
        self._loaded_due: list[Call] = []
        self._loaded_postponed: list[Call] = []

    def due(self) -> list[Call]:
        """Return the calls that are still to come at this step, and that a restart would skip."""
        calls = [*self._rest.calls]
        for queue in filter(_is_skipped_by_restart, reversed(self._dispatcher.running)):
            calls += [*(queue.handed_back or ()), *queue.calls]
        return [call for call in calls if call.stage != "on_window"] + self._loaded_due

    def load(self, due: list[Call], postponed: list[Call]) -> None:
        self._loaded_due, self._loaded_postponed = due, postponed

    def catch_up(self, tracker: Any) -> None:
        """Make the calls that were due when the loaded state was saved."""
        due = [call for call in self._loaded_due if call.owner in self._dispatcher.entered]
        self.postponed += self._loaded_postponed
        self.load([], [])
        self._dispatcher.run_calls("due", due, tracker)

    def _postpone(self, firings: list[Call]) -> None:
        """Take the firings out of that list, except those of sinks, which steer nothing."""
        callbacks = self._dispatcher.callbacks
        self.postponed += [call for call in firings if not isinstance(callbacks[call.owner], Sink)]
        firings[:] = [call for call in firings if isinstance(callbacks[call.owner], Sink)]

    # Hooks

    def arrange_deliveries(self, deliveries: list[Delivery]) -> None:
        if self._interruptions.delivers_early:
            for delivery in filter(_is_of_training, deliveries):
                self._postpone(delivery.firings)
        elif self.postponed:
            earlier, self.postponed = self.postponed, []
            if deliveries and _is_of_training(deliveries[0]):
                deliveries[0].firings[:0] = earlier  # this is the rest of the window that was cut
            else:
                deliveries.insert(0, Delivery(None, earlier))

    def run_closed(self, errors: list[BaseException], error: BaseException | None) -> None:
        self.postponed = []


def _is_skipped_by_restart(queue: CallQueue) -> bool:
    """Return whether a restart would land after this queue. Beginnings, for one, come again."""
    if queue.stage in ("on_step_end", "on_epoch_end"):
        return queue.phase == "train"
    return queue.stage in ("on_window", "due")


def _is_of_training(delivery: Delivery) -> bool:
    return delivery.window is not None and delivery.window.phase == "train"
