"""What a value looks like between being recorded and being delivered."""

from __future__ import annotations

from typing import Any, Callable, List, Sequence

Fetch = Callable[[Sequence[Any]], List[Any]]
Start = Callable[[Sequence[Any]], Callable[[], List[Any]]]


class UnsupportedValueError(TypeError):
    """Says what a value is and what to do; the caller adds the value's name."""


class Pending:
    """A private copy of an array that is still on its device.

    Values with the same ``fetch`` are read by one call to it, which returns NumPy arrays.
    ``start`` begins that copy without waiting, and returns the function that completes it.
    """

    __slots__ = ("array", "fetch", "nbytes", "shape", "start")

    def __init__(
        self,
        array: Any,
        shape: Sequence[int],
        nbytes: int,
        fetch: Fetch,
        start: Start | None = None,
    ) -> None:
        self.array = array
        self.shape = shape
        self.nbytes = nbytes
        self.fetch = fetch
        self.start = start


class PendingItem:
    """One step's share of a pending array that has a leading axis of steps."""

    __slots__ = ("index", "whole")

    def __init__(self, whole: Pending, index: int) -> None:
        self.whole = whole
        self.index = index
