"""``stepsignal export``."""

from __future__ import annotations

import csv
import json
from itertools import islice
from typing import Any, Iterator

import numpy as np

from stepsignal.storage.runfile.format import encode_value
from stepsignal.storage.runfile.reader import iter_rows


def export(run: str, output: str, phase: str | None = None) -> None:
    """Write the rows as CSV, with a column for every name."""
    columns, count = dict.fromkeys(("step", "epoch", "phase", "time")), 0
    for row in _rows(
        run, phase
    ):  # a first pass, so that damage is found before anything is written
        columns.update(row)
        count += 1
    with open(output, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        for row in islice(_rows(run, phase), count):  # the run may have grown since
            writer.writerow([_cell(row.get(name, "")) for name in columns])


def _rows(run: str, phase: str | None) -> Iterator[dict[str, Any]]:
    return (row for row in iter_rows(run) if phase in (None, row["phase"]))


def _cell(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, np.ndarray):
        return json.dumps(encode_value(value))
    text = str(value).replace("\0", "\\x00")
    runs_as_formula = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@"))
    return f"'{text}" if runs_as_formula else text
