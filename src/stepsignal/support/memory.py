"""Allocates large blocks of host memory."""

from __future__ import annotations

import mmap
from typing import Any

import numpy as np


class NoRoomError(MemoryError):
    """A copy of a model's state must not be made, so the state has to be written where it is."""


def shared_block(size: int) -> Any:
    """Return a new array of bytes, in memory that a forked process shares and does not copy.

    Ordinary memory would be duplicated at each save while a loader's forked workers are alive.
    """
    try:
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)
    except OSError as error:
        raise NoRoomError(f"{size} bytes cannot be allocated: {error}") from None
