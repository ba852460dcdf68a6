"""A phase's position within one pass over its data."""

from __future__ import annotations

from stepsignal.core.progress import Phase


class Cursor:
    """Counts the items that are done in this pass.

    Under `Tracker.steps` it is told of each item, and several may make one step. Any other loop is
    taken to use one item for each `record`.
    """

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        #: The number of items in a pass, if that is known.
        self.size: int | None = None
        #: The items that were done at the last step. Any after them were micro-batches.
        self.items_at_last_step = 0
        self.restart(0)

    def restart(self, done: int) -> None:
        """Stand at the beginning of a pass, of which ``done`` items are behind us."""
        self.first_item = done
        #: Whether `Tracker.steps` drives this pass.
        self.is_iterated = False
        self.last_item_drawn = False
        self.phase.pass_began_at = self.phase.recorded
        self.set(done, has_item_in_hand=False)

    def set(self, done: int, has_item_in_hand: bool) -> None:
        """Stand after ``done`` items. An item in hand is finished by the next `record`."""
        self._done, self._recorded_then, self._has_item_in_hand = (
            done,
            self.phase.recorded,
            has_item_in_hand,
        )

    @property
    def batch(self) -> int:
        """The items that are done in this pass."""
        records_since = self.phase.recorded - self._recorded_then
        return self._done + (min(records_since, 1) if self._has_item_in_hand else records_since)

    # These are called by `Tracker.steps`, in this order. Items are numbered from 1.

    def begin_pass(self, done: int, size: int | None) -> None:
        self.restart(done)
        self.size, self.is_iterated, self.items_at_last_step = size, True, done
        self.last_item_drawn = size is not None and done >= size

    def take_item(self, number: int) -> None:
        self.last_item_drawn = number == self.size
        self._done, self._recorded_then, self._has_item_in_hand = (
            number - 1,
            self.phase.recorded,
            True,
        )

    def finish_item(self, number: int) -> bool:
        """Return whether the loop's body has recorded a step for this item."""
        before = self._recorded_then
        self._done, self._recorded_then, self._has_item_in_hand = number, self.phase.recorded, False
        if self._recorded_then == before:
            return False
        self.items_at_last_step = number
        return True

    def finish_pass(self) -> None:
        self.last_item_drawn = True
        self.size = self.items_at_last_step = self.batch
