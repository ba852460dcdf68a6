"""A few numbers in memory that any process of this user can map."""

from __future__ import annotations

import os
import warnings
import weakref
from contextlib import suppress
from typing import Any

from stepsignal.progress.shared_memory import new_shared_memory, shared_memory_at

_SIZE = 64
#: A page ends in a random token, because its path under /proc may later name another file.
_TOKEN = slice(48, _SIZE)


class _Mapping:
    """A page's memory in this process. Its descriptors are closed when it is collected."""

    def __init__(self, address: str | None = None) -> None:
        if address is None:
            self.address, self.memory = new_shared_memory(_SIZE, self)
        else:
            self.address, self.memory = address, shared_memory_at(address, _SIZE)


#: By token. Copies within a process share a mapping, which keeps its address valid for them all.
_mappings: weakref.WeakValueDictionary[bytes, _Mapping] = weakref.WeakValueDictionary()


class SharedPage:
    """Numbers that a pickled copy shares with its original.

    Each is an aligned word, which a processor reads and writes whole. The arguments are for
    unpickling; the pickles of release 0.2 have a third, which is ignored.
    """

    def __init__(self, address: str | None = None, content: bytes = bytes(_SIZE), *_: int) -> None:
        mapping = None if address is None else _attach(address, content[_TOKEN])
        if mapping is None:
            mapping = _Mapping()
            mapping.memory[:] = content
            mapping.memory[_TOKEN] = os.urandom(_SIZE - _TOKEN.start)
        self._mapping = _mappings[mapping.memory[_TOKEN]] = mapping
        page = memoryview(mapping.memory)
        self.integers, self.floats = page.cast("q"), page.cast("d")

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedPage, (self._mapping.address, self.integers.tobytes())


def _attach(address: str, token: bytes) -> _Mapping | None:
    """Return the memory of a pickled page, or warn and return None if it cannot be reached."""
    with suppress(OSError):
        mapping = _mappings.get(token) or _Mapping(address)
        if mapping.memory[_TOKEN] == token:
            return mapping
    warnings.warn(
        "this LiveProgress keeps the values that it was sent with: "
        "its original is gone, or is on another machine",
        stacklevel=2,
    )
    return None
