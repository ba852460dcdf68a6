"""Schedules the ranks' next exchange, so that all of them hear of a signal in about a second."""

from __future__ import annotations

import math
from time import monotonic

HEARTBEAT_SECONDS = 1.0
#: With windows this long, a heartbeat after the first step measures how long a step takes. A
#: shorter window ends soon enough for that.
_LONG_WINDOW_STEPS = 10


class SyncInterval:
    """Measures this rank's time per step between exchanges, to schedule the next heartbeat.

    Steps are counted from the beginning of this training.
    """

    def __init__(self, window_steps: int) -> None:
        self.first_heartbeat = 1 if window_steps >= _LONG_WINDOW_STEPS else math.inf
        self._step_seconds = 0.0
        self.restart(0)

    def restart(self, steps: int) -> None:
        self._start_steps = steps
        self._start_time = monotonic()

    def steps_until_heartbeat(self, steps: int) -> float:
        """Return how many steps may pass before the next exchange."""
        if steps > self._start_steps:
            self._step_seconds = (monotonic() - self._start_time) / (steps - self._start_steps)
        if not self._step_seconds:  # no step has been timed, as at a snapshot of step 0
            return self.first_heartbeat
        return max(1, HEARTBEAT_SECONDS // self._step_seconds)
