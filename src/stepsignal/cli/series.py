"""What can be kept of a run of any length: its pace, a moving mean, and a thinned curve."""

from __future__ import annotations

import math
from itertools import accumulate
from operator import sub
from typing import Any, Sequence

_SHORTEST_PAUSE_SECONDS, _PAUSE_RATIO = 60.0, 100.0


class Pace:
    """Steps a second, leaving out long pauses such as the wait for a resume."""

    def __init__(self, half_life_seconds: float = math.inf) -> None:
        self._half_life = half_life_seconds
        self._last: tuple[int, float] | None = None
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
        if not (seconds or was_timed):  # the steps of one `record_loop` share their time
            return
        self._is_timed = True
        weight = 0.5 ** (seconds / self._half_life)
        self._steps = self._steps * weight + step - last[0]
        self._seconds = self._seconds * weight + seconds
        self._longest = max(self._longest, seconds)

    def extend(self, steps: Sequence[int], times: Sequence[float]) -> None:
        """The same as `add` for each, and quick where there is no pause and no step back."""
        self.add(steps[0], times[0])
        gaps = list(map(sub, times[1:], times))
        is_steady = gaps and min(gaps) >= 0 and max(gaps) <= _SHORTEST_PAUSE_SECONDS
        is_steady = is_steady and (self._is_timed or gaps[0] > 0)
        if is_steady and self._half_life == math.inf and min(map(sub, steps[1:], steps)) > 0:
            self._is_timed = True
            self._steps += steps[-1] - steps[0]
            self._seconds += times[-1] - times[0]
            self._longest, self._last = max(self._longest, max(gaps)), (steps[-1], times[-1])
        else:
            for step, time in zip(steps[1:], times[1:]):
                self.add(step, time)

    @property
    def rate(self) -> float | None:
        return self._steps / self._seconds if self._seconds else None


class RecentMean:
    """The mean of the last values. It never subtracts, so a huge spike leaves no error behind."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._newer: list[float] = []
        self._newer_sum = 0.0
        self._older_sums = [0.0]  # of the last 0, 1, 2, ... values before the newer ones

    def add(self, value: float) -> float:
        self._newer.append(value)
        self._newer_sum += value
        if len(self._newer) == self._count:
            self._older_sums = [0.0, *accumulate(reversed(self._newer))]
            self._newer, self._newer_sum = [], 0.0
        older = min(self._count - len(self._newer), len(self._older_sums) - 1)
        return (self._older_sums[older] + self._newer_sum) / (older + len(self._newer))


def is_drawable(value: Any) -> bool:
    return isinstance(value, (int, float)) and -1e300 < value < 1e300


class Curve:
    """Keeps the lowest and the highest point of each stretch of steps, so spikes survive."""

    def __init__(self, most_stretches: int) -> None:
        self._most = most_stretches
        self._width = 1
        self._stretches: dict[int, list[tuple[float, int, float]]] = {}
        self._not_finite: dict[int, float] = {}

    def add(self, step: int, value: Any, x: float | None = None) -> None:
        """The point is drawn at ``x``, or else at its step."""
        x = step if x is None else x
        if is_drawable(value):
            self._keep((value, step, x))
        elif isinstance(value, (int, float)):
            self._not_finite.setdefault(step // self._width, x)
        while len(self._stretches) + len(self._not_finite) > self._most:
            self._widen()

    def _keep(self, point: tuple[float, int, float]) -> None:
        extremes = self._stretches.setdefault(point[1] // self._width, [point, point])
        if point < extremes[0]:
            extremes[0] = point
        elif point > extremes[1]:
            extremes[1] = point

    def _widen(self) -> None:
        self._width *= 2
        stretches, self._stretches = self._stretches, {}
        for low, high in stretches.values():
            self._keep(low)
            self._keep(high)
        self._not_finite = {at // 2: x for at, x in sorted(self._not_finite.items(), reverse=True)}

    def points(self) -> tuple[list[float], list[float]]:
        kept = sorted({(step, x, y) for two in self._stretches.values() for y, step, x in two})
        return [float(x) for _, x, _ in kept], [float(y) for _, _, y in kept]

    @property
    def not_finite(self) -> list[float]:
        return sorted(map(float, self._not_finite.values()))
