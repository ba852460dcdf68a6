"""Keeps a window's rows from its closing until their values arrive on the host."""

from __future__ import annotations

from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any, Iterable, List, Sequence

import numpy as np

from stepsignal.arrays.pending import Deferred, Fetched, Stacked
from stepsignal.arrays.transfer import Transfer
from stepsignal.rows.table import Column, Table, to_columns
from stepsignal.rows.values import Layout, as_dict
from stepsignal.rows.window import STEERING_PHASES, Timing
from stepsignal.support.clock import as_unix_times

#: Each row's step, time and values in turn. The list is flat, as a tuple per step costs time.
#: The values are `Packed`, a dict, or a bare scalar if the step recorded only a loss.
Rows = List[Any]
ITEMS_PER_ROW = 3

_ON_HOST = frozenset({float, int, bool, complex, str, np.ndarray})


class ClosedWindow:
    """A window that takes no more rows. Its `table` is complete after `fetch`."""

    def __init__(self, phase: str, epoch: int, rows: Rows) -> None:
        items = tuple(rows)  # one atomic copy: on SIGTERM, another thread may still be recording
        steps, times, values = items[0::3], items[1::3], items[2::3]
        self.phase = phase
        #: Whether it may be delivered only once the other ranks' values are merged into it.
        self.awaits_ranks = phase == "train"
        #: Whether triggers may read it.
        self.steers = phase in STEERING_PHASES
        #: Whether it is a report that an evaluation has made.
        self.is_of_evaluation = False
        #: Whether it is a report that the triggers have already counted, before a resume.
        self.is_repeat = False
        #: Whether the clock has closed it, so that its copy is watched and not waited for.
        self.is_closed_by_clock = False
        self.table = Table(steps, (epoch,) * len(steps), as_unix_times(times), {})
        #: When its last row was recorded, by the loop's clock.
        self.last_time: float = times[-1]
        self.timing: Timing | None = None
        self._fault: Exception | None = None
        self._deferred_names: list[str] = []
        self._stacked_rows: Sequence[Any] = ()
        self._transfer: Transfer | None = None
        kinds = {*map(type, values)}
        if kinds == {float}:
            self.table.columns["loss"] = Column(values, range(len(values)))
            return
        has_one_layout = kinds == {tuple} and len({*map(itemgetter(0), values)}) == 1
        layout = values[0][0] if has_one_layout else None
        if layout and all(type(row[1]) is Stacked for row in values):
            self._stacked_rows = values
            held: list[Any] = [map(itemgetter(1), values)]
        else:
            self._take_apart(values, layout)
            held = [self.table.columns[name].values for name in self._deferred_names]
        self._transfer = Transfer(held) if held else None

    def _take_apart(self, rows: Sequence[Any], layout: Layout | None) -> None:
        """Fill the table's columns, and note which of them have values to resolve.

        ``layout`` is the one that all the rows share, or None.
        """
        columns = self.table.columns
        if layout is not None:
            columns.update(_transposed(layout, [*map(itemgetter(1), rows)]))
        else:
            columns.update(to_columns(list(map(as_dict, rows))))
        if layout is None or not layout.has_only_numbers:
            kinds = ((name, map(type, column.values)) for name, column in columns.items())
            self._deferred_names = [name for name, types in kinds if not _ON_HOST.issuperset(types)]

    def start_copy(self) -> None:
        if self._transfer is not None:
            self._transfer.start()

    def is_copying(self) -> bool:
        """Return True if the copy that `start_copy` began is known to be unfinished."""
        return self._transfer is not None and self._transfer.is_running()

    @property
    def is_on_device(self) -> bool:
        return self._transfer is not None and self._transfer.has_arrays

    @property
    def is_empty_report(self) -> bool:
        return self.phase == "report" and not self.table.columns

    def fetch(self) -> Exception | None:
        """Complete `table`. If the device fails, return its error, and keep what can be read."""
        transfer, self._transfer = self._transfer, None
        if transfer is None:
            return self._fault
        fetched, self._fault = transfer.finish()
        rows, self._stacked_rows, columns = self._stacked_rows, [], self.table.columns
        if rows and self._fault is None:
            columns.update(
                _transposed(rows[0][0], [fetched[row[1].whole].tolist() for row in rows])
            )
        elif rows:
            self._take_apart(rows, None)
        for name in self._deferred_names:
            columns[name] = self._resolve_column(columns[name], fetched)
            if not columns[name].values:
                del columns[name]
        return self._fault

    def _resolve_column(self, column: Column, fetched: Fetched) -> Column:
        """Return the column with its values on the host, leaving out those that fail."""
        with suppress(Exception):  # the fast path: all are deferred, and none has failed
            return Column([held.resolve(fetched) for held in column.values], column.rows)
        values, rows = [], []
        for row, value in zip(column.rows, column.values):
            try:
                values.append(value.resolve(fetched) if isinstance(value, Deferred) else value)
                rows.append(row)
            except Exception as error:  # unreadable after a fault, or too large to combine
                self._fault = self._fault or error
        return Column(values, column.rows if len(rows) == len(column.rows) else rows)


def _transposed(layout: Layout, rows: list[Any]) -> Iterable[tuple[str, Column]]:
    """Return each name with its column, given rows of values in the layout's order."""
    return zip(layout.names, map(Column, zip(*rows), repeat(range(len(rows)))))
