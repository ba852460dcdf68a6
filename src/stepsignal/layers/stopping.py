"""Takes the requests to stop training."""

from __future__ import annotations

from stepsignal.core.callback import Callback
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.protocols import label_of
from stepsignal.core.trigger import Trigger
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.ranks import Ranks
from stepsignal.support.config import without_addresses
from stepsignal.support.part import Part
from stepsignal.support.stops import Stop, StopKind


class StopRequests(Part):
    def __init__(self, dispatcher: Dispatcher, outcome: RunOutcome, ranks: Ranks) -> None:
        self._dispatcher = dispatcher
        self._outcome = outcome
        self._ranks = ranks

    def request(self, reason: str, kind: StopKind) -> None:
        """Ask for a stop. A final one is in the name of the callback that is running, if one is."""
        callback = None if kind is StopKind.TEMPORARY else self._dispatcher.running_callback()
        stop = Stop(reason, kind, None if callback is None else identity_of(callback))
        self._outcome.note_request(stop)
        self._ranks.request_stop(stop)


def identity_of(callback: Callback) -> str:
    """Return a name that is the same after a restart, unless the callback's trigger has changed."""
    trigger = callback.trigger if isinstance(callback.trigger, (Trigger, tuple)) else ""
    return f"{label_of(callback)}({without_addresses(str(trigger))})"
