"""Keeps snapshots on a local or mounted file system, where renaming a folder commits it."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, Sequence

from stepsignal.storage.local import RefusedError, retry_while_in_use
from stepsignal.storage.snapshots import renames
from stepsignal.storage.snapshots.folder import (
    ALONE,
    MANIFEST,
    UNPLACED,
    WAITING,
    DamagedSnapshotError,
    Folder,
    Reader,
    current,
    newest_first,
)
from stepsignal.storage.snapshots.renames import PARTIAL, REPLACED, read_or_none, unless_refused
from stepsignal.storage.snapshots.storage import Listing, Storage
from stepsignal.storage.snapshots.template import Template
from stepsignal.storage.snapshots.template_lock import TemplateLock
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown
from stepsignal.support.prerequisites import Prerequisite


class LocalStorage(Storage):
    def __init__(self, template: Template) -> None:
        super().__init__(template)
        self._lock: TemplateLock | None = None
        #: The removals that the system has refused, by path. They are tried again at each commit.
        self._refused: dict[str, Callable[[], None]] = {}

    def list(self) -> Listing:
        template = self.template
        found: dict[str, str] = {}
        # A kill between two renames leaves the only copy under a temporary name.
        for end in (REPLACED, "", WAITING + REPLACED, WAITING):
            found.update({path: path + end for path in template.existing(end)})
        unplaced = filter(renames.is_unplaced, template.existing(PARTIAL))
        found.update({path: path + PARTIAL for path in unplaced})
        folders, problems = [], []
        for path in filter(_was_a_snapshot, sorted(found.values())):
            try:
                folders.append(Folder(path))
            except DamagedSnapshotError as error:
                problems.append(str(error))
        return Listing(newest_first(folders), problems)

    def find(self, path: str) -> Folder | None:
        return read_or_none(current(path))

    def find_exact(self, path: str) -> Folder | None:
        path = current(path)
        is_there = os.path.isfile(os.path.join(path, MANIFEST)) and not renames.is_unplaced(path)
        return Folder(path) if is_there else None

    def names_in(self, folder: str) -> Sequence[str]:
        return sorted(path.parent.name for path in Path(folder).glob(f"*/{MANIFEST}"))

    def fetch(self, folder: Folder, reader: Reader = ALONE) -> None:
        folder.verify(reader)

    def set_flag(self, path: str, flag: str, is_set: bool) -> None:
        folder = self.find(path)
        if folder is not None:
            file = Path(folder.root, flag)
            (file.touch if is_set else file.unlink)()

    def is_whole(self, folder: Folder, was_whole: bool) -> bool:
        if was_whole:
            return folder.sizes_match()
        return all(map(folder.has_file, folder.manifest["files"]))

    def open(self) -> None:
        lock = TemplateLock(self.template)
        try:
            self._check_writing()
            self._clear_leftovers()
        except BaseException:
            lock.release()
            raise
        self._lock = lock

    def _check_writing(self) -> None:
        folder = self.template.folder
        try:
            os.makedirs(folder, exist_ok=True)
            probe = tempfile.mkdtemp(dir=folder)
        except OSError as error:
            message = f"cannot write snapshots to {shown(folder)}: {error.strerror}"
            raise OSError(error.errno, message) from None
        renames.check_renaming(probe)
        path = self.template.fill(0, 0)
        is_taken = renames.is_occupied(path) and not Path(path, MANIFEST).is_file()
        if self.template.is_fixed and is_taken:
            message = f"{shown(path)} exists and is not a snapshot; choose another path"
            raise FileExistsError(message)

    def _clear_leftovers(self) -> None:
        for path in self.template.existing(PARTIAL):
            with unless_refused(path + PARTIAL):
                renames.clear_partial(path)
        for end in ("", WAITING):
            for path in self.template.existing(end + REPLACED):
                with unless_refused(path + end + REPLACED):
                    renames.finish_replacing(path + end)

    def close(self) -> None:
        """Do what the system has refused so far, where possible, and unlock."""
        lock, self._lock = self._lock, None
        assert lock is not None
        try:
            self._retry_refused()
            for path in filter(renames.is_unplaced, self.template.existing(PARTIAL)):
                with unless_refused(path + PARTIAL):
                    renames.clear_partial(path)
            for path in self.template.existing(WAITING):
                with unless_refused(path + WAITING):
                    renames.replace(path + WAITING, path)
        finally:
            lock.release()

    def stage(self, path: str) -> str:
        if os.path.isdir(path + PARTIAL):
            renames.clear_partial(path)
        os.makedirs(path + PARTIAL)
        return path + PARTIAL

    def discard(self, path: str) -> None:
        shutil.rmtree(path + PARTIAL, ignore_errors=True)

    def is_staged(self, staging: str) -> bool:
        return os.path.isdir(staging) and not os.path.exists(os.path.join(staging, UNPLACED))

    def make_room(self, prune_early: Callable[[], bool]) -> bool:
        return prune_early()

    def commit(
        self,
        path: str,
        prerequisites: Sequence[Prerequisite] = (),
        on_displaced: Callable[[str], object] | None = None,
    ) -> Folder:
        """Rename the staged folder. If that fails, it stays where it is, and readers find it."""
        for prerequisite in prerequisites:
            with suppress(OSError):  # the run file's own writer reports its errors
                prerequisite()
        self._retry_refused()
        staging = path + PARTIAL
        try:
            if on_displaced is not None:
                on_displaced(renames.set_aside(current(path), path))
            renames.place(path)
        except OSError as error:
            if not os.path.isdir(staging):
                raise
            Path(staging, UNPLACED).touch()
            message = (
                f"{error.strerror}; the snapshot is whole in {shown(staging)}, where Resume and "
                "load_snapshot find it"
            )
            raise type(error)(error.errno, message, error.filename) from error
        folder = Folder(current(path))
        for saved in (folder.path, path + WAITING):
            self._refused.pop(saved, None)
        return folder

    def delete(self, folder: Folder) -> None:
        self._attempt(folder.path, partial(self._delete, folder.path, folder.run_id))

    def _delete(self, path: str, run_id: str | None) -> None:
        """Remove the snapshot at ``path``, if it is still one of that run.

        Nothing behind a link is touched, except that the template's own folder may be a link.
        """
        folder = read_or_none(path)
        root = self.template.folder
        unlinked = os.path.join(os.path.realpath(root), os.path.relpath(path, root))
        is_direct = os.path.realpath(os.path.dirname(path)) == os.path.dirname(unlinked)
        if folder is not None and is_direct and folder.run_id == run_id:
            retry_while_in_use(folder.remove, once=True)

    def set_aside(self, folder: Folder, on_moved: Callable[[str], object]) -> None:
        def move() -> None:
            if os.path.exists(folder.path):
                on_moved(renames.set_aside(folder.path, folder.path))

        self._attempt(folder.path, move)

    def _attempt(self, path: str, action: Callable[[], None]) -> None:
        """Remove or move a snapshot by ``action``. If it is in use, keep that for later."""
        try:
            action()
        except RefusedError as error:
            if path not in self._refused:
                logger.warning("%s cannot be taken away yet, and stays: %s", shown(path), error)
            self._refused[path] = action
        else:
            self._refused.pop(path, None)

    def _retry_refused(self) -> None:
        for path, action in self._refused.copy().items():
            self._attempt(path, action)


def _was_a_snapshot(path: str) -> bool:
    names = os.listdir(path) if os.path.isdir(path) else ()
    return any(name == MANIFEST or name.partition(".")[0] == "model" for name in names)
