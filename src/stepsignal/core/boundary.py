"""The point between two steps at which model, optimizer and data position agree."""

from __future__ import annotations

import math
from typing import Callable

from stepsignal.core.phase import Phase


class Boundary:
    """That is usually `record`. A loop that records earlier holds it until it gets there."""

    def __init__(self, training: Phase) -> None:
        self._training = training
        self._held_from: float = math.inf
        self._waiting: list[Callable[[], None]] = []

    def hold(self) -> None:
        """From the next step's record on. Until then nothing has changed."""
        self._held_from = self._training.recorded

    def let_go(self) -> None:
        self._held_from = math.inf

    def then(self, work: Callable[[], None]) -> None:
        if self._training.recorded <= self._held_from:
            work()
        elif work not in self._waiting:
            self._waiting.append(work)

    def reach(self) -> None:
        self.let_go()
        while self._waiting:
            self._waiting.pop(0)()

    def abandon(self) -> None:
        self.let_go()
        self._waiting.clear()
