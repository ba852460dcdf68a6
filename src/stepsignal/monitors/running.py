"""The monitors that follow a value from window to window."""

from __future__ import annotations

from itertools import accumulate, chain
from typing import Any

import numpy as np

from stepsignal.core.monitor import Monitor
from stepsignal.monitors.columns import checked_names, numbers_of, spread
from stepsignal.rows.window import Window
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class MovingMean(Monitor):
    """Adds ``<name>/mean``: the mean of its last ``steps`` values, recorded or reported."""

    phases = ("train", "report")
    rolls_back = True

    def __init__(self, name: str, steps: int) -> None:
        self.reads = checked_names(self, [name])
        self.name, self.steps = name, checks.whole_number("steps", steps, 1)
        self._last: Any = np.empty(0)

    def measure(self, tracker: Tracker, window: Window) -> dict[str, Any] | None:
        if self.name not in window:
            return None
        new = numbers_of(self, window, self.name).astype(float, copy=False)
        if window.is_repeat and len(self._last):
            return {f"{self.name}/mean": self._last.mean()}
        skipped = sorted(self.skipped_places(tracker, window, self.name))
        new = np.delete(new, skipped) if skipped else new
        values = np.concatenate([self._last, new])
        self._last = values[-self.steps :]
        with np.errstate(all="ignore"):
            means: Any = _last_means(values, len(new), self.steps) if len(new) else new
        if skipped:
            means = means.tolist()
            for index in skipped:
                means.insert(index, None)
        return {f"{self.name}/mean": spread(window, self.name, means)}

    def state_dict(self) -> dict[str, Any]:
        return {"last": {self.name: self._last.tolist()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last = np.array(state["last"].get(self.name, [])[-self.steps :], float)


def _last_means(values: Any, count: int, size: int) -> Any:
    """Return the moving mean over ``size`` values at each of the last ``count`` values.

    Each is summed afresh, since a running sum would keep a NaN, and the rounding error of a spike.
    """
    first = len(values) - count
    if first >= size - 1:
        needed = values[first - size + 1 :]
        # A view of the same memory, with a row of `size` values for each mean.
        return np.ndarray((count, size), float, needed, 0, needed.strides * 2).sum(axis=1) / size
    # The first means are of fewer than `size` values.
    head = values[: size - 1]
    means = (np.cumsum(head) / np.arange(1, len(head) + 1))[first:]
    if len(values) < size:
        return means
    return np.concatenate([means, _last_means(values, len(values) - len(head), size)])


class Total(Monitor):
    """Adds ``<name>/total``, the running sum, to every train and report row.

    The name is summed over a step's calls of ``add`` and over the ranks too, unless ``reduce`` says
    otherwise.

    If one device call runs many steps and only the last has a row, only that step is counted.
    """

    phases = ("train", "report")

    def __init__(self, *names: str) -> None:
        if not names:
            raise TypeError("Total needs a name, such as 'tokens'")
        self.reads = self.summed_names = checked_names(self, names)
        self._totals: dict[str, Any] = dict.fromkeys(self.reads, 0)

    def measure(self, tracker: Tracker, window: Window) -> dict[str, Any]:
        columns = {}
        for name, total in self._totals.items():
            added: Any = [0] * len(window)
            if name in window and not window.is_repeat:
                # As a list, because Python's integers do not overflow.
                added = spread(window, name, numbers_of(self, window, name).tolist(), absent=0)
            columns[name] = list(accumulate(chain([total], added)))[1:]
        self._totals = {name: column[-1] for name, column in columns.items()}
        return {f"{name}/total": column for name, column in columns.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self._totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = {name: state["totals"].get(name, 0) for name in self.reads}
