"""Appends to a run file so that it holds whole lines, and each training step once."""

from __future__ import annotations

import codecs
import contextlib
import io
import math
import os
import shutil
import stat
from typing import Any, BinaryIO, Iterator

from stepsignal.storage import lock
from stepsignal.storage.local import RefusedError, retry_while_in_use, sync_file
from stepsignal.storage.runfile.final_rows import FinalRows
from stepsignal.storage.runfile.format import decode_line, superseded_path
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
    def __init__(self, path: str) -> None:
        if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
            raise RunFileError(f"{path} is not a regular file; give the path of a run file")
        self.path = os.path.realpath(path)
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self._file = lock.open_exclusively(self.path)
        self._last_step: int | None = None
        self._has_trained = False
        try:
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
        _append_whole(self._file, lines, self._size)
        self._size += len(lines)

    def append_steps(self, lines: bytes, first: int, last: int, final_rows: FinalRows) -> None:
        """Write training rows, in place of any that the file has from step ``first`` on."""
        if first <= self._last_train_step():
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
        file.name = self.path
        file.seek(offset)
        return file

    def _check_first_line(self) -> None:
        """Raise unless the file is empty, or is a run file in UTF-8."""
        with as_text(self._view_from(0)) as file:
            try:
                any(parse_line(line, self.path, number) for number, line in enumerate(file, 1))
            except RunFileError as error:
                raise RunFileError(
                    f"{error}. The file is left alone; choose another path"
                ) from None
        if not file.encoding.startswith("utf-8"):
            raise RunFileError(
                f"{self.path} is {file.encoding.upper()} text, and new rows are UTF-8; "
                "save it as UTF-8, or choose another path"
            )

    def _repair_last_line(self) -> None:
        """Cut off a torn last line, or add the line feed that a whole one lacks."""
        offset, line = next(self._lines_backwards(), (0, b"\n"))
        if line.endswith(b"\n"):
            return
        if _row_or_none(line) is None and is_torn(line):
            logger.warning("%s ended in a torn line, which is cut off: %r", self.path, line[:80])
            self._size = self._file.truncate(offset)
        else:
            self.append(b"\n")

    def _last_train_step(self) -> int:
        if self._last_step is None:
            rows = (_row_or_none(line) for _, line in self._lines_backwards())
            steps = (row["step"] for row in rows if row and row["phase"] == "train")
            self._last_step = next(steps, 0)
        return self._last_step

    def _supersede(self, step: float, final_rows: FinalRows) -> None:
        """Move the rows from ``step`` on to the sibling file, which is synced before they go."""
        cut, kept, earliest = self._find_cut(step, final_rows)
        if earliest is not None:
            with naming_path(self.path):
                self._rewrite(cut, kept, earliest)
        self._last_step = None

    def _rewrite(self, cut: int, kept: set[int], step: int) -> None:
        """Move the lines after ``cut`` to the sibling file, except those at offsets ``kept``."""
        sibling, temporary = superseded_path(self.path), f"{self.path}.partial"
        with retry_while_in_use(io.FileIO, sibling, "a+") as archive:
            archived = archive.seek(0, os.SEEK_END)
            try:
                with io.BufferedReader(self._view_from(0)) as old, open(temporary, "wb") as new:
                    while old.tell() < cut:
                        new.write(old.read(min(_BLOCK, cut - old.tell())))
                    moved = _split_tail(old, kept, new, archive)
                    new.flush()
                    sync_file(new.fileno())
                shutil.copymode(self.path, temporary)
                self._replace_with(temporary, cut)
            except RefusedError:
                if self.is_in_place():
                    archive.truncate(archived)  # the next try moves the rows again
                raise
            finally:
                with contextlib.suppress(OSError):
                    os.remove(temporary)
        logger.warning(
            "%s already had step %d: moved %d rows to %s", self.path, step, moved, sibling
        )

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

    def _replace_with(self, temporary: str, cut: int) -> None:
        """Give the run file the content of ``temporary``, which is the same up to byte ``cut``."""
        try:
            retry_while_in_use(self._swap, temporary)
        except RefusedError as error:
            if self._file.closed:
                raise
            self._cut_in_place(temporary, cut)
            logger.warning("%s could not be replaced, so it was cut in place: %s", self.path, error)
        self._size = self._inherited = self._file.seek(0, os.SEEK_END)

    def _swap(self, temporary: str) -> None:
        lock.release(self._file)  # Windows cannot replace an open file
        try:
            os.replace(temporary, self.path)
        finally:
            self._file = lock.open_exclusively(self.path)

    def _cut_in_place(self, temporary: str, cut: int) -> None:
        with open(temporary, "rb") as new:
            new.seek(cut)
            staying = new.read()
        if self._read(cut, cut + len(staying)) == staying:  # the usual case: a kill loses nothing
            cut, staying = cut + len(staying), b""
        retry_while_in_use(self._file.truncate, cut)
        _append_whole(self._file, staying, cut)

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
                raise line_too_long(self.path, 1 + sum(block.count(b"\n") for block in before))
            start = max(0, end - _BLOCK)
            found = self._read(start, end).rfind(b"\n")
            if found >= 0:
                return start + found + 1
        return 0

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _split_tail(old: BinaryIO, kept: set[int], new: io.BufferedWriter, archive: io.FileIO) -> int:
    """Copy the rest of ``old`` to ``new`` or to the archive, and count the lines moved."""
    moved = 0
    offset = old.tell()
    size = archive.tell()
    archive.seek(max(0, size - 1))
    pending = bytearray(b"" if archive.read(1) in (b"", b"\n") else b"\n")
    for line in old:
        if offset in kept:
            new.write(line)
        elif line.strip():
            pending += line[len(codecs.BOM_UTF8) :] if line.startswith(codecs.BOM_UTF8) else line
            moved += 1
        offset += len(line)
        if len(pending) > _BLOCK:
            _append_whole(archive, bytes(pending), size)
            pending.clear()
    _append_whole(archive, bytes(pending), size)
    sync_file(archive.fileno())
    return moved


def _append_whole(file: io.FileIO, data: bytes, size_on_failure: int) -> None:
    """Append all of ``data``, or cut the file back to ``size_on_failure`` and raise."""
    try:
        written = file.write(data)
        while written < len(data):
            written += file.write(data[written:])
    except BaseException:
        file.truncate(size_on_failure)
        with naming_path(str(file.name)):
            raise


def _row_or_none(line: bytes) -> dict[str, Any] | None:
    try:
        return decode_line(line)
    except ValueError:
        return None
