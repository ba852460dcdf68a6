"""Uploads the lines that a local file has gained, as the parts of a file at a URL."""

from __future__ import annotations

import io
import re
import zlib
from typing import Callable, NamedTuple

from stepsignal.process.identity import new_run_id
from stepsignal.storage.remote import store
from stepsignal.storage.runfile import parts

_PART_NAME = re.compile(r"([0-9]{8})-([0-9a-f]{16})\.part")


class Part(NamedTuple):
    series: str
    #: Where it lies in the local file.
    start: int
    end: int
    checksum: int


class PartWriter:
    """Keeps the file at ``url`` equal to the local file ``path``, which grows and may be cut.

    Its maker must hold the lease. ``check`` raises if that is lost.
    """

    def __init__(self, url: str, path: str, check: Callable[[], object]) -> None:
        self._url, self._path, self._check = url, path, check
        self._series = new_run_id()
        #: The parts that have been uploaded.
        self.parts: list[Part] = []
        #: The series of each part as the store's index has them, or None if there is no index.
        self._indexed = parts.read_index(url)
        #: The URLs of the parts that have been cut off, until they are deleted.
        self._cut_off: list[str] = []
        self._file: io.FileIO | None = None

    def open(self, earlier: list[Part] | None = None, with_old_lines: bool = True) -> None:
        """Download the file, unless the local one has been left with the parts ``earlier``.

        If the file is only ever appended to, it needs none of its old lines.
        """
        if earlier is not None and [part.series for part in earlier] == self._indexed:
            self.parts = earlier
        else:
            with open(self._path, "wb") as file:
                if self._indexed is not None:
                    self._download_parts(file, with_old_lines)
            if self._indexed is None:
                store.download(self._url, self._path)  # somebody may have copied a whole file there
        # The file stays readable through this, even if a cleaner of temporary files removes it.
        self._file = io.FileIO(self._path)
        self._find_leftovers()

    def _download_parts(self, file: io.BufferedWriter, with_old_lines: bool) -> None:
        indexed = self._indexed or []
        contents = parts.read_parts(self._url, indexed) if with_old_lines else [b""] * len(indexed)
        for series, content in zip(indexed, contents):
            if content is None:
                parts.warn_of_missing_part(self._url)
            start = file.tell()
            file.write(content or b"")
            self.parts.append(Part(series, start, file.tell(), zlib.crc32(content or b"")))

    def _find_leftovers(self) -> None:
        """Note the parts that a killed run had not committed, or had yet to delete."""
        listed = map(_PART_NAME.fullmatch, store.list_folder(self._url + parts.SUFFIX)[1])
        indexed = set(enumerate(self._indexed or ()))
        found = {(int(name[1]), name[2]) for name in listed if name}
        self._cut_off = [parts.part_url(self._url, *part) for part in sorted(found - indexed)]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def upload_parts(self) -> None:
        """Upload the whole lines that the file has now. No reader sees them until `commit`."""
        assert self._file is not None
        size = self._file.seek(0, io.SEEK_END)
        while True:
            start = self.parts[-1].end if self.parts else 0
            lines = self._lines_from(start)
            # This check comes second, so that it notices any cut before those lines were read.
            if self._drop_changed_parts():
                continue
            if not lines or start >= size:
                return
            store.write(parts.part_url(self._url, len(self.parts), self._series), lines)
            self.parts.append(Part(self._series, start, start + len(lines), zlib.crc32(lines)))

    def _read(self, start: int, size: int) -> bytes:
        assert self._file is not None
        self._file.seek(start)
        return self._file.read(size)

    def _lines_from(self, start: int) -> bytes:
        size = parts.PART_BYTES
        while True:
            content = self._read(start, size)
            if b"\n" in content or len(content) < size:
                return content[: content.rfind(b"\n") + 1]
            size *= 2

    def _drop_changed_parts(self) -> bool:
        """Forget the last parts if the file no longer has them, and return whether there were any.

        Every row has its time, so a part that is unchanged proves that all before it are.
        """
        count = len(self.parts)
        for number in reversed(range(count)):
            part = self.parts[number]
            if part.start == part.end:
                continue  # it was not downloaded, and so proves nothing
            if zlib.crc32(self._read(part.start, part.end - part.start)) == part.checksum:
                break
            gone = enumerate(self.parts[number:], number)
            self._cut_off += [parts.part_url(self._url, at, one.series) for at, one in gone]
            del self.parts[number:]
            self._series = new_run_id()  # a reader may know the old parts by their names
        return len(self.parts) < count

    def commit(self, even_if_empty: bool = False) -> None:
        series = [part.series for part in self.parts]
        is_new = series != self._indexed and (series or self._indexed or even_if_empty)
        if is_new or self._cut_off:
            self._check()
        if is_new:
            parts.write_index(self._url, series)
            self._indexed = series
        while self._cut_off:
            store.remove(self._cut_off[-1])
            self._cut_off.pop()
