"""The host memory into which a snapshot's arrays are copied. Each save reuses the last one's."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, Callable, Sequence

import numpy as np

from stepsignal.support.memory import NoRoomError, shared_block

_ALIGNMENT = 64


def _no_limit(held: int) -> float:
    return math.inf


class HostBuffers:
    """One block of memory, which is handed out anew for each save.

    Args:
        limit: Given the bytes that the block has now, returns the most that a copy may take.
    """

    def __init__(self, limit: Callable[[int], float] = _no_limit) -> None:
        self.limit = limit
        #: The bytes that the last copy has asked for, whether or not it got them.
        self.last_request: int | None = None
        self.release()

    def release(self) -> None:
        """Give the memory back to the system."""
        self._block: Any = np.empty(0, np.uint8)
        self._allocate: object = None

    def check_room(self, size: int) -> None:
        """Raise `NoRoomError` unless a copy of so many bytes may be made.

        `take` does this by itself. Call it if the framework allocates the copy.
        """
        self.last_request = size
        if size > self.limit(self._block.size):
            self.release()
            raise NoRoomError(f"a copy of {size} bytes does not fit well within the free memory")

    def take(
        self, sizes: Sequence[int], allocate: Callable[[int], Any] = shared_block
    ) -> list[Any]:
        """Return an array of bytes for each size. Call this once for a save, with all its sizes.

        The arrays lie where those of the last call did. ``allocate`` makes a new block if needed.
        """
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        total = starts[-1]
        self.check_room(total)
        if not (allocate == self._allocate and total <= self._block.size <= 2 * total):
            self.release()  # first, so that there are never two blocks
            self._block, self._allocate = allocate(total), allocate
        return [self._block[start : start + size] for start, size in zip(starts, sizes)]

    def take_like(self, arrays: Sequence[Any]) -> list[Any]:
        """Return an empty NumPy array for each of these, with its shape and its NumPy dtype."""
        sizes = [int(np.prod(array.shape)) * np.dtype(array.dtype).itemsize for array in arrays]
        blocks = self.take(sizes)
        return [np.ndarray(one.shape, one.dtype, block) for one, block in zip(arrays, blocks)]

    def copy(self, arrays: Sequence[Any]) -> list[Any]:
        """Return copies of these NumPy arrays, which must hold no Python objects."""
        copies = self.take_like(arrays)
        for target, source in zip(copies, arrays):
            np.copyto(target, source)
        return copies
