"""What can be kept of a run of any length: its pace, and a thinned curve."""

from __future__ import annotations

import math
from operator import sub
from typing import Any, Sequence

_SHORTEST_PAUSE_SECONDS, _PAUSE_RATIO = 60.0, 100.0


class Pace:
    """Steps a second, leaving out long pauses such as the wait for a resume."""

    def __init__(self, half_life_seconds: float = math.inf) -> None:
        self._half_life = half_life_seconds
        self._last: tuple[int, float] | None = None
        self._steps = self._seconds = self._longest = 0.0

    def add(self, step: int, time: float) -> None:
        last, self._last = self._last, (step, time)
        if last is None or step <= last[0] or time < last[1]:
            return
        seconds = time - last[1]
        if self._longest and seconds > max(_SHORTEST_PAUSE_SECONDS, _PAUSE_RATIO * self._longest):
            return
        weight = 0.5 ** (seconds / self._half_life)
        self._steps = self._steps * weight + step - last[0]
        self._seconds = self._seconds * weight + seconds
        self._longest = max(self._longest, seconds)

    def extend(self, steps: Sequence[int], times: Sequence[float]) -> None:
        """The same as `add` for each, and quick where there is no pause and no step back."""
        self.add(steps[0], times[0])
        gaps = list(map(sub, times[1:], times))
        is_steady = gaps and min(gaps) >= 0 and max(gaps) <= _SHORTEST_PAUSE_SECONDS
        if is_steady and self._half_life == math.inf and min(map(sub, steps[1:], steps)) > 0:
            self._steps += steps[-1] - steps[0]
            self._seconds += times[-1] - times[0]
            self._longest, self._last = max(self._longest, max(gaps)), (steps[-1], times[-1])
        else:
            for step, time in zip(steps[1:], times[1:]):
                self.add(step, time)

    @property
    def rate(self) -> float | None:
        return self._steps / self._seconds if self._seconds else None


class Curve:
    """Keeps the lowest and the highest point of each stretch of steps, so spikes survive."""

    def __init__(self, most_stretches: int) -> None:
        self._most = most_stretches
        self._width = 1
        self._stretches: dict[int, list[tuple[float, int]]] = {}
        self._not_finite: dict[int, int] = {}

    def add(self, step: int, value: Any) -> None:
        if not isinstance(value, (int, float)):
            return
        if -1e300 < value < 1e300:
            self._keep((value, step))
        else:
            self._not_finite.setdefault(step // self._width, step)
        while len(self._stretches) + len(self._not_finite) > self._most:
            self._widen()

    def _keep(self, point: tuple[float, int]) -> None:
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
        self._not_finite = {step // self._width: step for step in self.not_finite[::-1]}

    def points(self) -> tuple[list[int], list[float]]:
        kept = sorted({(step, value) for two in self._stretches.values() for value, step in two})
        return [step for step, _ in kept], [float(value) for _, value in kept]

    @property
    def not_finite(self) -> list[int]:
        return sorted(self._not_finite.values())
