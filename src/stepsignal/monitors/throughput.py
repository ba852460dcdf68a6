"""The monitor of training's speed."""

from __future__ import annotations

from time import perf_counter
from typing import Callable

from stepsignal.core.monitor import Monitor
from stepsignal.monitors.columns import checked_names, numbers_of
from stepsignal.rows.window import Window
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class Throughput(Monitor):
    """Adds steps per second, and each count in ``names`` per second, to a window's last row.

    It measures training windows. A count is summed over a step's calls of ``add`` and over the
    ranks, unless ``reduce`` says otherwise.

    It also adds ``speed/data_wait``, the share of the time that was spent waiting for data. That is
    known under ``tracker.steps``, Lightning and transformers. Several of these monitors may be in
    one tracker, as when you add one to `defaults`.

    The host may queue steps long before they run, so the speed is measured between two moments at
    which the host has waited for the device. Evaluations and saves are left out. A window gets no
    speed if that time cannot be told, and with slow steps there may be one only every 20 steps. In
    a group, each rank has its own speed. Do not let it trigger a decay or a save, since the ranks
    would disagree.

    Args:
        clock: A function that returns seconds, to use in place of the real clock, such as a
            `FakeDevice`'s.
    """

    def __init__(self, *names: str, clock: Callable[[], float] = perf_counter) -> None:
        checks.function("clock", clock)
        self.reads = self.summed_names = checked_names(self, names)
        self.clock = clock

    def measure(self, tracker: Tracker, window: Window) -> dict[str, float] | None:
        if window.timing is None:
            return None
        steps, seconds, data_seconds = window.timing
        speeds = {"speed/steps_per_second": steps / seconds}
        for name in filter(window.__contains__, self.reads):
            # Scaled up to all steps, since a device loop may give a row only for its last step.
            count = sum(numbers_of(self, window, name).tolist()) * steps / len(window)
            speeds[f"speed/{name}_per_second"] = count / seconds
        if data_seconds is not None:
            speeds["speed/data_wait"] = min(1.0, data_seconds / seconds)
        # An earlier `Throughput`, such as the one in `defaults`, may have added some of these.
        return {name: speed for name, speed in speeds.items() if name not in window}
