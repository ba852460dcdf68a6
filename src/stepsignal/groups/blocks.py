"""Packs a usual window into a few arrays, so that merging it costs little more than a sum."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Dict, Iterator, Sequence, Tuple

import numpy as np

from stepsignal.rows.rules import Rule, Rules, Weighted

#: For each phase and name, the steps that have a value, and those values.
Shared = Dict[Tuple[str, str], Tuple[Any, Any]]
#: A block is an array with a row for each name and a column for each step. Its key is its steps,
#: as bytes, and its names.
Blocks = Dict[Tuple[bytes, Tuple[str, ...]], Any]

_RANKS_AT_ONCE = 32  # so that their numbers stay in the cache
_LARGEST_INTEGER = 2**40  # sums over ranks must not wrap


def pack(shared: Shared) -> Blocks:
    """Move the training values that are plain numbers out of ``shared``, into new blocks."""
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
    """Return the values as an array, or None unless they are all floats, small ints or bools."""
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
    """Merge the blocks of all ranks by the rules, and return the values by name.

    Return None unless every rank has the same names, types and steps, and the blocks hold every
    weight that a rule needs.
    """
    first = of_ranks[0]
    try:
        arrays = {key: [own[key] for own in of_ranks] for key in first}
    except KeyError:
        return None
    is_alike = all(len({block.dtype for block in per_rank}) == 1 for per_rank in arrays.values())
    if not is_alike or sum(map(len, of_ranks)) != len(first) * len(of_ranks):
        return None
    locations = {
        (steps, name): ((steps, names), row)
        for steps, names in first
        for row, name in enumerate(names)
    }
    merged: Shared = {}
    for (steps, names), per_rank in arrays.items():
        row_rules = [rules.get(name) for name in names]
        totals = _Totals(per_rank, row_rules)
        for row, (name, rule) in enumerate(zip(names, row_rules)):
            values = totals.by(None if isinstance(rule, Weighted) else rule, row)
            if isinstance(rule, Weighted):
                if (steps, rule.name) not in locations:
                    return None
                key, weights_row = locations[steps, rule.name]
                values = _weighted_mean(
                    _row_of_each_rank(per_rank, row), _row_of_each_rank(arrays[key], weights_row)
                )
            merged["train", name] = np.frombuffer(steps, np.int64), values
    return merged


class _Totals:
    """The sums, maxima and minima that one block's rules need, from one pass over the ranks."""

    def __init__(self, per_rank: list[Any], rules: list[Rule | None]) -> None:
        self._per_rank = per_rank
        self._sum, self._max, self._min = 0, per_rank[0], per_rank[0]
        # A value that all ranks share stays exact. Few do, so only those are compared.
        self._is_same = per_rank[0] == per_rank[-1]
        shared = np.flatnonzero(self._is_same.any(axis=1))
        with np.errstate(all="ignore"):
            for chunk in _in_chunks(per_rank):
                self._sum = self._sum + chunk.sum(axis=0)
                self._is_same[shared] &= (chunk[:, shared] == per_rank[0][shared]).all(axis=0)
                if "max" in rules:
                    self._max = np.maximum(self._max, chunk.max(axis=0))
                if "min" in rules:
                    self._min = np.minimum(self._min, chunk.min(axis=0))

    def by(self, rule: Rule | None, row: int) -> Any:
        """Return one row of the block, combined over the ranks by a rule that has no weights."""
        first, total = self._per_rank[0][row], self._sum[row]  # type: ignore[index]
        if rule == "mean" or (rule is None and first.dtype == float):
            return np.where(self._is_same[row], first, total / len(self._per_rank))
        if rule == "sum":
            return total
        by_rule = {
            "max": self._max,
            "min": self._min,
            "last": self._per_rank[-1],
            None: self._per_rank[0],
        }
        return by_rule[rule][row]  # type: ignore[index]


def _in_chunks(per_rank: list[Any]) -> Iterator[Any]:
    """Yield the blocks of a few ranks at a time, stacked along a new first axis."""
    for start in range(0, len(per_rank), _RANKS_AT_ONCE):
        yield np.concatenate(per_rank[start : start + _RANKS_AT_ONCE]).reshape(
            -1, *per_rank[0].shape
        )


def _row_of_each_rank(per_rank: list[Any], row: int) -> Any:
    return np.array([block[row] for block in per_rank], float)


def _weighted_mean(values: Any, weights: Any) -> Any:
    """Return the weighted mean over the ranks, as `combine` computes it.

    A value whose weight is zero is left out, unless all weights are zero.
    """
    with np.errstate(all="ignore"):
        weights = np.where(weights.sum(axis=0) == 0, 1.0, weights)
        has_weight = weights != 0
        mean = np.where(has_weight, values * weights, 0).sum(axis=0) / weights.sum(axis=0)
        first = values[has_weight.argmax(axis=0), np.arange(values.shape[1])]
        return np.where(((values == first) | ~has_weight).all(axis=0), first, mean)
