"""Lets an adapter keep values out of a step."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Callable

from stepsignal.rows.names import Values
from stepsignal.support.part import Part


class AdditionFilter(Part):
    """A trainer may run the user's step code for something that is no step, such as a dry run."""

    def __init__(self) -> None:
        #: If there is one, it returns a true value whenever `add` and `discard` must do nothing.
        self.condition: Callable[[], object] | None = None
        #: If there is one, it is given the values that `add` ignores, already held.
        self.receiver: Callable[[Values], object] | None = None
        #: How often `discard` has dropped a batch, whose values an adapter must then drop too.
        self.discards = 0

    def ignore_while(
        self,
        condition: Callable[[], object],
        undo: ExitStack,
        receiver: Callable[[Values], object] | None = None,
    ) -> None:
        """Until ``undo`` is closed, ignore `add` and `discard` whenever the condition holds."""
        undo.callback(setattr, self, "condition", self.condition)
        undo.callback(setattr, self, "receiver", self.receiver)
        self.condition, self.receiver = condition, receiver
