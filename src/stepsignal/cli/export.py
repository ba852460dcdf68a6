"""``stepsignal export``: converts a run file to CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import json
import pickle
import re
import tempfile
from itertools import islice
from typing import Any, Iterable

import numpy as np

from stepsignal.sinks.text import printable
from stepsignal.storage.runfile.format import encode_value
from stepsignal.storage.runfile.reader import iter_rows

_ROWS_IN_A_PIECE = 200
# The characters to escape. Tabs and line ends are not among them, and neither are the joiners and
# spaces that some languages are written with.
_CONTROL_CODE = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
# Text that a spreadsheet would run as a formula, and that therefore gets a quote in front. It also
# matches if it already starts with quotes, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*([\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20])")


def export(run: str, output: str, phase: str | None = None) -> None:
    """Write the rows as CSV, with a column for every name."""
    columns = dict.fromkeys(("step", "epoch", "phase", "time"))
    pieces = 0
    rows = (row for row in iter_rows(run) if phase in (None, row["phase"]))
    # The cells wait in a temporary file until the whole run has been read. Only then is the header
    # known, and a damaged run file fails before the output is touched.
    with tempfile.TemporaryFile() as spool:
        for piece in iter(lambda: list(islice(rows, _ROWS_IN_A_PIECE)), []):
            for row in piece:
                columns.update(row)
            pickle.dump([[_cell(row.get(name, "")) for name in columns] for row in piece], spool)
            pieces += 1
        spool.seek(0)
        with open(output, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(_header(columns))
            for _ in range(pieces):
                lines = pickle.load(spool)
                writer.writerows(cells + [""] * (len(columns) - len(cells)) for cells in lines)


def _header(names: Iterable[str]) -> list[str]:
    """Return a distinct header cell for each name."""
    cells: dict[str, None] = {}
    for cell in map(_cell, names):
        while cell in cells:  # one name may spell out the escape of another's control code
            cell += "_"
        cells[cell] = None
    return list(cells)


def _cell(value: Any) -> Any:
    """Return a number as it is, an array as JSON, and anything else as escaped text."""
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, np.ndarray):
        return json.dumps(encode_value(value))
    text = _CONTROL_CODE.sub(lambda code: printable(code.group()), str(value))
    return f"'{text}" if _FORMULA.match(text) else text
