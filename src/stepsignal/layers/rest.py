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
from stepsignal.core.progress import Phase
from stepsignal.layers.interruptions import Interruptions


class Rest(Layer):
    def __init__(self, dispatcher: Dispatcher, interruptions: Interruptions) -> None:
        self._dispatcher = dispatcher
        self._interruptions = interruptions
        #: Whether a trainer's callbacks are at work. It is never true in a loop of the user's own.
        self.is_awaited = False
        #: The calls of ``on_trigger`` that wait. A checkpoint of the trainer's saves them as due.
        self.calls: list[Call] = []

    def postpone(self, callback: object) -> bool:
        """Arrange to repeat the callback's current ``on_trigger`` once the trainer is at rest.

        Return False if other code has made the call, since that cannot be repeated, or if a signal
        has, since the trainer will not come to rest before the run is saved.
        """
        dispatcher = self._dispatcher
        if not dispatcher.running or self._interruptions.signal is not None:
            return False
        call = dispatcher.running[-1].current
        if call.stage != "on_trigger" or dispatcher.callbacks[call.owner] is not callback:
            return False
        self.calls.append(call)
        return True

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
        self.calls = []

    def phase_leaving(self, phase: Phase) -> None:
        if phase.trains:  # this is also the end of a trainer's training inside ``with tracker:``
            self.is_awaited = False
