"""What the saver must know of a snapshot. The training thread makes it, and it never changes."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from stepsignal.storage.snapshots.folder import Folder
from stepsignal.support.prerequisites import Prerequisite


class Owner(NamedTuple):
    """The run that saves."""

    run_id: str
    #: Whether it has resumed from release 0.1, so that the snapshots without an id are its own.
    inherits: bool

    def owns(self, folder: Folder) -> bool:
        return self.inherits if folder.run_id is None else folder.run_id == self.run_id


class Request(NamedTuple):
    path: str
    #: The step and the epoch.
    position: tuple[int, int]
    owner: Owner
    scores: Mapping[str, float]
    #: The manifest's other fields, as JSON text, which the loop cannot change afterwards.
    fields: str
    #: The contents of the files with each rank's own state, by name.
    rank_files: Mapping[str, bytes]
    #: What makes safe the things that the tracker's state refers to, such as the run file's rows.
    prerequisites: tuple[Prerequisite, ...]
    #: Whether the model is still as a `Resume` has loaded it.
    is_as_resumed: bool
    #: False if the weights may yet turn out to be ruined, so that no older snapshot may go.
    may_prune: bool
