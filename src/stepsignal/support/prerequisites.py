"""Lets a tracker's state leave its slow work to the snapshot that is being taken.

A state may be stored only once what it refers to is safe, such as the rows of its steps. Whoever
gives the state does that work at once, unless a snapshot collects it for its worker.
"""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Callable, Iterator

#: It may raise an ``OSError``, and may then be called again.
Prerequisite = Callable[[], object]

_collected: ContextVar[list[Prerequisite] | None] = ContextVar("prerequisites", default=None)


@contextmanager
def collecting() -> Iterator[list[Prerequisite]]:
    """Yield a list of what `put_off` gets meanwhile. The caller must call those functions."""
    found: list[Prerequisite] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def put_off(prerequisite: Prerequisite) -> bool:
    """Leave a function to the snapshot that is being taken. Return False if there is none."""
    found = _collected.get()
    if found is not None:
        found.append(prerequisite)
    return found is not None
