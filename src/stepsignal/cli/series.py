"""Summarizes a run of any length in fixed memory: its speed, a moving mean, a thinned curve."""

from __future__ import annotations

import math
from itertools import accumulate
from operator import sub
from typing import Any, Sequence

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


class RecentMean:
    """The moving mean of the last ``count`` values.

    It never subtracts from a running sum, so a huge spike leaves no rounding error behind.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._newer: list[float] = []
        self._newer_sum = 0.0
        #: The sums of the last 0, 1, 2, ... values that came before the newer ones.
        self._older_sums = [0.0]

    def add(self, value: float) -> float:
        """Add a value, and return the new mean."""
        self._newer.append(value)
        self._newer_sum += value
        if len(self._newer) == self._count:
            self._older_sums = [0.0, *accumulate(reversed(self._newer))]
            self._newer, self._newer_sum = [], 0.0
        older = min(self._count - len(self._newer), len(self._older_sums) - 1)
        return (self._older_sums[older] + self._newer_sum) / (older + len(self._newer))


def is_drawable(value: Any) -> bool:
    """Return whether a value is a finite number that is small enough to scale an axis by."""
    return isinstance(value, (int, float)) and -1e300 < value < 1e300


class Curve:
    """A curve that is thinned to a limited number of points without losing its spikes.

    Steps are grouped in buckets of equal width, and each bucket keeps its lowest and its highest
    point. When there are too many buckets, their width doubles.
    """

    def __init__(self, most_buckets: int) -> None:
        self._most_buckets = most_buckets
        self._width = 1
        #: The lowest and the highest point of each bucket. A point is (value, step, x).
        self._buckets: dict[int, list[tuple[float, int, float]]] = {}
        #: For each bucket with numbers that cannot be drawn, the x of the first one.
        self._not_finite: dict[int, float] = {}

    def add(self, step: int, value: Any, x: float | None = None) -> None:
        """Add a point, to be drawn at ``x`` or else at its step. Ignore what is not a number."""
        x = step if x is None else x
        if is_drawable(value):
            self._keep((value, step, x))
        elif isinstance(value, (int, float)):
            self._not_finite.setdefault(step // self._width, x)
        while len(self._buckets) + len(self._not_finite) > self._most_buckets:
            self._widen()

    def _keep(self, point: tuple[float, int, float]) -> None:
        extremes = self._buckets.setdefault(point[1] // self._width, [point, point])
        if point < extremes[0]:
            extremes[0] = point
        elif point > extremes[1]:
            extremes[1] = point

    def _widen(self) -> None:
        self._width *= 2
        buckets, self._buckets = self._buckets, {}
        for low, high in buckets.values():
            self._keep(low)
            self._keep(high)
        last_first = sorted(self._not_finite.items(), reverse=True)  # the earlier of two is kept
        self._not_finite = {bucket // 2: x for bucket, x in last_first}

    def points(self) -> tuple[list[float], list[float]]:
        """Return the x values and the y values of the kept points, in the order of their steps."""
        kept = sorted({(step, x, y) for pair in self._buckets.values() for y, step, x in pair})
        return [float(x) for _, x, _ in kept], [float(y) for _, _, y in kept]

    @property
    def not_finite(self) -> list[float]:
        """The x values at which a number could not be drawn, at most one for each bucket."""
        return sorted(map(float, self._not_finite.values()))
