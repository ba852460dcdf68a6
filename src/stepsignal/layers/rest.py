"""Keeps the model's weights from being replaced while a trainer's other callbacks are at work.

A trainer calls many callbacks after a step, and its adapter is only one of them. Another may swap
an average of the weights in for a validation, and swap the trained ones back afterwards. Weights
that an action loaded in between would be overwritten, or would be scored by mistake.

So such an action waits until the trainer is *at rest*: all of its callbacks have had their turn,
and it will leave the model alone until its next step. adapters/loop.py says when that is.
"""

from __future__ import annotations

from typing import Any

from stepsignal.core.calls import Call
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer


class Rest(Layer):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        #: Whether a trainer's callbacks are at work. It is never true in a loop of the user's own.
        self.is_awaited = False
        #: The calls of ``on_trigger`` that wait. A checkpoint of the trainer's saves them as due.
        self.calls: list[Call] = []

    def postpone(self, callback: object) -> bool:
        """Arrange to repeat the callback's current ``on_trigger`` once the trainer is at rest.

        Return False if it was other code that made the call, since that cannot be repeated.
        """
        dispatcher = self._dispatcher
        for queue in dispatcher.running[-1:]:
            call = queue.current
            if call.stage == "on_trigger" and dispatcher.callbacks[call.owner] is callback:
                self.calls.append(call)
                return True
        return False

    def reach(self, tracker: Any) -> None:
        """Note that the trainer is at rest, and make the calls that have waited."""
        self.is_awaited = False
        if self.calls:
            calls, self.calls = self.calls, []
            self._dispatcher.run_calls("due", calls, tracker)

    # Hooks

    def training_finishing(self, tracker: Any) -> None:
        self.reach(tracker)

    def training_ended(self, succeeded: bool) -> None:
        self.is_awaited, self.calls = False, []
