"""What the checks need of a framework and its device."""

from __future__ import annotations

from time import perf_counter
from typing import Any, Callable

import numpy as np

from stepsignal.controls import Controls
from stepsignal.tracker import Tracker

Work = Callable[[], Any]
_STEP_SECONDS = 0.002
_WIDTHS = (64, 128, 256, 512, 1024, 2048, 4096)


class CannotRun(Exception):
    """Something that a check needs is missing, which says nothing about the device."""


class Rig:
    framework: str
    device_name: str

    def put(self, array: Any) -> Any:
        """A NumPy array's copy on the device."""
        raise NotImplementedError

    def cell(self, array: Any) -> Any:
        """Likewise, for `overwrite`."""
        return self.put(array)

    def overwrite(self, cell: Any) -> Any:
        """Add 1 in the same memory, without a wait, and return the result."""
        cell += 1
        return cell

    def work(self, width: int) -> Work:
        """A function that queues matrix products, as a step would, and returns a scalar."""
        matrix = self.put(np.full((width, width), 1 / width, np.float32))
        return lambda: (matrix @ matrix @ matrix).mean()

    def long_work(self) -> tuple[Work, float]:
        """Work that the host runs ahead of, however fast the device is, and its seconds."""
        for width in _WIDTHS:
            work = self.work(width)
            pace = min(self.time(work, 5, id) / 5 for _ in range(3))  # the first may compile
            if pace >= _STEP_SECONDS:
                break
        return work, pace

    def time(self, work: Work, steps: int, keep: Callable[[Any], object]) -> float:
        start = perf_counter()
        for _ in range(steps):
            loss = work()
            keep(loss)
        self.wait(loss)
        return perf_counter() - start

    def wait(self, scalar: Any) -> float:
        return float(scalar)

    def seeded(self, seed: int) -> tuple[Controls, Callable[[], Any]]:
        """New controls, and a function that draws a number on the device."""
        raise NotImplementedError

    def record_draws(self, make_tracker: Callable[..., Tracker], seed: int) -> None:
        """Record a random number at each step, as ``loss``."""
        controls, draw = self.seeded(seed)
        with make_tracker(controls=controls) as tracker:
            for _ in tracker.steps():
                tracker.record(loss=draw())
