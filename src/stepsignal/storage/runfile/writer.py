"""Appends to a run file so that it holds whole lines, and each training step once."""

from __future__ import annotations

import io
import math
import os
import stat
from typing import Any, Iterator

from stepsignal.storage import lock
from stepsignal.storage.local import append_whole, sync_file
from stepsignal.storage.runfile import cutting, parts
from stepsignal.storage.runfile.final_rows import FinalRows
from stepsignal.storage.runfile.format import decode_line, superseded_path
from stepsignal.storage.runfile.locking import open_when_free
from stepsignal.storage.runfile.reader import (
    RunFileError,
    as_text,
    is_torn,
    line_too_long,
    parse_line,
)
from stepsignal.support import limits
from stepsignal.support.errors import logger, naming_path

_BLOCK = 2**16


class RunWriter:
    """Writes the local file ``path``. Messages call it ``name``, if it stands for one at a URL."""

    def __init__(self, path: str, name: str | None = None) -> None:
        if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
            raise RunFileError(f"{path} is not a regular file; give the path of a run file")
        self.path = os.path.realpath(path)
        self._name = name or self.path
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        for file in filter(parts.is_only_in_parts, (self.path, superseded_path(self.path))):
            parts.join_parts(file)
        self._file = open_when_free(self.path)
        self._last_step: int | None = None
        self._has_trained = False
        try:
            cutting.finish_cut(self._file, self.path)
            self._size = self._file.seek(0, os.SEEK_END)
            self._check_first_line()
            self._repair_last_line()
        except BaseException:
            lock.release(self._file)
            raise
        self._inherited = self._size  # the bytes that earlier runs wrote

    def is_in_place(self) -> bool:
        """Return False once another program has replaced, removed or cut the file."""
        size = None if self._file.closed else self._file.seek(0, os.SEEK_END)
        return size == self._size and lock.is_at(self._file, self.path)

    def abandon(self) -> None:
        """Close the file without syncing it."""
        lock.release(self._file)

    def sync(self) -> None:
        with naming_path(self.path):
            sync_file(self._file.fileno())

    def close(self) -> None:
        try:
            if not self._file.closed:
                self.sync()
        finally:
            lock.release(self._file)

    def append(self, lines: bytes) -> None:
        """Write all the lines or none."""
        append_whole(self._file, lines, self._size)
        self._size += len(lines)

    def append_steps(self, lines: bytes, first: int, last: int, final_rows: FinalRows) -> None:
        """Write training rows, in place of any that the file has from step ``first`` on."""
        if first <= self.last_train_step():
            self._supersede(first, final_rows)
        else:
            self.supersede_repeats(final_rows)
        self.append(lines)
        self._last_step = last
        self._has_trained = True

    def supersede_repeats(self, final_rows: FinalRows) -> None:
        """Move away the older copies of rows that this run has written again.

        A run that resumes at the file's last step may have validated that step a second time.
        """
        if final_rows and not self._has_trained:
            self._supersede(math.inf, final_rows)

    def _view_from(self, offset: int) -> io.FileIO:
        """Return a reader at ``offset`` that shares the locked descriptor.

        Where locks are mandatory, as on SMB mounts, no other descriptor can read the file.
        """
        file = io.FileIO(self._file.fileno(), closefd=False)
        file.name = self._name
        file.seek(offset)
        return file

    def _check_first_line(self) -> None:
        """Raise unless the file is empty, or is a run file in UTF-8."""
        with as_text(self._view_from(0)) as file:
            try:
                any(parse_line(line, self._name, number) for number, line in enumerate(file, 1))
            except RunFileError as error:
                raise RunFileError(
                    f"{error}. The file is left alone; choose another path"
                ) from None
        if not file.encoding.startswith("utf-8"):
            raise RunFileError(
                f"{self._name} is {file.encoding.upper()} text, and new rows are UTF-8; "
                "save it as UTF-8, or choose another path"
            )

    def _repair_last_line(self) -> None:
        """Cut off a torn last line, or add the line feed that a whole one lacks."""
        offset, line = next(self._lines_backwards(), (0, b"\n"))
        if line.endswith(b"\n"):
            return
        if _row_or_none(line) is None and is_torn(line):
            logger.warning("%s ended in a torn line, which is cut off: %r", self._name, line[:80])
            self._size = self._file.truncate(offset)
        else:
            self.append(b"\n")

    def last_train_step(self) -> int:
        if self._last_step is None:
            rows = (_row_or_none(line) for _, line in self._lines_backwards())
            steps = (row["step"] for row in rows if row and row["phase"] == "train")
            self._last_step = next(steps, 0)
        return self._last_step

    def _supersede(self, step: float, final_rows: FinalRows) -> None:
        """Move the rows from ``step`` on to the sibling file, which is synced before they go."""
        cut, kept, earliest = self._find_cut(step, final_rows)
        self._last_step = None
        if earliest is None:
            return
        try:
            with naming_path(self.path), io.BufferedReader(self._view_from(cut)) as tail:
                moved = cutting.move_tail(self._file, self.path, tail, kept)
        finally:
            size = self._file.seek(0, os.SEEK_END)
            if size != self._size:
                self._size = self._inherited = size
        message = "%s already had step %d: moved %d rows to %s"
        logger.warning(message, self._name, earliest, moved, superseded_path(self._name))

    def _find_cut(self, step: float, final_rows: FinalRows) -> tuple[int, set[int], int | None]:
        """Find the rows to supersede when training is written again from ``step``.

        Return the offset after the last training row that stays, the offsets of later lines that
        stay, and the step of the first row that goes, or None if none does.
        """
        kept: set[int] = set()
        written_again = set()
        earliest = None
        for offset, line in self._lines_backwards():
            row = _row_or_none(line)
            if row is None:
                continue
            if row["phase"] == "train" and row["step"] < step:
                return offset + len(line), kept, earliest
            kind = (row["step"], row["phase"], frozenset(row))
            stays = offset >= self._inherited or row["time"] in final_rows
            if row["step"] >= step or (not stays and kind in written_again):
                earliest = row["step"]
                continue
            kept.add(offset)
            if stays:
                written_again.add(kind)
        return 0, kept, earliest

    def _lines_backwards(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset, from the last to the first."""
        end = self._size
        while end:
            start = self._start_of_line(max(0, end - _BLOCK))
            for line in reversed(self._read(start, end).splitlines(keepends=True)):
                end -= len(line)
                yield end, line
            end = start

    def _start_of_line(self, offset: int) -> int:
        """Return the start of the line that holds ``offset``.

        It searches block by block, so a line past the limit is refused before it fills the memory.
        """
        for end in range(offset, 0, -_BLOCK):
            if offset - end > limits.LINE_BYTES:
                before = (self._read(at, min(at + _BLOCK, end)) for at in range(0, end, _BLOCK))
                raise line_too_long(self._name, 1 + sum(block.count(b"\n") for block in before))
            start = max(0, end - _BLOCK)
            found = self._read(start, end).rfind(b"\n")
            if found >= 0:
                return start + found + 1
        return 0

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _row_or_none(line: bytes) -> dict[str, Any] | None:
    try:
        return decode_line(line)
    except ValueError:
        return None
