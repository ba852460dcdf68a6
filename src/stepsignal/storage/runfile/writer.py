"""Appends to a run file so that it holds whole lines, and each training step once."""

from __future__ import annotations

import codecs
import contextlib
import io
import math
import os
import shutil
import stat
from typing import Any, Iterator

from stepsignal.storage import lock
from stepsignal.storage.runfile.format import decode_line
from stepsignal.storage.runfile.reader import RunFileError, is_torn, parse_line
from stepsignal.storage.runfile.settled import SettledRows
from stepsignal.support.errors import logger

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
            self._mend_last_line()
        except BaseException:
            lock.release(self._file)
            raise
        self._inherited = self._size  # the bytes that earlier runs wrote

    def is_in_place(self) -> bool:
        """False once somebody has replaced, removed or cut the file."""
        size = None if self._file.closed else os.fstat(self._file.fileno()).st_size
        return size == self._size and lock.is_at(self._file, self.path)

    def abandon(self) -> None:
        lock.release(self._file)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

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

    def append_steps(self, lines: bytes, first: int, last: int, settled: SettledRows) -> None:
        """Write training rows, in place of any that the file has from step ``first`` on."""
        if first <= self._last_train_step():
            self._supersede(first, settled)
        else:
            self.supersede_repeats(settled)
        self.append(lines)
        self._last_step, self._has_trained = last, True

    def supersede_repeats(self, settled: SettledRows) -> None:
        """A run that resumes at the file's last step may have validated it a second time."""
        if settled and not self._has_trained:
            self._supersede(math.inf, settled)

    def _check_first_line(self) -> None:
        with open(self.path, encoding="utf-8-sig", errors="surrogateescape") as file:
            try:
                any(parse_line(line, self.path, number) for number, line in enumerate(file, 1))
            except RunFileError as error:
                raise RunFileError(
                    f"{error}. This is not a run file, so it is left alone; choose another path"
                ) from None

    def _mend_last_line(self) -> None:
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

    def _supersede(self, step: float, settled: SettledRows) -> None:
        """Move the rows from ``step`` on to the sibling file. They are safe there first."""
        cut, kept, earliest = self._find_cut(step, settled)
        if earliest is not None:
            self._rewrite(cut, kept, earliest)
        self._last_step = None

    def _rewrite(self, cut: int, kept: set[int], step: int) -> None:
        stem, extension = os.path.splitext(self.path)
        sibling, temporary = f"{stem}.superseded{extension}", f"{self.path}.partial"
        try:
            with open(self.path, "rb") as old, open(temporary, "wb") as new:
                while old.tell() < cut:
                    new.write(old.read(min(_BLOCK, cut - old.tell())))
                moved = _sort_tail(old, kept, new, sibling)
                new.flush()
                os.fsync(new.fileno())
            shutil.copymode(self.path, temporary)
            self._replace_with(temporary)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(temporary)
        logger.warning(
            "%s already had step %d: moved %d rows to %s", self.path, step, moved, sibling
        )

    def _find_cut(self, step: float, settled: SettledRows) -> tuple[int, set[int], int | None]:
        """Return where the last good step ends, later lines that stay, and the first that goes."""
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
            stays = offset >= self._inherited or row["time"] in settled
            if row["step"] >= step or (not stays and kind in written_again):
                earliest = row["step"]
                continue
            kept.add(offset)
            if stays:
                written_again.add(kind)
        return 0, kept, earliest

    def _replace_with(self, temporary: str) -> None:
        lock.release(self._file)  # Windows cannot replace an open file
        try:
            os.replace(temporary, self.path)
        finally:
            self._file = lock.open_exclusively(self.path)
            self._size = self._inherited = self._file.seek(0, os.SEEK_END)

    def _lines_backwards(self) -> Iterator[tuple[int, bytes]]:
        end, rest = self._size, b""
        while end:
            start = max(0, end - max(_BLOCK, len(rest)))
            self._file.seek(start)
            block = self._file.read(end - start) + rest
            lines = block.splitlines(keepends=True)
            rest = lines.pop(0) if start else b""
            offset = start + len(block)
            for line in reversed(lines):
                offset -= len(line)
                yield offset, line
            end = start


def _sort_tail(old: io.BufferedReader, kept: set[int], new: io.BufferedWriter, sibling: str) -> int:
    """Copy the rest of ``old`` to ``new`` or to the sibling, and count the lines moved."""
    moved, offset = 0, old.tell()
    with io.FileIO(sibling, "a+") as archive:
        size = archive.seek(0, os.SEEK_END)
        archive.seek(max(0, size - 1))
        pending = bytearray(b"" if archive.read(1) in (b"", b"\n") else b"\n")
        for line in old:
            if offset in kept:
                new.write(line)
            elif line.strip():
                pending += (
                    line[len(codecs.BOM_UTF8) :] if line.startswith(codecs.BOM_UTF8) else line
                )
                moved += 1
            offset += len(line)
            if len(pending) > _BLOCK:
                _append_whole(archive, bytes(pending), size)
                pending.clear()
        _append_whole(archive, bytes(pending), size)
        os.fsync(archive.fileno())
    return moved


def _append_whole(file: io.FileIO, data: bytes, size_on_failure: int) -> None:
    try:
        written = file.write(data)
        while written < len(data):
            written += file.write(data[written:])
    except BaseException:
        file.truncate(size_on_failure)
        raise


def _row_or_none(line: bytes) -> dict[str, Any] | None:
    try:
        return decode_line(line)
    except ValueError:
        return None
