"""Turns steps into epochs with a fraction, so that a curve over epochs is no staircase."""

from __future__ import annotations

from typing import Any

import numpy as np


class EpochScale:
    def __init__(self) -> None:
        # Each epoch's number, and the last step before it.
        self._epochs: list[float] = []
        self._starts: list[float] = []
        self._last_step = 0.0

    def extend(self, steps: Any, epochs: Any) -> None:
        """Add the steps and the epochs of the next training rows."""
        before = np.append(self._last_step if self._epochs else steps[0] - 1, steps[:-1])
        is_new = np.diff(epochs, prepend=self._epochs[-1:] or -1) > 0
        self._epochs += epochs[is_new].tolist()
        self._starts += before[is_new].tolist()
        self._last_step = steps[-1]

    @property
    def is_known(self) -> bool:
        """Whether the rows show an epoch's end, without which no epoch's length is known."""
        return len(self._epochs) > 1

    def at(self, steps: Any) -> Any:
        """Return how many epochs were done at each of these steps."""
        edges = np.array([*self._starts, self._last_step])
        lengths = np.diff(edges)
        # The rows may cover only a part of the last and of the first epoch.
        edges[-1] = edges[-2] + lengths[-2:].max()
        if self._epochs[0] or edges[0]:
            edges[0] = edges[1] - lengths[:2].max()
        return np.interp(steps, edges, [*self._epochs, self._epochs[-1] + 1])
