"""Rows stored by column, as the Python values that were recorded."""

from __future__ import annotations

from bisect import bisect_left
from itertools import chain
from operator import itemgetter
from typing import Any, Iterable, NamedTuple, Sequence


class Column(NamedTuple):
    values: list[Any]
    rows: Sequence[int]  # which rows have a value, in rising order


class Table(NamedTuple):
    steps: Sequence[int]
    epochs: Sequence[int]
    times: Sequence[float]
    columns: dict[str, Column]


def to_columns(rows: Sequence[dict[str, Any]]) -> dict[str, Column]:
    try:
        # Nearly every window has the same names in each row.
        if rows and sum(map(len, rows)) == len(rows) * len(rows[0]):
            every_row = range(len(rows))
            return {name: Column(list(map(itemgetter(name), rows)), every_row) for name in rows[0]}
    except KeyError:
        pass
    found: dict[str, tuple[list[Any], list[int]]] = {}
    for index, row in enumerate(rows):
        for name, value in row.items():
            values, indices = found.setdefault(name, ([], []))
            values.append(value)
            indices.append(index)
    return {name: Column(*column) for name, column in found.items()}


def concatenate(tables: Iterable[Table]) -> Table:
    tables = list(tables)
    found: dict[str, tuple[list[Any], list[int]]] = {}
    offset = 0
    for table in tables:
        for name, column in table.columns.items():
            values, indices = found.setdefault(name, ([], []))
            values.extend(column.values)
            indices.extend([offset + index for index in column.rows])
        offset += len(table.steps)
    return Table(
        list(chain.from_iterable(table.steps for table in tables)),
        list(chain.from_iterable(table.epochs for table in tables)),
        list(chain.from_iterable(table.times for table in tables)),
        {name: Column(*column) for name, column in found.items()},
    )


def drop_first(table: Table, count: int) -> Table:
    columns = {}
    for name, (values, rows) in table.columns.items():
        start = bisect_left(rows, count)
        if start < len(rows):
            columns[name] = Column(values[start:], [index - count for index in rows[start:]])
    return Table(table.steps[count:], table.epochs[count:], table.times[count:], columns)
