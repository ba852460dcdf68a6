"""The signals that shutdown.py is holding back."""

from __future__ import annotations

import math
import threading
from contextlib import ExitStack

from stepsignal.process.guard import Guard
from stepsignal.process.handlers import Takeover


class Request:
    """A request to shut down: the signals that are being held back, and the state of the wait.

    There is always a current one, which is empty until a signal arrives. Once all its signals have
    taken effect, an empty one replaces it. A thread learns that the request it works on is over by
    finding that it is not the current one.
    """

    def __init__(self) -> None:
        #: The signals that are held back, by number, in the order of their arrival.
        self.pending: dict[int, Takeover] = {}
        #: The runs that have called `Shutdown.release`, so that the signal need not wait for them.
        self.ready: set[Guard] = set()
        #: When the listener's thread first heard a signal. Another rank may have begun the request
        #: before that.
        self.arrived_at: float | None = None
        #: Whether the main thread has handled a signal, so that a Ctrl-C counts as a second one.
        self.is_known_to_handler = False
        #: When the request began, and when a save last ended. The timer counts from the later one.
        self.began = self.last_save = -math.inf
        #: Closing this ends the forwarding of output that `outlast_readers` has set up.
        self.undo = ExitStack()
        #: Both the main thread and the listener's hear the first signal. One begins the request.
        self.lock = threading.Lock()

    def in_order(self) -> list[Takeover]:
        """Return the pending signals in the order of their arrival, but those that kill last."""
        return sorted(self.pending.values(), key=lambda takeover: takeover.kills)
