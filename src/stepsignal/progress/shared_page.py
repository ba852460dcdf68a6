"""A few numbers in memory that any process of this user can map."""

from __future__ import annotations

import mmap
import os
import tempfile
import warnings
import weakref
from typing import Any

_SIZE, _TOKEN_SIZE = 64, 16  # a random token ends the page: paths under /proc get used again


class SharedPage:
    """Each number is an aligned word, which a processor reads and writes whole."""

    def __init__(self, address: str | None = None, content: bytes | None = None) -> None:
        content = content or bytes(_SIZE - _TOKEN_SIZE) + os.urandom(_TOKEN_SIZE)
        memory = None if address is None else _attach(address, content)
        if memory is None:
            address, memory = self._create(content)
        self._address, self._memory = address, memory
        self.integers = memoryview(memory).cast("q")
        self.floats = memoryview(memory).cast("d")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedPage, (self._address, self._memory[:])

    def _create(self, content: bytes) -> tuple[str, mmap.mmap]:
        descriptor, path = tempfile.mkstemp(prefix="stepsignal-")
        os.write(descriptor, content)
        address = f"/proc/{os.getpid()}/fd/{descriptor}"
        if os.path.exists(address):
            os.remove(path)  # so that not even a kill leaves it behind
            weakref.finalize(self, os.close, descriptor).atexit = False
        else:
            address = path
            weakref.finalize(self, _remove, descriptor, path, os.getpid())
        return address, mmap.mmap(descriptor, _SIZE)


def _attach(address: str, content: bytes) -> mmap.mmap | None:
    try:
        if os.path.getsize(address) == _SIZE:
            with open(address, "r+b") as file:
                if file.read()[-_TOKEN_SIZE:] == content[-_TOKEN_SIZE:]:
                    return mmap.mmap(file.fileno(), _SIZE)
    except OSError:
        pass
    warnings.warn(
        "this LiveProgress keeps the values that it was sent with: "
        "its original is gone, or is on another machine",
        stacklevel=2,
    )
    return None


def _remove(descriptor: int, path: str, creator: int) -> None:
    os.close(descriptor)
    if os.getpid() == creator:
        try:
            os.remove(path)
        except OSError:  # Windows, while it is mapped
            return
