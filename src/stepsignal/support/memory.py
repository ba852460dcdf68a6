"""Allocates large blocks of host memory, and tells how much this process holds."""

from __future__ import annotations

import mmap
import os
import sys
from pathlib import Path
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


def resident_bytes() -> int:
    """Return the size of this process's resident set."""
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return int(psutil.Process().memory_info().rss)
