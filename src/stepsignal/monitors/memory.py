"""The monitor of memory."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from stepsignal.core.monitor import Monitor
from stepsignal.rows.window import Window
from stepsignal.support.extras import require
from stepsignal.tracker import Tracker


class Memory(Monitor):
    """Adds the bytes of memory that this process holds to each training window's last row.

    ``memory/host_bytes`` is its resident set, and ``memory/device_bytes`` comes from the controls.
    """

    def __init__(self) -> None:
        if sys.platform != "linux":
            require("psutil", extra="memory")

    def measure(self, tracker: Tracker, window: Window) -> dict[str, int | None]:
        controls = tracker.controls
        return {
            "memory/host_bytes": _resident_bytes(),
            "memory/device_bytes": None if controls is None else controls.device_bytes(),
        }


def _resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return int(psutil.Process().memory_info().rss)
