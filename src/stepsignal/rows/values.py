"""Turns what a user passes to ``record`` into named values that are safe to keep."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Sequence, Tuple

import numpy as np

from stepsignal.arrays.holders import (
    BATCH_HOLDERS,
    HOLDERS,
    NUMBER_READERS,
    hold,
    is_array_or_scalar,
)
from stepsignal.arrays.pending import (
    MEDIA_IN_USE,
    Deferred,
    Derived,
    Media,
    PastLimitError,
    PendingMedia,
    UnsupportedValueError,
    items_of,
    shape_of,
    size_of,
)
from stepsignal.arrays.transfer import Transfer
from stepsignal.rows.names import Values, flatten, is_plain_name, refuse_reserved
from stepsignal.rows.window import exact_array
from stepsignal.support import limits

NUMBERS = frozenset({float, int, bool, complex})
_UNCHECKED_ROWS = 31
_TOO_MANY_DIGITS = f"{limits.TOO_MANY_DIGITS}; record its logarithm"
_TOO_DEEP = f"a list {limits.TOO_DEEP}, or one that holds itself; flatten it"
_LOWEST, _HIGHEST = -limits.LARGEST_INTEGER, limits.LARGEST_INTEGER


class _Absent:
    def __repr__(self) -> str:
        return "<absent>"


ABSENT = _Absent()


class Layout:
    """The names and types of a row. Steps repeat them, so they are checked and grouped once."""

    def __init__(self, names: tuple[Any, ...], kinds: tuple[type, ...]) -> None:
        #: False if the row needs `flatten`, or has a name that needs checking.
        self.is_plain = all(map(is_plain_name, names)) and all(map(is_array_or_scalar, kinds))
        self.names = [str.__str__(name) if isinstance(name, str) else name for name in names]
        indices_by_kind: dict[type, list[int]] = {}
        for index, kind in enumerate(kinds):
            if kind not in NUMBERS:
                indices_by_kind.setdefault(kind, []).append(index)
        self._groups = list(indices_by_kind.items())
        self._integers = [index for index, kind in enumerate(kinds) if kind is int]
        self._only_kind = kinds[0] if len(set(kinds)) == 1 else object
        #: True while the values of every row have been held as plain numbers.
        self.has_only_numbers = True
        #: How many more rows may be assumed to be plain numbers before one is checked again.
        self.rows_to_trust = 0
        #: The names as they were given.
        self.keys = names
        #: If all the values are of one library, its function that reads such a row unchecked.
        self.read_numbers = NUMBER_READERS.get(self._only_kind)

    def hold(self, values: list[Any]) -> tuple[Any, int]:
        """Return a row's held values and their size in bytes.

        Values of one type are held in one call, if their library can do that.
        """
        if not self._groups:
            try:
                if self._integers:
                    sum(values, 0.0)  # the quickest way to check that no integer is huge
                return values, 0
            except OverflowError:
                pass
        for index in self._integers:
            if not _LOWEST <= values[index] <= _HIGHEST:
                raise PastLimitError(_TOO_MANY_DIGITS).named(self.names[index])
        # Asking a tensor for its device and shape costs half as much as reading it, so most rows
        # are assumed to be like the last. A wrong guess costs some waits, once, but loses no value.
        expects_numbers = self.rows_to_trust > 0
        self.rows_to_trust = self.rows_to_trust - 1 if expects_numbers else _UNCHECKED_ROWS
        hold_batch = BATCH_HOLDERS.get(self._only_kind)
        held = hold_batch and hold_batch(values, expects_numbers)
        held = held or self._hold_by_type(values, expects_numbers)
        if held[1] or not self.has_only_numbers:
            self.has_only_numbers, self.rows_to_trust = False, 0
        return held

    def _hold_by_type(self, values: list[Any], expects_numbers: bool) -> tuple[list[Any], int]:
        nbytes = 0
        for kind, indices in self._groups:
            hold_batch = BATCH_HOLDERS.get(kind) if kind is not self._only_kind else None
            batch = hold_batch and hold_batch([values[index] for index in indices], expects_numbers)
            nbytes += batch[1] if batch else self._hold_each(values, kind, indices)
            for index, held in zip(indices, batch[0]) if batch else ():
                values[index] = held
        return values, nbytes

    def _hold_each(self, values: list[Any], kind: type, indices: list[int]) -> int:
        """Replace the values at ``indices`` by held ones, and return their size in bytes."""
        nbytes, holder = 0, HOLDERS.get(kind, hold_value)
        holder = hold_value if holder is int else holder  # it checks an integer's size
        for index in indices:
            try:
                held = values[index] = holder(values[index])
            except UnsupportedValueError as problem:
                raise problem.named(self.names[index]) from None
            nbytes += size_of(held)
        return nbytes


_layout_of = lru_cache(maxsize=64)(Layout)
# The previous row's layout is tried first, because a lookup costs as much as reading three tensors.
_latest_layout = [Layout((), ())]


def forget_layouts() -> None:
    _layout_of.cache_clear()
    _latest_layout[0] = Layout((), ())


#: A layout, and the value for each of its names: as a list, or `Stacked`.
Packed = Tuple[Layout, Any]


def hold_packed(mapping: Any, loss: Any, values: Values) -> tuple[Packed, int]:
    """Return the arguments of a call as named values that no later change can reach.

    Also return the size of their arrays and strings. `Schedule` allows for plain numbers itself.
    """
    row = values if loss is ABSENT else {"loss": loss, **values}
    if type(mapping) is dict and not row:
        row = mapping
    elif type(mapping) is dict and mapping.keys().isdisjoint(row):
        row = {**mapping, **row}
    elif mapping is not None:
        row = flatten(mapping, row)
    layout = _latest_layout[0]
    if layout.rows_to_trust and layout.read_numbers and (*row,) == layout.keys:
        layout.rows_to_trust -= 1
        numbers = layout.read_numbers(row.values())
        if numbers:
            return (layout, numbers), 0
    given = [*row.values()]
    layout = _layout_of((*row,), (*map(type, given),))
    if not layout.is_plain:
        row = flatten(row)
        refuse_reserved(row)
        given = [*row.values()]
        layout = _layout_of((*row,), (*map(type, given),))
    held, nbytes = layout.hold(given)
    _latest_layout[0] = layout
    return (layout, held), nbytes


def hold_row(mapping: Any, loss: Any = ABSENT, values: Values | None = None) -> tuple[Values, int]:
    """Do what `hold_packed` does, but return the values as a dict."""
    packed, nbytes = hold_packed(mapping, loss, values or {})
    return as_dict(packed), nbytes


def as_dict(row: Any) -> Values:
    """Return a row's values by name, given `Packed` values, a dict or a bare loss."""
    if isinstance(row, tuple):
        return dict(zip(row[0].names, row[1]))
    return row if isinstance(row, dict) else {"loss": row}


