"""Keeps snapshots at a URL.

A snapshot is written into a local folder like any other. Its commit only puts it into the run's
queue of uploads, so that neither the loop nor the next save waits for the network. While this
storage is open, it answers from memory, as if the queue were empty. bucket.py does the uploading.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, Sequence

from stepsignal.process.identity import new_run_id
from stepsignal.storage.remote import scratch, store
from stepsignal.storage.remote.patience import patiently
from stepsignal.storage.remote.uploads import Task, Uploads
from stepsignal.storage.snapshots import downloads
from stepsignal.storage.snapshots.bucket import Bucket, Note, files_below
from stepsignal.storage.snapshots.folder import (
    ALONE,
    MANIFEST,
    DamagedSnapshotError,
    Fingerprints,
    Folder,
    Reader,
    newest_first,
    sync_and_fingerprint,
)
from stepsignal.storage.snapshots.storage import Listing, Storage
from stepsignal.storage.snapshots.template import Template
from stepsignal.support.prerequisites import Prerequisite

_MOST_NEARBY = 100


class _Upload(Task):
    """The upload of a snapshot that this run has staged."""

    def __init__(
        self,
        bucket: Bucket,
        folder: Folder,
        prerequisites: Sequence[Prerequisite],
        on_arrival: Callable[[], object],
    ) -> None:
        super().__init__(self._run, series=bucket, has_score=bool(folder.scores))
        self.folder, self._bucket = folder, bucket
        self._prerequisites, self._on_arrival = prerequisites, on_arrival
        own = [name for name in files_below(folder.root) if name != MANIFEST]
        self.note = Note(folder.path, folder.data, sorted(own))
        #: Whether an earlier snapshot of its path is in the store, or on its way there.
        self.replaces_another = False
        self._done: set[str] = set()
        self._replaced: list[Note] = []

    def _run(self) -> None:
        self._bucket.upload(self.note, self.folder.root, self._done)
        for prerequisite in self._prerequisites:
            try:
                prerequisite()
            except store.StoreError:
                raise
            except OSError:
                pass  # a local file's own writer reports a full disk
        self._bucket.commit(self.folder, self._done, self._replaced)
        self._on_arrival()


class RemoteStorage(Storage):
    """``uploads`` is the queue of a run that saves to a URL. It is needed only to write."""

    commits_later = True

    def __init__(self, template: Template, uploads: Uploads | None = None) -> None:
        super().__init__(template)
        self._bucket, self._queue = Bucket(template), uploads
        #: While it is open, what the store will hold once the queue is empty, by path.
        self._known: dict[str, Folder] | None = None
        self._staged: dict[str, str] = {}
        #: The snapshots that this run has committed and that have a local copy, by its folder.
        self._copies: dict[str, _Upload] = {}

    @property
    def _uploads(self) -> Uploads:
        assert self._queue is not None
        return self._queue

    # For anyone

    def list(self) -> Listing:
        if self._known is not None:
            return Listing(newest_first(self._known.values()), [])
        # At a run's start a failure is most likely a mistake, and so is raised at once.
        return self._read_listing() if self._queue is None else patiently(self._read_listing)

    def _read_listing(self) -> Listing:
        paths = self._bucket.possible_paths()
        folders, problems = [], []
        for path, content in zip(paths, store.read_many([f"{one}/{MANIFEST}" for one in paths])):
            try:
                folders += [] if content is None else [downloads.to_folder(path, content)]
            except DamagedSnapshotError as error:
                problems.append(str(error))
        if not folders:
            store.check_bucket(self.template.folder)
        return Listing(newest_first(folders), problems)

    def find(self, path: str) -> Folder | None:
        if self._known is not None:
            return self._known.get(path)
        with suppress(ValueError):
            return self.find_exact(path)
        return None

    def find_exact(self, path: str) -> Folder | None:
        return downloads.read_folder(path)

    def names_in(self, folder: str) -> Sequence[str]:
        names = store.list_folder(folder)[0][:_MOST_NEARBY]
        manifests = store.read_many([f"{folder}/{name}/{MANIFEST}" for name in names])
        return [name for name, manifest in zip(names, manifests) if manifest is not None]

    def fetch(self, folder: Folder, reader: Reader = ALONE) -> None:
        is_staged_here = folder.root in self._copies
        try:
            downloads.fetch(folder, reader)
            if self._known is None:  # only a resume reads them, and it has a storage of its own
                downloads.fetch_flags(folder)
        except BaseException:
            if not is_staged_here:
                scratch.remove(folder.root)
            raise
        if not is_staged_here:
            downloads.keep_for_now(folder)

    def set_flag(self, path: str, flag: str, is_set: bool) -> None:
        folder = self.find(path)
        if folder is not None and is_set:
            store.write(downloads.url_of(folder, flag), b"")
        elif folder is not None:
            store.remove(downloads.url_of(folder, flag))

    # For the one run that writes

    def open(self) -> None:
        self._bucket.open()
        try:
            self._bucket.clear_leftovers()
            self._known = {folder.path: folder for folder in self._read_listing().folders}
        except BaseException:
            self._bucket.close()
            raise

    def close(self) -> None:
        self._known = None
        self._remove_arrived_copies()
        for staging in (*self._staged.values(), *self._copies):
            scratch.remove(staging)
        self._bucket.close()

    def is_whole(self, folder: Folder, was_whole: bool) -> bool:
        """Check no more than the sizes, so that a snapshot is downloaded only to be loaded."""
        with suppress(store.StoreError):
            return was_whole or self._uploads.failure is not None or downloads.seems_whole(folder)
        return True  # pruning comes after the newest snapshot's upload, so one is whole in any case

    def stage(self, path: str) -> str:
        self.discard(path)
        staging = self._staged[path] = self.join(f"data-{new_run_id()}")
        return staging

    def _remove_arrived_copies(self) -> bool:
        arrived = [root for root, upload in self._copies.items() if upload not in self._uploads]
        for root in arrived:
            del self._copies[root]
            scratch.remove(root, even_if_kept=True)
        return bool(arrived)

    def discard(self, path: str) -> None:
        if path in self._staged:
            scratch.remove(self._staged.pop(path))

    def commit(
        self,
        path: str,
        prerequisites: Sequence[Prerequisite] = (),
        on_displaced: Callable[[str], object] | None = None,
    ) -> Folder:
        assert self._known is not None
        self._remove_arrived_copies()  # here and not in `stage`, for which the loop waits
        staging, old = self._staged.pop(path), self._known.get(path)
        data = os.path.basename(staging)
        manifest = {**json.loads(Path(staging, MANIFEST).read_bytes()), "data": data}
        folder = self._known[path] = Folder(path, json.dumps(manifest).encode(), staging)
        on_arrival = partial(self._uploads.arrivals.append, (data, True))
        upload = _Upload(self._bucket, folder, prerequisites, on_arrival)
        if old is not None and on_displaced is not None:
            on_displaced(self._copy_aside(old, has_score=bool(old.scores or folder.scores)))
        self._copies[staging] = upload
        self._uploads.add(upload)
        if old is not None:
            skipped = None if on_displaced is not None else self._skip(old)
            upload.replaces_another = skipped is None or skipped.replaces_another
        return folder

    def _skip(self, folder: Folder) -> _Upload | None:
        """Withdraw the upload of a snapshot that is no longer wanted, if possible, and return it.

        So the queue stays short if the store is down, or is slower than the saves. A sharded
        snapshot stays in it, because the other ranks upload their parts in any case.
        """
        upload = self._copies.get(folder.root)
        if upload is None or folder.writers or not self._uploads.withdraw(upload):
            return None
        if upload.has_begun:  # it may even have been committed, by a call whose answer was lost
            self._uploads.add(Task(partial(self._bucket.delete, folder), is_pruning=True))
        self._uploads.arrivals.append((folder.data, False))
        del self._copies[folder.root]
        scratch.remove(folder.root, even_if_kept=True)
        return upload

    def delete(self, folder: Folder) -> None:
        self._forget(folder)
        upload = self._copies.get(folder.root)
        if upload is None or upload.replaces_another or self._skip(folder) is None:
            self._uploads.add(Task(partial(self._bucket.delete, folder), is_pruning=True))

    def set_aside(self, folder: Folder, on_moved: Callable[[str], object]) -> None:
        self._forget(folder)
        on_moved(self._copy_aside(folder, has_score=bool(folder.scores)))
        self._uploads.add(Task(partial(self._bucket.delete, folder)))

    def _copy_aside(self, folder: Folder, has_score: bool) -> str:
        target = f"{folder.path}.kept-{new_run_id()[:8]}"
        self._uploads.add(Task(partial(self._bucket.copy, folder, target), has_score=has_score))
        return target

    def _forget(self, folder: Folder) -> None:
        assert self._known is not None
        self._known.pop(folder.path, None)

    def make_room(self, prune_early: Callable[[], bool]) -> bool:
        """Pruning would free nothing on this disk, but each upload that ends does."""
        if self._copies:
            self._uploads.wait()
        return self._remove_arrived_copies()

    # For the other ranks of a sharded model

    def join(self, staging: str) -> str:
        own = scratch.path_of(os.path.basename(staging))
        os.makedirs(own, exist_ok=True)
        return own

    def add_part(self, path: str, staging: str, files: Fingerprints, rank: int) -> Fingerprints:
        others = [os.path.join(staging, name) for name in files_below(staging) if name not in files]
        files = {**files, **sync_and_fingerprint(staging, others)}
        if files:
            note = Note(path, os.path.basename(staging), sorted(files), rank)
            self._uploads.add(Task(partial(self._bucket.upload, note, staging, set())))
        return files

    def leave(self, path: str, staging: str, is_whole: bool, rank: int) -> None:
        if not scratch.holds(staging):
            return  # this rank has written no part
        note = Note(path, os.path.basename(staging), sorted(files_below(staging)), rank)
        if is_whole or not note.files:
            scratch.remove(staging, even_if_kept=True)
        else:  # these come after the part's upload
            self._uploads.add(Task(partial(self._bucket.clear, note)))
            self._uploads.add(Task(partial(scratch.remove, staging)))
