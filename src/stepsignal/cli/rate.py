"""Measures the speed of a run from its rows."""

from __future__ import annotations

import math
from operator import sub
from typing import Sequence

# A gap between rows is a pause if it is longer than these seconds, and also longer than this many
# times the longest gap that has been counted.
_SHORTEST_PAUSE_SECONDS = 60.0
_PAUSE_RATIO = 100.0


class StepRate:
    """Measures steps per second, leaving out long pauses such as the wait for a resume.

    With a finite half-life, recent steps count for more than old ones.
    """

    def __init__(self, half_life_seconds: float = math.inf) -> None:
        self._half_life = half_life_seconds
        self._last: tuple[int, float] | None = None  # the step and the time of the last row
        self._steps = self._seconds = self._longest = 0.0
        self._is_timed = False  # whether the time up to the last row was counted

    def add(self, step: int, time: float) -> None:
        last, self._last = self._last, (step, time)
        was_timed, self._is_timed = self._is_timed, False
        if last is None or step <= last[0] or time < last[1]:
            return
        seconds = time - last[1]
        if self._longest and seconds > max(_SHORTEST_PAUSE_SECONDS, _PAUSE_RATIO * self._longest):
            return
        # The rows of one `record_loop` have the same time, and count only if the first one did.
        if not (seconds or was_timed):
            return
        self._is_timed = True
        weight = 0.5 ** (seconds / self._half_life)
        self._steps = self._steps * weight + step - last[0]
        self._seconds = self._seconds * weight + seconds
        self._longest = max(self._longest, seconds)

    def extend(self, steps: Sequence[int], times: Sequence[float]) -> None:
        """Add many rows as `add` would, but faster if there is no pause and no step back."""
        self.add(steps[0], times[0])
        gaps = list(map(sub, times[1:], times))
        is_steady = gaps and min(gaps) >= 0 and max(gaps) <= _SHORTEST_PAUSE_SECONDS
        is_steady = is_steady and (self._is_timed or gaps[0] > 0)
        if is_steady and self._half_life == math.inf and min(map(sub, steps[1:], steps)) > 0:
            self._is_timed = True
            self._steps += steps[-1] - steps[0]
            self._seconds += times[-1] - times[0]
            self._longest = max(self._longest, max(gaps))
            self._last = (steps[-1], times[-1])
        else:
            for step, time in zip(steps[1:], times[1:]):
                self.add(step, time)

    @property
    def rate(self) -> float | None:
        return self._steps / self._seconds if self._seconds else None
