"""Warns when the data shows signs that a resume cannot bring back its order."""

from __future__ import annotations

import gc
import warnings
from itertools import islice
from typing import Any, Iterator, Mapping

import numpy as np

_INDICES_COMPARED = 16

_NOT_REWOUND = (
    "the epochs draw from one iterator, whose position is not restored; give the controls a "
    "loader that has state_dict, or start the iterator at tracker.step"
)
_SHUFFLED = (
    "the order of this shuffled dataset is not restored; give the controls one iterator for the "
    "whole run, and loop over that"
)
_OTHER_ORDER = (
    "the resumed pass has another order than before, so some items are trained twice and others "
    "never; draw the order from a generator that nothing else uses, and give that to the controls"
)


class OrderCheck:
    """Compares the data of each pass with that of the pass before, also across a resume."""

    def __init__(self) -> None:
        #: How the last pass began, if its items were indices.
        self._first_indices: list[int] = []
        #: The iterator of which the last pass was a slice, if it was one.
        self._source: Any = None
        #: Whether two passes have been slices of the same iterator.
        self._shares_source = False
        #: Whether the run has resumed after its first epoch, and has not been warned of that.
        self._has_left_epochs_out = False

    def check(self, data: Any, done: int, is_resumed_in_later_epoch: bool) -> None:
        earlier_source, self._source = self._source, sliced_iterator(data)
        if earlier_source is not None and earlier_source is self._source:
            self._shares_source = True
        if is_resumed_in_later_epoch:
            self._has_left_epochs_out = True
        if self._shares_source and self._has_left_epochs_out and self._source is not None:
            self._has_left_epochs_out = False
            warnings.warn(_NOT_REWOUND, stacklevel=2)
        earlier, self._first_indices = self._first_indices, first_indices(data)
        if done and earlier and self._first_indices and earlier != self._first_indices:
            warnings.warn(_OTHER_ORDER, stacklevel=2)

    def save(self) -> dict[str, Any]:
        return {"shares_source": self._shares_source, "order": self._first_indices}

    def load(self, saved: Mapping[str, Any]) -> None:
        self._shares_source = saved.get("shares_source", False)
        self._first_indices = saved.get("order", [])


def warn_if_shuffled(data: Any) -> None:
    if is_shuffled_out_of_reach(data):
        warnings.warn(_SHUFFLED, stacklevel=2)


def is_shuffled_out_of_reach(data: Any) -> bool:
    """Return whether TensorFlow or MindSpore shuffles it, from a state that cannot be saved."""
    library = type(data).__module__.partition(".")[0]
    if library == "mindspore":
        is_shuffled = getattr(getattr(data, "dataset", data), "is_shuffled", None)
        return is_shuffled is not None and bool(is_shuffled())
    if library != "tensorflow":
        return False
    datasets = [data]
    for dataset in datasets:  # the list grows by the inputs of each
        datasets += getattr(dataset, "_inputs", list)()
    return any("Shuffle" in type(dataset).__name__ for dataset in datasets)


def sliced_iterator(data: Any) -> Any:
    """Return what an ``islice`` draws from, also inside an ``enumerate``; or else None."""
    inner = (one for one in gc.get_referents(data) if isinstance(one, Iterator))
    if isinstance(data, enumerate):
        return sliced_iterator(next(inner))
    return next(inner, None) if isinstance(data, islice) else None


def first_indices(data: Any) -> list[int]:
    """Return how a permutation on the host begins, whole or in batches. Other data gives []."""
    batches = 1
    if isinstance(data, (list, tuple)) and data and hasattr(data[0], "__len__"):
        batches, data = len(data), data[0]
    is_on_host = isinstance(data, np.ndarray) or getattr(data, "is_cpu", False) is True
    if not (isinstance(data, (list, tuple)) or (is_on_host and data.ndim == 1)):
        return []
    items = data[:_INDICES_COMPARED].tolist() if is_on_host else data[:_INDICES_COMPARED]
    size = batches * len(data)
    are_indices = all(isinstance(item, (int, np.integer)) and 0 <= item < size for item in items)
    return list(map(int, items)) if are_indices and len(set(items)) == len(items) else []
