"""The point between two steps at which model, optimizer and data position agree."""

from __future__ import annotations

from typing import Callable


class Boundary:
    """That is usually `record`. A loop that records earlier sets ``held`` until it gets there."""

    def __init__(self) -> None:
        self.held = False
        self._waiting: list[Callable[[], None]] = []

    def then(self, work: Callable[[], None]) -> None:
        if not self.held:
            work()
        elif work not in self._waiting:
            self._waiting.append(work)

    def reach(self) -> None:
        self.held = False
        while self._waiting:
            self._waiting.pop(0)()

    def abandon(self) -> None:
        self.held = False
        self._waiting.clear()
