"""How soon the ranks must speak again, for all to hear of a signal within its grace."""

from __future__ import annotations

import math
from time import monotonic

from stepsignal.rows.schedule import DEFAULT_STEPS


class Pace:
    """One rank's, measured between exchanges. Steps are those of this training."""

    def __init__(self, grace_seconds: float, window_steps: int) -> None:
        self._grace_seconds = grace_seconds
        #: A long first window cannot wait for its end to learn the pace.
        self.first_check_in = 1 if window_steps >= DEFAULT_STEPS else math.inf
        self._step_seconds = 0.0
        self.restart(0)

    def restart(self, steps: int) -> None:
        self._since = steps, monotonic()

    def steps_of_silence(self, steps: int) -> float:
        """As many as take a quarter of the grace, which leaves room for slower ones."""
        self._measure(steps)
        if not (self._grace_seconds and self._step_seconds):
            return math.inf
        return max(1, self._grace_seconds / 4 // self._step_seconds)

    def is_in_time(self, steps: int, steps_left: float) -> bool:
        self._measure(steps)
        return self._step_seconds * steps_left < self._grace_seconds / 2

    def _measure(self, steps: int) -> None:
        if steps > self._since[0]:
            self._step_seconds = (monotonic() - self._since[1]) / (steps - self._since[0])
