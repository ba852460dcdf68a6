"""``stepsignal export``."""

from __future__ import annotations

import csv
import json
import pickle
import tempfile
from itertools import islice
from typing import Any

import numpy as np

from stepsignal.storage.runfile.format import encode_value
from stepsignal.storage.runfile.reader import iter_rows

_ROWS_IN_A_PIECE = 200


def export(run: str, output: str, phase: str | None = None) -> None:
    """Write the rows as CSV, with a column for every name."""
    columns, pieces = dict.fromkeys(("step", "epoch", "phase", "time")), 0
    rows = (row for row in iter_rows(run) if phase in (None, row["phase"]))
    # The cells wait on disk until the header is known, and the file is known to be whole.
    with tempfile.TemporaryFile() as spool:
        for piece in iter(lambda: list(islice(rows, _ROWS_IN_A_PIECE)), []):
            for row in piece:
                columns.update(row)
            pickle.dump([[_cell(row.get(name, "")) for name in columns] for row in piece], spool)
            pieces += 1
        spool.seek(0)
        with open(output, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
            writer = csv.writer(file)
            writer.writerow(map(_cell, columns))
            for _ in range(pieces):
                lines = pickle.load(spool)
                writer.writerows(cells + [""] * (len(columns) - len(cells)) for cells in lines)


def _cell(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, np.ndarray):
        return json.dumps(encode_value(value))
    text = str(value).replace("\0", "\\x00")
    runs_as_formula = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@"))
    return f"'{text}" if runs_as_formula else text
