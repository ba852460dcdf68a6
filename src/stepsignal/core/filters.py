"""Lets an adapter keep values out of a step."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Callable

from stepsignal.support.part import Part


class AdditionFilter(Part):
    """A trainer may run the user's step code for something that is no step, such as a dry run."""

    def __init__(self) -> None:
        #: If there is one, it returns a true value whenever `add` and `discard` must do nothing.
        self.condition: Callable[[], object] | None = None

    def ignore_while(self, condition: Callable[[], object], undo: ExitStack) -> None:
        """Until ``undo`` is closed, ignore `add` and `discard` whenever the condition holds."""
        undo.callback(setattr, self, "condition", self.condition)
        self.condition = condition
