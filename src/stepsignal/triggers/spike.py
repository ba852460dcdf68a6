"""The trigger that fires where a value leaves its recent level."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from stepsignal.layers.health import Skips, WeightCheck
from stepsignal.layers.protocols import FollowsWeights
from stepsignal.support import checks
from stepsignal.tracker import Tracker
from stepsignal.triggers.values import OnValue

_MIN_VALUES = 32
_SIGMAS_PER_MAD = 1.4826
_LEAST_DEVIATION = 0.01  # as a fraction of the median's size
#: If more than this share of the values equal their median, they are flat: their spread says
#: nothing about how far the others may stray.
_SHARE_OF_FLAT = 0.4
_FLAT_DEVIATION = 0.25  # the least deviation of flat values, as a fraction of the median's size
#: The share of the threshold that applies on a log scale, to values that vary by factors.
_SHARE_BY_FACTORS = 2 / 3
_ROUNDING = 2.0**-23  # the relative precision of float32, in which losses are computed
_NO_LEVEL = math.nan  # no value is at or below it


class Spike(OnValue, FollowsWeights):
    """Fires at a NaN or an infinity, or ``threshold`` deviations above the recent median.

    That is the median of the last ``window`` healthy values, once there are 32. A deviation is
    1.4826 median absolute deviations, and at least 1% of the median. The limit is higher in two
    cases:

    - If more than 40% of the values equal their median, a deviation is at least a quarter of the
      median.
    - If all values are positive, the limit is at least ``median * exp(2/3 * threshold * deviation /
      median)``. That matters for a small loss that often doubles or halves from one batch to the
      next.

    Values below 1.2e-7 in size are ignored, and so are those of updates that a loss scaler has
    skipped. After it has fired, it stays quiet until a value is halfway back to the median, or
    until a rollback. Finite values that stay above the limit for ``window`` steps become the new
    level.
    """

    def __init__(self, name: str = "loss", *, window: int = 128, threshold: float = 6.0) -> None:
        super().__init__(name)
        self.window = checks.whole_number("window", window, 2)
        self.threshold = checks.positive_number("threshold", threshold)
        self._healthy: list[float] = []
        self._high: list[float] = []  # the consecutive finite values that are above the limit
        self._is_in_episode = False
        self._skips = Skips()
        #: The limit for weights that a rollback has taken back to the run's first steps.
        self._early_limit: float | None = None

    def __repr__(self) -> str:
        return f"Spike({self.name!r})"

    def _filter_step_values(self, tracker: Tracker, values: Sequence[float]) -> Sequence[float]:
        """Replace the values of updates that a loss scaler skipped by zeros, which are ignored."""
        skipped = self._skips.harmless(tracker, values)
        if not (skipped and WeightCheck.of(tracker).has_loss_scaler(tracker.controls)):
            return values
        return [0.0 if index in skipped else value for index, value in enumerate(values)]

    def _firing_indices(self, values: Sequence[float]) -> list[int]:
        # A loss that is often zero, as GRPO's is, has a level only in its other steps.
        if min(map(abs, values)) > _ROUNDING:
            return self._spikes_among(values)
        indices = [index for index, value in enumerate(values) if not abs(value) <= _ROUNDING]
        spikes = self._spikes_among([values[index] for index in indices])
        return [indices[spike] for spike in spikes]

    def _spikes_among(self, values: Sequence[float]) -> list[int]:
        indices = []
        size = self.window // 2  # a longer chunk's safe level would be too low to help
        for start in range(0, len(values), size):
            chunk = values[start : start + size]
            safe = self._safe_level(chunk)
            if max(chunk) <= safe:
                self._healthy = [*self._healthy, *chunk][-self.window :]
                continue
            for index, value in enumerate(chunk, start):
                if value <= safe:
                    self._healthy.append(value)
                    continue
                if self._starts_episode(value):
                    indices.append(index)
                if self._is_in_episode:
                    safe = _NO_LEVEL
            del self._healthy[: -self.window]
        return indices

    def _safe_level(self, chunk: Sequence[float]) -> float:
        """Return a level up to which the chunk's values are surely healthy, or `_NO_LEVEL`.

        No limit within the chunk is lower, so such values need no median of their own. The reason:
        each value's window is part of one pool, the healthy values plus the chunk. So its median is
        no lower than the pool's ``half``-th value, and no half of it is closer together than the
        pool's closest ``half`` values.
        """
        if self._is_in_episode or len(self._healthy) < self.window or len(chunk) < 2:
            return _NO_LEVEL
        pool, half = np.array([*self._healthy, *chunk], float), self.window // 2
        pool.sort()
        if not math.isfinite(float(pool[-1]) - float(pool[0])):
            return _NO_LEVEL
        lowest, highest = float(pool[half - 1]), float(pool[-half])
        closest = float((pool[half - 1 :] - pool[: len(pool) - half + 1]).min())
        size = max(lowest, -highest, 0.0)
        deviation = max(_SIGMAS_PER_MAD * closest / 2, _LEAST_DEVIATION * size)
        return lowest + self.threshold * deviation * 0.999  # a margin for rounding errors

    def _starts_episode(self, value: float) -> bool:
        """Take in one value, and return whether it is the first spike of an episode."""
        was_in_episode, (limit, recovered) = self._is_in_episode, self._limits()
        if math.isfinite(value) and value <= limit:
            self._healthy.append(value)
            self._high = []
            self._is_in_episode &= value > recovered
            if self._early_limit is None and len(self._healthy) >= self._min_values:
                _, deviation = self._median_and_deviation()
                self._early_limit = max(self._healthy) + self.threshold * deviation
            return False
        self._is_in_episode = True
        self._high = [*self._high, value] if math.isfinite(value) else []
        if len(self._high) >= self.window:  # a whole window of high values is the new level
            self._healthy, self._high, self._is_in_episode = self._high, [], False
        return not was_in_episode

    @property
    def _min_values(self) -> int:
        return min(_MIN_VALUES, self.window)

    def _limits(self) -> tuple[float, float]:
        """Return the limit above which a value is a spike, and the level that ends an episode."""
        if len(self._healthy) < self._min_values:
            limit = math.inf if self._early_limit is None else self._early_limit
            return limit, limit
        median, deviation = self._median_and_deviation()
        limit = median + self.threshold * deviation
        # A small batch's loss near zero varies by factors, and would often pass that limit.
        if deviation > _LEAST_DEVIATION * median and min(self._healthy[-self.window :]) > 0:
            exponent = _SHARE_BY_FACTORS * self.threshold * deviation / median
            limit = max(limit, median * math.exp(min(exponent, 100)))
        return limit, (median + limit) / 2

    def _median_and_deviation(self) -> tuple[float, float]:
        recent = np.array(self._healthy[-self.window :], float)
        median = _median(recent)
        distances = np.abs(recent - median)
        spread = _SIGMAS_PER_MAD * _median(distances)
        is_flat = np.mean(distances <= 4 * _ROUNDING * abs(median)) > _SHARE_OF_FLAT
        least = _FLAT_DEVIATION if is_flat else _LEAST_DEVIATION
        return median, max(spread, least * abs(median))

    def follow_weights(self, state: dict[str, Any] | None) -> None:
        """Restore the healthy values of older weights, whose higher loss is no spike."""
        healthy = state["healthy"] if state else []
        self._healthy = [value for value in healthy if abs(value) > _ROUNDING]
        del self._healthy[: -self.window]
        self._high, self._is_in_episode, self._skips = [], False, Skips()

    def state_dict(self) -> dict[str, Any]:
        return {
            "healthy": self._healthy,
            "high": self._high,
            "in_episode": self._is_in_episode,
            "early_limit": self._early_limit,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.follow_weights(state)
        self._high, self._is_in_episode = list(state["high"]), state["in_episode"]
        self._early_limit = state["early_limit"]

    def state_label(self) -> str:
        return f"Spike {self.name}"


def _median(values: Any) -> float:
    """Sort an array in place and return its median. NumPy's is several times slower on so few."""
    values.sort()
    return (float(values[len(values) // 2]) + float(values[(len(values) - 1) // 2])) / 2
