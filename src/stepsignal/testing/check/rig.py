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
    """The operations that the checks run on a device. Each framework has a subclass."""

    framework: str
    device_name: str

    def put(self, array: Any) -> Any:
        """Return a copy of a NumPy array on the device."""
        raise NotImplementedError

    def variable(self, array: Any) -> Any:
        """Return a copy of a NumPy array on the device that `overwrite` can change."""
        return self.put(array)

    def overwrite(self, variable: Any) -> Any:
        """Add 1 in place, without waiting for the device, and return the result."""
        variable += 1
        return variable

    def work(self, width: int) -> Work:
        """Return a function that queues matrix products, as a step would, and gives a scalar."""
        matrix = self.put(np.full((width, width), 1 / width, np.float32))
        return lambda: (matrix @ matrix @ matrix).mean()

    def long_work(self) -> tuple[Work, float]:
        """Return work so slow on this device that the host runs ahead, and its seconds per call."""
        for width in _WIDTHS:
            work = self.work(width)
            seconds = min(self.time(work, 5, id) / 5 for _ in range(3))  # the first try may compile
            if seconds >= _STEP_SECONDS:
                break
        return work, seconds

    def time(self, work: Work, steps: int, on_loss: Callable[[Any], object]) -> float:
        """Return the seconds that the device needs for the steps, with ``on_loss`` after each."""
        start = perf_counter()
        for _ in range(steps):
            loss = work()
            on_loss(loss)
        self.wait(loss)
        return perf_counter() - start

    def wait(self, scalar: Any) -> float:
        return float(scalar)

    def seeded(self, seed: int) -> tuple[Controls, Callable[[], Any]]:
        """Seed the device. Return new controls, and a function that draws a number on it."""
        raise NotImplementedError

    def record_draws(self, make_tracker: Callable[..., Tracker], seed: int) -> None:
        """Record a random number at each step, as ``loss``."""
        controls, draw = self.seeded(seed)
        with make_tracker(controls=controls) as tracker:
            for _ in tracker.steps():
                tracker.record(loss=draw())
