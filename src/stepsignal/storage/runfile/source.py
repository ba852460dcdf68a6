"""Reads the bytes of a run file that its writer may cut or replace at any time."""

from __future__ import annotations

import io
import os
from typing import Any

from stepsignal.storage.local import retry_while_in_use
from stepsignal.storage.runfile.parts import RemoteSource, is_only_in_parts
from stepsignal.support.paths import is_url, local_or_url

_COMPARED_BYTES = 2**13


def open_source(path: str | os.PathLike[str]) -> Source | RemoteSource:
    """Open a run file: a local one, one at a URL, or the local copy of a bucket's folder."""
    text = local_or_url(path)
    return RemoteSource(text) if is_url(text) or is_only_in_parts(text) else Source(text)


class Source(io.RawIOBase):
    """A stream that ends if the bytes last read have changed, so old and new rows never mix."""

    def __init__(self, path: str) -> None:
        self.name = path
        self.was_rewritten = False
        self._file: io.FileIO | None = None
        self._is_pipe = not self._open().seekable()
        self._offset = 0
        self._last = b""  # the bytes before the offset, which each read compares again

    def _open(self) -> io.FileIO:
        if self._file is None:
            self._file = retry_while_in_use(io.FileIO, self.name)
        return self._file

    def close_until_next_read(self) -> None:
        """Close the file between reads, because Windows cannot replace a file that is open."""
        if not self._is_pipe:
            self._close_file()

    def close(self) -> None:
        self._close_file()
        super().close()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        file = self._open()
        known = len(self._last)
        if self._is_pipe:
            return file.readinto(buffer)
        file.seek(self._offset - known)
        data = file.read(known + len(buffer))
        self.was_rewritten |= not data.startswith(self._last)
        if self.was_rewritten:
            return 0
        size = len(data) - known
        buffer[:size] = data[known:]
        self._offset += size
        self._last = data[-_COMPARED_BYTES:]
        return size
