"""Reads a run file, also while it is being written or after an editor has saved it."""

from __future__ import annotations

import codecs
import os
from typing import Any, Iterator, TextIO, Union

from stepsignal.rows.table import Table, to_columns
from stepsignal.rows.window import ROW_PHASES, Window
from stepsignal.storage.runfile.format import LINE_START, decode_line
from stepsignal.support import checks

PathLike = Union[str, "os.PathLike[str]"]


class RunFileError(ValueError):
    """A file is damaged, or is not a run file."""


def read_run(path: PathLike, phase: str = "train") -> Window:
    """Return a run file's rows of one phase: "train", "eval", "predict" or "report"."""
    checks.one_of("phase", phase, ROW_PHASES)
    steps, epochs, times, values = [], [], [], []
    for row in iter_rows(path):
        if row.pop("phase") == phase:
            steps.append(row.pop("step"))
            epochs.append(row.pop("epoch"))
            times.append(row.pop("time"))
            values.append(row)
    return Window(phase, Table(steps, epochs, times, to_columns(values)))


def open_run(path: PathLike) -> TextIO:
    with open(path, "rb") as raw:
        utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    if utf16:
        return open(path, encoding="utf-16", errors="replace")
    return open(path, encoding="utf-8-sig", errors="surrogateescape")


def iter_rows(path: PathLike) -> Iterator[dict[str, Any]]:
    with open_run(path) as file:
        for number, line in enumerate(file, 1):
            row = parse_line(line, path, number)
            if row is not None:
                yield row


def parse_line(line: str, path: PathLike, number: int) -> dict[str, Any] | None:
    """Return the line's row; None for a blank line, or a last one that is not whole yet."""
    if not line.strip():
        return None
    try:
        line.encode()  # refuses the bytes that were not UTF-8
        return decode_line(line)
    except UnicodeError:
        problem = "not UTF-8 text"
    except ValueError as error:
        problem = str(error)
    if is_torn(line.encode(errors="replace")):
        return None
    raise RunFileError(f"{os.fspath(path)}, line {number}: {problem}")


def is_torn(line: bytes) -> bool:
    """Whether a line that does not parse is the start of a row whose write was cut off."""
    written = line.rstrip(b"\0")  # some file systems show unwritten blocks as zeros
    return not line.endswith(b"\n") and LINE_START.startswith(written[: len(LINE_START)])
