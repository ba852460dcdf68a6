"""How soon the ranks must exchange again, so that all hear of a signal in about a second."""

from __future__ import annotations

import math
from time import monotonic

HEARTBEAT_SECONDS = 1.0
#: A first window of fewer steps ends soon enough to learn the pace at its end.
_LONG_WINDOW_STEPS = 10


class SyncInterval:
    """One rank's time for a step, measured between exchanges. Steps are those of this training."""

    def __init__(self, window_steps: int) -> None:
        self.first_heartbeat = 1 if window_steps >= _LONG_WINDOW_STEPS else math.inf
        self._step_seconds = 0.0
        self.restart(0)

    def restart(self, steps: int) -> None:
        self._since = steps, monotonic()

    def steps_of_silence(self, steps: int) -> float:
        """Return how many steps may pass before the next exchange."""
        if steps > self._since[0]:
            self._step_seconds = (monotonic() - self._since[1]) / (steps - self._since[0])
        if not self._step_seconds:  # as at the exchange for a snapshot of step 0
            return self.first_heartbeat
        return max(1, HEARTBEAT_SECONDS // self._step_seconds)
