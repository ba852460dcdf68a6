"""The monitor of memory."""

from __future__ import annotations

from stepsignal.core.monitor import Monitor
from stepsignal.rows.window import Window
from stepsignal.support.memory import resident_bytes
from stepsignal.tracker import Tracker


class Memory(Monitor):
    """Adds the bytes of memory that this process holds to each training window's last row.

    ``memory/host_bytes`` is its resident set, and ``memory/device_bytes`` comes from the controls.
    """

    def measure(self, tracker: Tracker, window: Window) -> dict[str, int | None]:
        controls = tracker.controls
        return {
            "memory/host_bytes": resident_bytes(),
            "memory/device_bytes": None if controls is None else controls.device_bytes(),
        }
