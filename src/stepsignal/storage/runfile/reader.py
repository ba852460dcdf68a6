"""Reads a run file, also while it is being written or after an editor has saved it."""

from __future__ import annotations

import io
import json
import os
from typing import Any, Iterator, TextIO, Union

from stepsignal.rows.table import Table
from stepsignal.storage.runfile.chunks import by_phase, decode_chunk, to_table
from stepsignal.storage.runfile.format import LINE_START, decode_line
from stepsignal.storage.runfile.source import open_source
from stepsignal.support import limits

PathLike = Union[str, "os.PathLike[str]"]

_CHUNK_CHARACTERS = 2**17


class RunFileError(ValueError):
    """A file is damaged, or is not a run file."""


class _LimitedLines(io.BufferedReader):
    """A reader that refuses a line as soon as it passes the limit, before it fills the memory."""

    _lines = _length = 0

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        end = data.find(b"\n")
        self._length += len(data) if end < 0 else end
        if self._length > limits.LINE_BYTES:
            raise line_too_long(self.name, self._lines + 1)
        if end >= 0:
            self._lines += data.count(b"\n")
            self._length = len(data) - data.rfind(b"\n") - 1
        return data


def line_too_long(path: PathLike, number: int) -> RunFileError:
    return RunFileError(f"{os.fspath(path)}, line {number}: {limits.TOO_LONG}")


def open_run(path: PathLike) -> TextIO:
    return as_text(open_source(path))


def as_text(source: io.RawIOBase) -> TextIO:
    """Wrap a stream of bytes as text, in the Unicode encoding that its first bytes show."""
    raw = _LimitedLines(source)
    encoding = json.detect_encoding(raw.peek().rstrip(b"\0"))  # zeros at the end are a torn write
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    return io.TextIOWrapper(raw, encoding, errors)


def iter_tables(path: PathLike) -> Iterator[tuple[str, Table]]:
    """Yield the rows as (phase, table) pieces. Only the pieces of one phase are in order."""
    for tables in iter_chunks(path):
        yield from tables.items()


def iter_chunks(path: PathLike) -> Iterator[dict[str, Table]]:
    """Yield stretches of consecutive rows, each as a table for every phase that it has."""
    with open_run(path) as file:
        done = 0
        for lines in iter(lambda: file.readlines(_CHUNK_CHARACTERS), []):
            tables = decode_chunk(lines)
            if tables is None:
                rows = (parse_line(line, path, done + n) for n, line in enumerate(lines, 1))
                found = by_phase([row for row in rows if row is not None])
                tables = {phase: to_table(own) for phase, own in found.items()}
            done += len(lines)
            yield tables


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
    is_only_zeros = number == 1 and not line.strip("\0")  # nothing shows that such a file is ours
    if is_torn(line.encode(errors="replace")) and not is_only_zeros:
        return None
    if number == 1 and '"phase"' not in line:
        problem = f"not a run file, as JsonLines writes them: {problem}"
    raise RunFileError(f"{os.fspath(path)}, line {number}: {problem}")


def is_torn(line: bytes) -> bool:
    """Return whether a line that does not parse is the start of a row whose write was cut off."""
    written = line.rstrip(b"\0")  # some file systems show unwritten blocks as zeros
    return not line.endswith(b"\n") and LINE_START.startswith(written[: len(LINE_START)])
