"""What the saver and the readers ask of the place where a template's snapshots are kept."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

from stepsignal.storage.snapshots.folder import ALONE, Fingerprints, Folder, Reader
from stepsignal.storage.snapshots.template import Template
from stepsignal.support.prerequisites import Prerequisite


class Listing(NamedTuple):
    #: The snapshots whose manifests can be read, newest first.
    folders: list[Folder]
    #: A message for each of the others.
    problems: list[str]


class Storage:
    """The snapshots of one template. Each is there whole, or not at all."""

    #: Whether changes reach the storage only later, in their order. This object shows them at once.
    commits_later = False

    def __init__(self, template: Template) -> None:
        self.template = template

    # For anyone

    def list(self) -> Listing:
        raise NotImplementedError

    def find(self, path: str) -> Folder | None:
        """Return the last snapshot that was saved for ``path``, if its manifest can be read."""
        raise NotImplementedError

    def find_exact(self, path: str) -> Folder | None:
        """Return the snapshot in the folder ``path``, if any. Raise if its manifest is damaged."""
        raise NotImplementedError

    def names_in(self, folder: str) -> Sequence[str]:
        """Return the names of the snapshots in a folder, whichever template has saved them."""
        raise NotImplementedError

    def fetch(self, folder: Folder, reader: Reader = ALONE) -> None:
        """Make a snapshot's files ready to be loaded, or raise `DamagedSnapshotError`."""
        raise NotImplementedError

    def set_flag(self, path: str, flag: str, is_set: bool) -> None:
        """Add or remove one of the empty files that mark a snapshot."""
        raise NotImplementedError

    # For the one run that writes

    def open(self) -> None:
        """Become the only writer, check that a save can work, and clear up after a killed one."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def is_whole(self, folder: Folder, was_whole: bool) -> bool:
        """Return whether a snapshot can be relied on. ``was_whole`` allows a quicker check."""
        raise NotImplementedError

    def stage(self, path: str) -> str:
        """Return an empty local folder, for the files of the snapshot that is to be at ``path``."""
        raise NotImplementedError

    def discard(self, path: str) -> None:
        """Delete what has been staged for ``path``."""
        raise NotImplementedError

    def commit(
        self,
        path: str,
        prerequisites: Sequence[Prerequisite] = (),
        on_displaced: Callable[[str], object] | None = None,
    ) -> Folder:
        """Make what has been staged, with its manifest, the snapshot at ``path``.

        The prerequisites are called first. The snapshot that is there is deleted afterwards. With
        ``on_displaced``, it is moved out of the way instead, and that function is told where to.
        """
        raise NotImplementedError

    def delete(self, folder: Folder) -> None:
        raise NotImplementedError

    def set_aside(self, folder: Folder, on_moved: Callable[[str], object]) -> None:
        """Move a snapshot to where no reader looks, and tell ``on_moved`` where that is."""
        raise NotImplementedError

    def make_room(self, prune_early: Callable[[], bool]) -> bool:
        """Free space on the disk of the staged folders, and return whether any was freed.

        ``prune_early`` deletes a snapshot that can be spared, and returns whether there was one.
        """
        raise NotImplementedError

    # For the other ranks of a sharded model

    def join(self, staging: str) -> str:
        """Return this rank's folder for the snapshot that rank 0 has staged in ``staging``."""
        return staging

    def add_part(self, path: str, staging: str, files: Fingerprints, rank: int) -> Fingerprints:
        """Hand in what this rank has written, of which it has synced and checksummed ``files``.

        Return those, and any others of its files that rank 0 cannot see.
        """
        return files

    def is_staged(self, staging: str) -> bool:
        """Return whether this rank can see that rank 0 has yet to commit or discard a folder."""
        return False

    def leave(self, path: str, staging: str, is_whole: bool, rank: int) -> None:
        """Clear up after `join`, once the snapshot is whole or has been dropped."""