def count_values(row: Any) -> int:
    return len(row[1]) if isinstance(row, tuple) else len(row) if isinstance(row, dict) else 1


def hold_value(value: Any, depth: int = 0) -> Any:
    """Hold a scalar, an array or a list of them. ``depth`` counts the lists that it is in."""
    if isinstance(value, (list, tuple)) and not is_array_or_scalar(type(value)):
        return _hold_list(value, depth + 1)
    held = hold(value)
    if type(held) is int and not _LOWEST <= held <= _HIGHEST:
        raise PastLimitError(_TOO_MANY_DIGITS)
    return held


def host_value(name: str, value: Any) -> Any:
    """Return a value in the form that a window gives it. This waits if it is on a device."""
    try:
        held = hold_value(value)
    except UnsupportedValueError as problem:
        raise problem.named(name) from None
    if not isinstance(held, Deferred):
        return held
    fetched, fault = Transfer([[held]]).finish()
    if fault is not None:
        raise fault
    return fetched.value_of(held)


def hold_all(values: Sequence[Any], depth: int = 0) -> list[Any]:
    """Hold each of the values, in one call if they are of one type and their library can."""
    kinds = {*map(type, values)}
    if kinds <= NUMBERS:
        if int in kinds and max(abs(value) for value in values if type(value) is int) > _HIGHEST:
            raise PastLimitError(_TOO_MANY_DIGITS)
        return list(values)
    kind = kinds.pop()
    can_batch = not kinds and is_array_or_scalar(kind) and kind in BATCH_HOLDERS
    batch = BATCH_HOLDERS[kind](list(values), False) if can_batch else None
    return [hold_value(value, depth) for value in values] if batch is None else list(batch[0])


def _hold_list(values: Sequence[Any], depth: int) -> Any:
    """Hold a list as one array, whose leading axis runs over the items."""
    if depth > limits.DEPTH:
        raise PastLimitError(_TOO_DEEP)
    if type(None) in map(type, values):
        raise UnsupportedValueError("a list with None; use NaN, or give each item a name")
    items = hold_all(values, depth)
    if MEDIA_IN_USE and any(isinstance(item, (Media, PendingMedia)) for item in items):
        raise UnsupportedValueError("a list of images or histograms; give each a name, or a batch")
    shapes = set(map(shape_of, items))
    if len(shapes) > 1 or any(issubclass(kind, str) for kind in {*map(type, items)}):
        what = "items of different shapes" if len(shapes) > 1 else "text"
        raise UnsupportedValueError(f"a list with {what}; give each item a name")
    if depth + max(map(len, shapes), default=0) > limits.DEPTH:
        raise PastLimitError(_TOO_DEEP)
    if any(isinstance(item, Deferred) for item in items):
        return Derived(_stack, items, (len(items), *shapes.pop()))
    return _stack(items)


def _stack(items: list[Any]) -> Any:
    if not items or not isinstance(items[0], np.ndarray):
        return exact_array(items)
    if len({item.dtype.kind for item in items}) == 1:
        return exact_array(items)
    flat = [
        number for item in items for number in item.ravel().tolist()
    ]  # such as [[1, 2], [0.5, 1]]
    return exact_array(flat).reshape(len(items), *items[0].shape)


def hold_loop(n: int, each: Any, last: Any) -> tuple[list[Values], int]:
    """Return the values of the final steps of an ``n``-step loop, and their size."""
    each, each_bytes = hold_row(each)
    last, last_bytes = hold_row(last)
    flatten(each, last)  # refuses a name that is in both
    rows: list[Values] = [{} for _ in range(n if each else 1)]
    for name, held in each.items():
        shape = shape_of(held)
        if shape[:1] != (n,):
            raise ValueError(
                f"each[{name!r}] has shape {shape}, but {n} steps need a leading axis of {n}; "
                "a value of the final step alone goes in `last`"
            )
        for row, item in zip(rows, items_of(held)):
            row[name] = item
    rows[-1].update(last)
    return rows, each_bytes + last_bytes
