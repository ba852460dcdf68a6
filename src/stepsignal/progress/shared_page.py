"""A few numbers in memory that any process of this user can map."""

from __future__ import annotations

import os
import warnings
import weakref
from contextlib import suppress
from typing import Any

from stepsignal.support.system import new_shared_memory, shared_memory_at

_SIZE, _TOKEN_SIZE = 64, 16  # a random token ends the page: paths under /proc get used again
_PAGES_TO_A_FILE = 1024
_FILE_SIZE = _SIZE * _PAGES_TO_A_FILE


class _Book:
    """A file of many pages, because a file for each would use up the process's descriptors."""

    def __init__(self, address: str | None = None) -> None:
        self.unused = iter(range(0, _FILE_SIZE, _SIZE))
        if address is None:
            self.address, self.memory = new_shared_memory(_FILE_SIZE, self)
        else:
            self.address, self.memory = address, shared_memory_at(address, _FILE_SIZE)

    def holds(self, offset: int, content: bytes) -> bool:
        return self.memory[offset : offset + _SIZE][-_TOKEN_SIZE:] == content[-_TOKEN_SIZE:]


#: Those that are mapped here, by address; and by its id, the one that this process is filling.
_books: weakref.WeakValueDictionary[str | int, _Book] = weakref.WeakValueDictionary()


class SharedPage:
    """Each number is an aligned word, which a processor reads and writes whole."""

    def __init__(
        self, address: str | None = None, content: bytes | None = None, offset: int = 0
    ) -> None:
        content = content or bytes(_SIZE - _TOKEN_SIZE) + os.urandom(_TOKEN_SIZE)
        book = None if address is None else _attach(address, offset, content)
        self._book, self._offset = _new_page(content) if book is None else (book, offset)
        page = memoryview(self._book.memory)[self._offset : self._offset + _SIZE]
        self.integers, self.floats = page.cast("q"), page.cast("d")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedPage, (self._book.address, self.integers.tobytes(), self._offset)


def _new_page(content: bytes) -> tuple[_Book, int]:
    """None is used twice, since a copy in another process may outlive its original."""
    book = _books.get(os.getpid())
    offset = None if book is None else next(book.unused, None)
    if book is None or offset is None:
        book = _Book()
        offset = next(book.unused)
        _books[os.getpid()] = _books[book.address] = book
    book.memory[offset : offset + _SIZE] = content
    return book, offset


def _attach(address: str, offset: int, content: bytes) -> _Book | None:
    book = _books.get(address)
    if book is not None and book.holds(offset, content):
        return book
    with suppress(OSError):
        book = _books[address] = _Book(address)
        if book.holds(offset, content):
            return book
    warnings.warn(
        "this LiveProgress keeps the values that it was sent with: "
        "its original is gone, or is on another machine",
        stacklevel=2,
    )
    return None
