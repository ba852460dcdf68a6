"""A window's rows, between its closing and their arrival on the host."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any, Callable, List, Sequence

from stepsignal.arrays.numpy import to_host_value
from stepsignal.arrays.pending import Fetch, Pending, PendingItem
from stepsignal.rows.table import Column, Table, to_columns
from stepsignal.rows.values import split

#: Each row's step, time and values in turn, flat because a tuple per step costs time.
#: The values are a dict, or the float of a loss that came alone.
Rows = List[Any]
ITEMS_PER_ROW = 3

_ON_DEVICE = frozenset({Pending, PendingItem})


class ClosedWindow:
    def __init__(self, phase: str, epoch: int, rows: Rows) -> None:
        rows = rows[:]  # in one piece: on SIGTERM, another thread may still be recording
        steps, times, values = rows[0::3], rows[1::3], rows[2::3]
        self.phase = phase
        self._on_device: dict[str, Column] = {}
        if set(map(type, values)) == {float}:
            columns = {"loss": Column(values, range(len(values)))}
        else:
            columns = to_columns([{"loss": one} if type(one) is float else one for one in values])
            for name, column in columns.items():
                if not _ON_DEVICE.isdisjoint(map(type, column.values)):
                    self._on_device[name] = column
        self.table = Table(steps, (epoch,) * len(steps), times, columns)
        self._batches = _by_library(list(self._on_device.values())) if self._on_device else []
        self._started: dict[int, Callable[[], list[Any]]] = {}
        self._fault: Exception | None = None

    def start_copy(self) -> None:
        for index, held in enumerate(self._batches):
            start = held[0].start
            if start is not None:
                with suppress(Exception):  # `fetch` meets the fault again, and reports it
                    self._started[index] = start([one.array for one in held])

    @property
    def is_empty_report(self) -> bool:
        return self.phase == "report" and not self.table.columns

    def fetch(self) -> Exception | None:
        """Complete `table`. If the device fails, return its error, and keep what can be read."""
        if not self._batches:
            return self._fault
        fetched: dict[Pending, Any] = {}
        for index, together in enumerate(self._batches):
            error = _read_into(fetched, together, self._started.get(index))
            if error is not None:
                self._fault = self._fault or error
                for alone in together:  # the steps before the fault may still be readable
                    _read_into(fetched, [alone], None)
        filled = {name: _fill(column, fetched) for name, column in self._on_device.items()}
        columns = {
            name: one for name, one in {**self.table.columns, **filled}.items() if one.values
        }
        self.table = self.table._replace(columns=columns)
        self._batches, self._on_device, self._started = [], {}, {}
        return self._fault


def _by_library(columns: Sequence[Column]) -> list[list[Pending]]:
    found: dict[Fetch, dict[Pending, None]] = defaultdict(dict)
    for column in columns:
        for value in column.values:
            if type(value) in _ON_DEVICE:
                whole = value if type(value) is Pending else value.whole
                found[whole.fetch][whole] = None
    return list(map(list, found.values()))


def _read_into(
    fetched: dict[Pending, Any], held: Sequence[Pending], finish: Callable[[], list[Any]] | None
) -> Exception | None:
    finish = finish or partial(held[0].fetch, [one.array for one in held])
    try:
        fetched.update(zip(held, map(to_host_value, finish())))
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
