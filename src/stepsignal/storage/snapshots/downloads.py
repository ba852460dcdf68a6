"""Reads snapshots at a URL: their manifests, and local copies of the files that a load needs."""

from __future__ import annotations

import hashlib
import os
import threading
from functools import partial

from stepsignal.storage.remote import scratch, store
from stepsignal.storage.remote.patience import patiently
from stepsignal.storage.snapshots.folder import (
    ENDED,
    MANIFEST,
    STOPPING,
    DamagedSnapshotError,
    Folder,
    Reader,
)

#: A rollback may look at a second snapshot before it loads the first.
_COPIES_KEPT = 2


class _Recent(threading.local):
    def __init__(self) -> None:
        #: The snapshots that this thread has fetched last. A framework may read them only later.
        self.folders: list[Folder] = []


_recent = _Recent()
#: The local folders of the snapshots that have turned out to be damaged.
_damaged: set[str] = set()


def to_folder(path: str, manifest: bytes) -> Folder:
    """Return the snapshot at a URL that has this manifest. Its files are not fetched yet."""
    digest = hashlib.sha256(os.fsencode(path) + manifest).hexdigest()[:16]
    return Folder(path, manifest, scratch.path_of(f"fetched-{threading.get_ident():x}-{digest}"))


def read_folder(path: str) -> Folder | None:
    manifest = store.read(f"{path}/{MANIFEST}")
    return None if manifest is None else to_folder(path, manifest)


def url_of(folder: Folder, name: str) -> str:
    """Return the URL of one of a snapshot's files."""
    return "/".join(filter(None, (folder.path, folder.data, name)))


def fetch(folder: Folder, reader: Reader) -> None:
    """Download and check the files that this rank needs, unless they are on the disk already."""
    try:
        for name in folder.manifest["files"]:
            if reader.owns(folder, name) or name not in folder.on_demand:
                _fetch_file(folder, name)
    except DamagedSnapshotError:
        _damaged.add(folder.root)
        raise


def fetch_flags(folder: Folder) -> None:
    for flag in (STOPPING, ENDED):
        file = os.path.join(folder.root, flag)
        exists = patiently(partial(store.download, url_of(folder, flag), file))
        if not exists and os.path.exists(file):
            os.remove(file)


def _fetch_file(folder: Folder, name: str) -> None:
    if not folder.has_file(name):
        url = url_of(folder, name)
        patiently(partial(store.download, url, os.path.join(folder.root, name)))
        if not folder.has_file(name):
            raise DamagedSnapshotError(f"{url} is missing, or is not as it was written")


def keep_for_now(folder: Folder) -> None:
    """Keep a snapshot's local copy, and remove those that were fetched longer ago."""
    folders = [*(other for other in _recent.folders if other.root != folder.root), folder]
    for other in folders[:-_COPIES_KEPT]:
        scratch.remove(other.root)
    _recent.folders = folders[-_COPIES_KEPT:]


def fetch_on_demand(file: str) -> None:
    """Download another rank's file of a fetched snapshot. Any other path is left alone."""
    for folder in _recent.folders:
        if file.startswith(os.path.join(folder.root, "")) and not os.path.exists(file):
            _fetch_file(folder, os.path.relpath(file, folder.root).replace(os.sep, "/"))


def seems_whole(folder: Folder) -> bool:
    """Return whether all of a snapshot's files have their sizes, without downloading any."""
    files = folder.manifest["files"].items()
    sizes = (store.size_of(url_of(folder, name)) == entry["bytes"] for name, entry in files)
    return folder.root not in _damaged and all(sizes)
