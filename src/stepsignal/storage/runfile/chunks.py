"""Decodes many lines at once, by column, where that gives the same result as `decode_line`."""

from __future__ import annotations

import json
from itertools import groupby
from operator import itemgetter
from typing import Any

import orjson

from stepsignal.rows.table import Column, Table, to_columns
from stepsignal.rows.window import ROW_PHASES
from stepsignal.storage.runfile.format import NUMBERS, decode_value

_WIDEST_INTEGER = 2**63


def decode_chunk(lines: list[str]) -> dict[str, Table] | None:
    """Return each phase's rows, or None if anything is unusual and must be read line by line."""
    text = "".join(lines)
    # Older releases of orjson crash on deep nesting, so it is given none.
    is_flat = "[" not in text and text.count("{") == len(lines)
    try:
        text.encode()  # refuses the bytes that were not UTF-8
        rows = list(map(orjson.loads if is_flat else json.loads, lines))
        tables = {phase: to_table(own) for phase, own in by_phase(rows).items()}
        if all(phase in ROW_PHASES and _has_position(table) for phase, table in tables.items()):
            return {phase: _decoded(table, is_flat) for phase, table in tables.items()}
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        pass
    return None


def by_phase(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    for phase, own in groupby(rows, itemgetter("phase")):
        found.setdefault(phase, []).extend(own)
    return found


def to_table(rows: list[dict[str, Any]]) -> Table:
    columns = to_columns(rows)
    del columns["phase"]
    steps, epochs, times = (columns.pop(name).values for name in ("step", "epoch", "time"))
    if not len(steps) == len(epochs) == len(times) == len(rows):
        raise KeyError("a row lacks its step, epoch or time")
    return Table(steps, epochs, times, columns)


def _has_position(table: Table) -> bool:
    """Return whether every row has a valid step, epoch and time."""
    steps, epochs, times, _ = table
    return (
        {*map(type, steps), *map(type, epochs)} == {int}
        and min(min(steps), min(epochs)) >= 0
        and max(max(steps), max(epochs)) < _WIDEST_INTEGER
        and {*map(type, times)} <= {int, float}
        and sum(map(abs, times)) < 1e18
    )


def _decoded(table: Table, is_from_orjson: bool) -> Table:
    columns = {}
    for name, (values, rows) in table.columns.items():
        numbers = values
        if not NUMBERS.issuperset(map(type, values)):
            numbers = [value for value in values if type(value) in NUMBERS]
            values = [decode_value(name, value) for value in values]
        if is_from_orjson and numbers and max(max(numbers), -min(numbers)) >= _WIDEST_INTEGER:
            raise ValueError("orjson may have turned an integer into a float")
        columns[name] = Column(values, rows)
    return table._replace(columns=columns)
