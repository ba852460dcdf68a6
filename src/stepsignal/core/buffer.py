"""Rows that wait for their window to close, and the one fetch that closes it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

from stepsignal.arrays.numpy import to_host_value
from stepsignal.arrays.pending import Fetch, Pending, PendingItem
from stepsignal.core.table import Column, Table, to_columns
from stepsignal.core.values import Values, split

_ON_DEVICE = frozenset({Pending, PendingItem})


class Buffer:
    def __init__(self) -> None:
        self.rows: list[tuple[int, float, Values]] = []  # step, time, values

    def read(self, epoch: int) -> tuple[Table, Exception | None]:
        """Fetch the rows, and leave them here until `drop` confirms that they are safe.

        If the device fails, its error comes back beside every value that could still be read.
        """
        steps, times, values = zip(*self.rows)
        columns = to_columns(values)
        on_device = {
            name: column
            for name, column in columns.items()
            if not _ON_DEVICE.isdisjoint(map(type, column.values))
        }
        fault = None
        if on_device:
            fetched, fault = _fetch_columns(list(on_device.values()))
            columns.update({name: _fill(column, fetched) for name, column in on_device.items()})
            columns = {name: column for name, column in columns.items() if column.values}
        return Table(steps, (epoch,) * len(steps), times, columns), fault

    def drop(self, count: int) -> None:
        del self.rows[:count]


def _fetch_columns(columns: Sequence[Column]) -> tuple[dict[Pending, Any], Exception | None]:
    by_library: dict[Fetch, dict[Pending, None]] = defaultdict(dict)
    for column in columns:
        for value in column.values:
            if type(value) in _ON_DEVICE:
                whole = value if type(value) is Pending else value.whole
                by_library[whole.fetch][whole] = None

    fetched: dict[Pending, Any] = {}
    fault = None
    for together in by_library.values():
        error = _fetch_into(fetched, list(together))
        if error is not None:
            fault = fault or error
            for alone in together:  # the steps before the fault may still be readable
                _fetch_into(fetched, [alone])
    return fetched, fault


def _fetch_into(fetched: dict[Pending, Any], held: Sequence[Pending]) -> Exception | None:
    try:
        arrays = held[0].fetch([one.array for one in held])
        fetched.update(zip(held, map(to_host_value, arrays)))
    except Exception as error:
        return error
    return None


def _fill(column: Column, fetched: dict[Pending, Any]) -> Column:
    values, rows = [], []
    items: dict[Pending, list[Any]] = {}
    for row, value in zip(column.rows, column.values):
        if type(value) is PendingItem:
            if value.whole not in fetched:
                continue
            if value.whole not in items:
                items[value.whole] = split(fetched[value.whole])
            value = items[value.whole][value.index]
        elif type(value) is Pending:
            if value not in fetched:
                continue
            value = fetched[value]
        values.append(value)
        rows.append(row)
    return Column(values, rows)
