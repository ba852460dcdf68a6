"""The bytes of a run file that its writer may cut or replace while they are being read."""

from __future__ import annotations

import io
from typing import Any

from stepsignal.storage.local import patiently

_COMPARED_BYTES = 2**13


class Source(io.RawIOBase):
    """It ends where the file no longer goes on from what was read, so old and new never mix."""

    def __init__(self, path: str) -> None:
        self.name, self.was_rewritten = path, False
        self._file: io.FileIO | None = None
        self._is_pipe = not self._open().seekable()
        self._offset, self._last = 0, b""

    def _open(self) -> io.FileIO:
        if self._file is None:
            self._file = patiently(io.FileIO, self.name)
        return self._file

    def let_go(self) -> None:
        """Until the next read: Windows cannot replace a file that is open."""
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
        file, known = self._open(), len(self._last)
        if self._is_pipe:
            return file.readinto(buffer)
        file.seek(self._offset - known)
        data = file.read(known + len(buffer))
        self.was_rewritten |= not data.startswith(self._last)
        if self.was_rewritten:
            return 0
        size = len(data) - known
        buffer[:size] = data[known:]
        self._offset, self._last = self._offset + size, data[-_COMPARED_BYTES:]
        return size
