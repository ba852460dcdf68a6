"""A file that grows at a URL, where nothing can be appended to. See docs/formats.md.

Its lines are stored as numbered *parts* in the folder ``<name>.parts``, and never change. An index
says which parts make up the file, so a reader needs no listing, and writing the index commits them.
"""

from __future__ import annotations

import io
import json
import os
import shutil
import warnings
from collections import deque
from itertools import groupby
from typing import Any, Iterator, Sequence

from stepsignal.storage.local import sync
from stepsignal.storage.remote import store

SUFFIX = ".parts"
INDEX = "index.json"
_VERSION = 1
#: A part has no more than this, unless one line is longer.
PART_BYTES = 4 * 2**20
_PARTS_AT_ONCE = 16
_MOST_PARTS = 10**8


def part_url(url: str, number: int, series: str) -> str:
    return f"{url}{SUFFIX}/{number:08}-{series}.part"


def write_index(url: str, series: Sequence[str]) -> None:
    """Commit the parts, given the series of each. A series ends when the file is cut or closed."""
    counts = [[name, sum(1 for _ in parts)] for name, parts in groupby(series)]
    content = json.dumps({"version": _VERSION, "series": counts})
    store.write(f"{url}{SUFFIX}/{INDEX}", content.encode())


def read_index(url: str) -> list[str] | None:
    """Return the series of each part, or None if the file is not stored in parts."""
    index_url = f"{url}{SUFFIX}/{INDEX}"
    content = store.read(index_url)
    if content is None:
        return None
    try:
        index = json.loads(content)
        counts = index["series"]
        is_sound = all(name.isalnum() and 0 <= count < _MOST_PARTS for name, count in counts)
        if index["version"] == _VERSION and is_sound:
            return [name for name, count in counts for _ in range(count)]
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ValueError(f"{index_url} is damaged, or is of a later release of stepsignal")


def read_parts(url: str, series: Sequence[str], first: int = 0) -> Iterator[bytes | None]:
    """Yield the parts from number ``first`` on, with None for one that is missing."""
    for start in range(first, len(series), _PARTS_AT_ONCE):
        numbers = range(start, min(start + _PARTS_AT_ONCE, len(series)))
        yield from store.read_many([part_url(url, number, series[number]) for number in numbers])


def is_only_in_parts(path: str) -> bool:
    """Return whether a local run file has only parts, as in a folder downloaded from a bucket."""
    return os.path.isfile(os.path.join(path + SUFFIX, INDEX)) and not os.path.lexists(path)


def join_parts(path: str) -> None:
    """Make such a run file whole, so that it can be continued."""
    with RemoteSource(path) as source, open(f"{path}.partial", "wb") as file:
        shutil.copyfileobj(source, file)
    sync(f"{path}.partial")
    os.replace(f"{path}.partial", path)


def warn_of_missing_part(url: str) -> None:
    warnings.warn(
        f"{url} lacks some rows, because files in its folder {SUFFIX} were deleted", stacklevel=2
    )


class RemoteSource(io.RawIOBase):
    """Reads a run file at a URL as `Source` reads a local one. It may be in parts, or be whole."""

    def __init__(self, url: str) -> None:
        self.name = url
        self.was_rewritten = False
        self._series = read_index(url)
        self._size = store.size_of(url) if self._series is None else None
        if self._series is None and self._size is None:
            store.check_bucket(url)
            raise FileNotFoundError(2, "No such file or directory", url)
        self._pieces = self._read_pieces()
        self._unread: deque[memoryview] = deque()

    def close_until_next_read(self) -> None:
        pass

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._unread.pop() if self._unread else memoryview(next(self._pieces, b""))
        size = min(len(piece), len(buffer))
        buffer[:size] = piece[:size]
        if size < len(piece):
            self._unread.append(piece[size:])
        return size

    def _read_pieces(self) -> Iterator[bytes]:
        """Yield the file's bytes, and b"" whenever it has no more for now."""
        for start in range(0, self._size or 0, PART_BYTES):
            yield store.read(self.name, start, start + PART_BYTES) or b""
        done = 0
        while not self.was_rewritten:
            for part in read_parts(self.name, self._series or (), done):
                if part is not None:
                    yield part
                elif self._has_been_cut(read_index(self.name)):
                    return
                else:
                    warn_of_missing_part(self.name)
            done = len(self._series or ())
            latest = read_index(self.name)
            if not self._has_been_cut(latest) and latest == self._series:
                yield b""
                latest = read_index(self.name)
                self._has_been_cut(latest)
            self._series = latest

    def _has_been_cut(self, latest: list[str] | None) -> bool:
        """Note whether an index no longer begins with the parts that are being read."""
        known = self._series
        self.was_rewritten |= (latest if known is None else (latest or [])[: len(known)]) != known
        return self.was_rewritten
