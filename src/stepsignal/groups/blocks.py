"""The usual window as a few arrays, so that merging it costs little more than a sum over ranks."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Dict, Iterator, Sequence, Tuple

import numpy as np

from stepsignal.rows.rules import Rule, Rules, Weighted

#: For each phase and name, the steps that have a value, and those values.
Shared = Dict[Tuple[str, str], Tuple[Any, Any]]
#: By its steps, as bytes, and its names: an array with a row for each name.
Blocks = Dict[Tuple[bytes, Tuple[str, ...]], Any]

_RANKS_AT_ONCE = 32  # so that their numbers stay in the cache
_LARGEST_INTEGER = 2**40  # sums over ranks must not wrap


def pack(shared: Shared) -> Blocks:
    """Take the training values that are plain numbers out of ``shared``."""
    found: dict[tuple[bytes, str], dict[str, Any]] = defaultdict(dict)
    for (phase, name), (steps, values) in list(shared.items()):
        array = _as_numbers(values) if phase == "train" else None
        if array is not None:
            found[steps.astype(np.int64).tobytes(), array.dtype.kind][name] = array
            del shared[phase, name]
    return {
        (steps, tuple(sorted(own))): np.array([own[name] for name in sorted(own)])
        for (steps, _), own in found.items()
    }


def _as_numbers(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return values
    kinds = set(map(type, values))
    if kinds == {int} and max(map(abs, values)) < _LARGEST_INTEGER:
        return np.array(values, np.int64)
    return np.array(values) if kinds == {bool} else None


def unpack(blocks: Blocks) -> Shared:
    return {
        ("train", name): (
            np.frombuffer(steps, np.int64),
            row if row.dtype == float else row.tolist(),
        )
        for (steps, names), block in blocks.items()
        for name, row in zip(names, block)
    }


def merge_blocks(of_ranks: Sequence[Blocks], rules: Rules) -> Shared | None:
    """None unless every rank has the same names at the same steps, each with its weight."""
    first = of_ranks[0]
    try:
        arrays = {key: [own[key] for own in of_ranks] for key in first}
    except KeyError:
        return None
    is_alike = all(len({one.dtype for one in each}) == 1 for each in arrays.values())
    if not is_alike or sum(map(len, of_ranks)) != len(first) * len(of_ranks):
        return None
    places = {(key[0], name): (key, row) for key in first for row, name in enumerate(key[1])}
    merged: Shared = {}
    for (steps, names), each in arrays.items():
        wanted = [rules.get(name) for name in names]
        totals = _Totals(each, wanted)
        for row, (name, rule) in enumerate(zip(names, wanted)):
            values = totals.by(None if isinstance(rule, Weighted) else rule, row)
            if isinstance(rule, Weighted):
                if (steps, rule.name) not in places:
                    return None
                key, weights_row = places[steps, rule.name]
                values = _weighted(_rows(each, row), _rows(arrays[key], weights_row))
            merged["train", name] = np.frombuffer(steps, np.int64), values
    return merged


class _Totals:
    """What the rules of one block need, from one pass over the ranks."""

    def __init__(self, each: list[Any], rules: list[Rule | None]) -> None:
        self._each = each
        self._sum, self._max, self._min = 0, each[0], each[0]
        # A value that all ranks share stays exact. Few do, so only those are compared.
        self._is_same = each[0] == each[-1]
        shared = np.flatnonzero(self._is_same.any(axis=1))
        with np.errstate(all="ignore"):
            for some in _some_at_a_time(each):
                self._sum = self._sum + some.sum(axis=0)
                self._is_same[shared] &= (some[:, shared] == each[0][shared]).all(axis=0)
                if "max" in rules:
                    self._max = np.maximum(self._max, some.max(axis=0))
                if "min" in rules:
                    self._min = np.minimum(self._min, some.min(axis=0))

    def by(self, rule: Rule | None, row: int) -> Any:
        first, total = self._each[0][row], self._sum[row]  # type: ignore[index]
        if rule == "mean" or (rule is None and first.dtype == float):
            return np.where(self._is_same[row], first, total / len(self._each))
        named = {"max": self._max, "min": self._min, "last": self._each[-1], None: self._each[0]}
        return total if rule == "sum" else named[rule][row]  # type: ignore[index]


def _some_at_a_time(each: list[Any]) -> Iterator[Any]:
    for start in range(0, len(each), _RANKS_AT_ONCE):
        yield np.concatenate(each[start : start + _RANKS_AT_ONCE]).reshape(-1, *each[0].shape)


def _rows(each: list[Any], row: int) -> Any:
    return np.array([one[row] for one in each], float)


def _weighted(values: Any, weights: Any) -> Any:
    """As `combine` does it: what has no weight is left out, unless nothing has any."""
    with np.errstate(all="ignore"):
        weights = np.where(weights.sum(axis=0) == 0, 1.0, weights)
        counts = weights != 0
        mean = np.where(counts, values * weights, 0).sum(axis=0) / weights.sum(axis=0)
        first = values[counts.argmax(axis=0), np.arange(values.shape[1])]
        return np.where(((values == first) | ~counts).all(axis=0), first, mean)
