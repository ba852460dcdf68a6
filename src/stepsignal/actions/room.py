"""Finds room on the disk for one save."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence, TypeVar

from stepsignal.storage.snapshots.request import Request
from stepsignal.storage.snapshots.saver import Saver
from stepsignal.storage.snapshots.space import write_with_room

_Result = TypeVar("_Result")


class Commit(NamedTuple):
    """What rank 0 needs to commit a snapshot."""

    saver: Saver
    request: Request
    #: The savers of the run's other templates.
    others: Sequence[Saver]

    def make_room(self) -> bool:
        """Prune early, at the snapshot's own template if possible. Return whether that worked."""
        has_pruned = self.saver.make_room(self.request)
        return has_pruned or any(one.make_room(self.request, is_own=False) for one in self.others)


class Room(NamedTuple):
    """The arguments of `write_with_room`, for all that one rank writes of a snapshot."""

    staging: str
    make_room: Callable[[], bool] | None
    needed_bytes: Callable[[], int | None]

    def write(self, write: Callable[[], _Result]) -> _Result:
        return write_with_room(write, *self)
