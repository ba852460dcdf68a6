"""What the saver and the readers ask of the place where a template's snapshots are kept."""

from __future__ import annotations

from typing import Callable, NamedTuple

from stepsignal.storage.snapshots.folder import ALONE, Folder, Reader
from stepsignal.storage.snapshots.template import Template


class Listing(NamedTuple):
    #: The snapshots whose manifests can be read, newest first.
    folders: list[Folder]
    #: A message for each of the others.
    problems: list[str]


class Storage:
    """The snapshots of one template. Each is there whole, or not at all.

    Anyone may read. The methods from `stage` on need `open`, which only one run at a time can call.
    """

    def __init__(self, template: Template) -> None:
        self.template = template

    def list(self) -> Listing:
        raise NotImplementedError

    def find(self, path: str) -> Folder | None:
        """Return the last snapshot that was saved for ``path``, if its manifest can be read."""
        raise NotImplementedError

    def fetch(self, folder: Folder, reader: Reader = ALONE) -> None:
        """Make a snapshot's files ready to be loaded, or raise `DamagedSnapshotError`."""
        raise NotImplementedError

    def open(self) -> None:
        """Become the only writer, check that a save can work, and clear up after a killed one."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def stage(self, path: str) -> str:
        """Return an empty local folder, for the files of the snapshot that is to be at ``path``."""
        raise NotImplementedError

    def discard(self, path: str) -> None:
        """Delete what has been staged for ``path``."""
        raise NotImplementedError

    def commit(self, path: str, on_displaced: Callable[[str], object] | None = None) -> Folder:
        """Make what has been staged, with its manifest, the snapshot at ``path``.

        The snapshot that is there is deleted afterwards. With ``on_displaced``, it is moved out of
        the way instead, and that function is told where to.
        """
        raise NotImplementedError

    def delete(self, folder: Folder) -> None:
        raise NotImplementedError

    def set_aside(self, folder: Folder, on_moved: Callable[[str], object]) -> None:
        """Move a snapshot to where no reader looks, and tell ``on_moved`` where that is."""
        raise NotImplementedError
