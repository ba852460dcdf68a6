"""Rows stored by column, as the Python values that were recorded."""

from __future__ import annotations

from bisect import bisect_left
from itertools import chain
from operator import itemgetter
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np


class Column(NamedTuple):
    values: Sequence[Any]
    rows: Sequence[int]  # which rows have a value, in rising order


class Table(NamedTuple):
    steps: Sequence[int]
    epochs: Sequence[int]
    times: Sequence[float]
    columns: dict[str, Column]


def as_objects(values: Sequence[Any]) -> Any:
    """Return a 1-d array of objects.

    It is filled item by item. Given the values at once, NumPy would look inside any arrays.
    """
    array = np.empty(len(values), dtype=object)
    for index, value in enumerate(values):
        array[index] = value
    return array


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
    steps: list[int] = []
    epochs: list[int] = []
    times: list[float] = []
    found: dict[str, tuple[list[Any], list[Iterable[int]]]] = {}
    for table in tables:
        for name, column in table.columns.items():
            values, rows = found.setdefault(name, ([], []))
            values += column.values
            rows.append(
                map(len(steps).__add__, column.rows)
            )  # lazy, as most columns have every row
        steps += table.steps
        epochs += table.epochs
        times += table.times
    every_row = range(len(steps))
    columns = {
        name: Column(values, every_row if len(values) == len(steps) else [*chain(*rows)])
        for name, (values, rows) in found.items()
    }
    return Table(steps, epochs, times, columns)


def slice_rows(table: Table, start: int, stop: int) -> Table:
    """Return the table's rows from ``start`` up to ``stop``."""
    columns = {}
    for name, (values, rows) in table.columns.items():
        own = slice(bisect_left(rows, start), bisect_left(rows, stop))
        if own.start < own.stop:
            columns[name] = Column(values[own], [index - start for index in rows[own]])
    kept = slice(start, stop)
    return Table(table.steps[kept], table.epochs[kept], table.times[kept], columns)
