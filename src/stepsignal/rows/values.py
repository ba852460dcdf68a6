"""Turns what a user passes to ``record`` into named values that are safe to keep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Dict

from stepsignal.arrays.holders import HOLDERS, hold_new_kind
from stepsignal.arrays.pending import Pending, PendingItem, UnsupportedValueError

Values = Dict[str, Any]

RESERVED = frozenset({"step", "epoch", "phase", "time"})
_NUMBERS = frozenset({float, int, bool, complex})


class _Absent:
    def __repr__(self) -> str:
        return "<absent>"


ABSENT = _Absent()


def hold_row(mapping: Any, loss: Any, values: Values) -> tuple[Any, int]:
    """Return the arguments of a ``record`` call as one dict of held values, and their size."""
    row = values if loss is ABSENT else {"loss": loss, **values}
    if not row and type(mapping) is dict and set(map(type, mapping)) == {str} and "" not in mapping:
        row = dict(mapping)  # `hold_values` flattens, if it meets a mapping
    elif mapping is not None:
        row = flatten(mapping, row)
    return row, hold_values(row)


def hold_values(values: Values) -> int:
    """Replace each value, in place, by one that no later change can reach.

    Return the bytes that arrays and strings take; `Schedule` allows for plain numbers.
    """
    nbytes = 0
    for name, value in values.items():
        if name in RESERVED and not isinstance(value, Mapping):
            raise ValueError(
                f"the name {name!r} is reserved, because every row has its own; "
                f"use another, such as 'my_{name}'"
            )
        if type(value) is not float:
            try:
                value = values[name] = HOLDERS.get(type(value), hold_new_kind)(value)
            except UnsupportedValueError as problem:
                if isinstance(value, Mapping):
                    return _hold_nested(values)
                raise TypeError(f"cannot record {name!r}: it is {problem}") from None
            if type(value) is not float and type(value) not in _NUMBERS:
                nbytes += len(value) if type(value) is str else value.nbytes
    return nbytes


def _hold_nested(values: Values) -> int:
    flat = flatten(values)
    values.clear()
    values.update(flat)
    return hold_values(values)


def flatten(*mappings: Any) -> Values:
    """Merge mappings into one new dict, in which nested names are joined by a slash."""
    flat: Values = {}
    for mapping in mappings:
        if type(mapping) is not dict and not isinstance(mapping, Mapping):
            raise TypeError(
                f"values need names, got a bare {type(mapping).__name__}; "
                "pass a mapping such as {'loss': loss}"
            )
        _flatten_into(flat, mapping, "")
    return flat


def _flatten_into(flat: Values, mapping: Mapping[Any, Any], prefix: str) -> None:
    for key, value in mapping.items():
        if not isinstance(key, str) or not key:
            raise TypeError(f"a value's name must be a non-empty string, got {key!r}")
        name = prefix + key
        if isinstance(value, Mapping):
            _flatten_into(flat, value, name + "/")
        elif name in flat:
            raise ValueError(f"the name {name!r} is given twice; rename one of the two")
        else:
            flat[name] = value


def hold_loop(n: int, each: Any, last: Any) -> tuple[list[Values], int]:
    """Return the values of the final steps of an ``n``-step loop, and their size."""
    each = flatten({} if each is None else each)
    last = flatten({} if last is None else last)
    flatten(each, last)  # refuses a name that is in both
    nbytes = hold_values(each) + hold_values(last)
    rows: list[Values] = [{} for _ in range(n if each else 1)]
    for name, held in each.items():
        shape = tuple(getattr(held, "shape", ()))
        if shape[:1] != (n,):
            raise ValueError(
                f"each[{name!r}] has shape {shape}, but {n} steps need a leading axis of {n}; "
                "a value of the final step alone goes in `last`"
            )
        items = [PendingItem(held, i) for i in range(n)] if type(held) is Pending else split(held)
        for row, item in zip(rows, items):
            row[name] = item
    rows[-1].update(last)
    return rows, nbytes


def split(array: Any) -> list[Any]:
    """Split a host array along its leading axis into Python scalars or read-only arrays."""
    return list(array.tolist() if array.ndim == 1 else array)
