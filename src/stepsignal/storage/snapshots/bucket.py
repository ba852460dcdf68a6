"""Changes the snapshots at a URL, in such a way that a kill at any moment loses none.

A snapshot's files go into a new folder below its path. Writing the manifest, which names that
folder, then commits it and replaces any snapshot that was there. Removing the manifest deletes it.

Before files are uploaded or left without a manifest, they are listed in a *note*. Whatever a note
lists and no manifest names is a leftover. Only such files are ever deleted.

Each method can be called again after it has failed.
"""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
from contextlib import suppress
from typing import Iterable, NamedTuple

from stepsignal.storage.remote import store
from stepsignal.storage.remote.lease import Lease, read_lease
from stepsignal.storage.remote.uploads import NotYetError
from stepsignal.storage.snapshots.downloads import read_folder, to_folder, url_of
from stepsignal.storage.snapshots.folder import (
    MANIFEST,
    DamagedSnapshotError,
    Folder,
    is_inside,
)
from stepsignal.storage.snapshots.template import Template

#: The lease names so many of the latest snapshots, which a listing may not show yet.
_RECENT_PATHS = 16


class Note(NamedTuple):
    """Some files in the folder ``data`` of the snapshot at ``path``, which one rank looks after."""

    path: str
    data: str
    files: list[str]
    rank: int = 0


def note_of(folder: Folder) -> Note:
    return Note(folder.path, folder.data, folder.file_names)


class Bucket:
    """One template's place in a store."""

    def __init__(self, template: Template) -> None:
        self._template = template
        name = hashlib.sha256(os.fsencode(self._relative(template.fill(1, 2)))).hexdigest()[:8]
        self._own_folder = f"{template.folder}/.stepsignal-{name}"
        self._lease_url = f"{self._own_folder}/lease.json"
        self._lease: Lease | None = None

    def _relative(self, path: str) -> str:
        return path[len(self._template.folder) + 1 :]

    def possible_paths(self) -> list[str]:
        """Return the template's paths that may hold a snapshot."""
        template = self._template
        if template.is_fixed:
            return [template.fill(0, 0)]
        paths = [template.folder]
        for _ in self._relative(template.fill(0, 0)).split("/"):
            paths = [f"{path}/{name}" for path in paths for name in store.list_folder(path)[0]]
        paths += (f"{template.folder}/{n}" for n in read_lease(self._lease_url).get("notes", ()))
        return sorted(filter(template.matches, set(paths)))

    def open(self) -> None:
        self._lease = Lease(self._lease_url, self._template.text)

    def close(self) -> None:
        if self._lease is not None:
            self._lease.release()

    def _check(self) -> None:
        assert self._lease is not None
        self._lease.check()

    # Notes

    def _note_url(self, note: Note) -> str:
        name = hashlib.sha256(os.fsencode(f"{self._relative(note.path)} {note.data}")).hexdigest()
        return f"{self._own_folder}/{name[:16]}-{note.rank}.note"

    def _write_note(self, note: Note) -> None:
        content = note._replace(path=self._relative(note.path))._asdict()
        store.write(self._note_url(note), json.dumps(content).encode())

    def clear(self, note: Note) -> None:
        """Delete a note, and its files unless the manifest at their path names them."""
        try:
            found = read_folder(note.path)
        except ValueError:
            return  # the manifest is damaged or of a later release, and may name them
        if found is None or found.data != note.data:
            root = posixpath.join(note.path, note.data).rstrip("/")
            for name in note.files:
                store.remove(f"{root}/{name}")
            folders = {posixpath.dirname(f"{root}/{name}") for name in note.files}
            for folder in sorted({*folders, root, note.path}, reverse=True):
                store.remove_if_empty(folder)
        store.remove(self._note_url(note))

    def clear_leftovers(self) -> None:
        """Clear the notes that earlier starts have left."""
        names = [name for name in store.list_folder(self._own_folder)[1] if name.endswith(".note")]
        for content in store.read_many([f"{self._own_folder}/{name}" for name in names]):
            with suppress(ValueError, TypeError):
                note = Note(**json.loads(content or b""))
                note = note._replace(path=f"{self._template.folder}/{note.path}")
                is_own = self._template.matches(note.path.partition(".kept-")[0])
                if is_own and all(
                    map(is_inside, (self._relative(note.path), note.data, *note.files))
                ):
                    self._check()
                    self.clear(note)

    # Changes

    def upload(self, note: Note, staging: str, done: set[str]) -> None:
        """Upload those of a note's files that are not among ``done``, and add them to it."""
        if not done:
            self._write_note(note)
        for name in note.files:
            if name not in done:
                store.upload(os.path.join(staging, name), f"{note.path}/{note.data}/{name}")
                done.add(name)

    def commit(self, folder: Folder, done: set[str], replaced: list[Note]) -> None:
        """Write a snapshot's manifest once the other ranks' files have come, and clear up.

        ``replaced`` gets the note of the snapshot that was at its path, for a later try.
        """
        for name, entry in folder.manifest["files"].items():
            if name not in done and store.size_of(url_of(folder, name)) != entry["bytes"]:
                raise NotYetError(f"rank {folder.writers[name]} has not uploaded {name}")
            done.add(name)
        self._name_in_lease(folder.path)
        self._prepare_replacing(folder, replaced)
        self._check()
        store.write(f"{folder.path}/{MANIFEST}", json.dumps(folder.manifest, indent=1).encode())
        for note in replaced:
            self.clear(note)
        for rank in {0, *folder.writers.values()}:
            store.remove(self._note_url(Note(folder.path, folder.data, [], rank)))

    def _name_in_lease(self, path: str) -> None:
        assert self._lease is not None
        name = self._relative(path)
        if not (self._template.is_fixed or name in self._lease.notes):
            self._lease.notes = [*self._lease.notes[1 - _RECENT_PATHS :], name]
        self._lease.renew()

    def _prepare_replacing(self, folder: Folder, replaced: list[Note]) -> None:
        content = store.read(f"{folder.path}/{MANIFEST}")
        if content is None:
            return
        try:
            old = to_folder(folder.path, content)
        except DamagedSnapshotError:  # its files are unknown, and stay
            store.write(f"{folder.path}/{MANIFEST}.kept-{folder.data}", content)
            return
        if old.data != folder.data:
            replaced[:] = [note_of(old)]
            self._write_note(replaced[0])

    def delete(self, folder: Folder) -> None:
        """Delete a snapshot, unless another has taken its path."""
        self._check()
        self._write_note(note_of(folder))
        with suppress(ValueError):
            found = read_folder(folder.path)
            if found is not None and found.data == folder.data:
                store.remove(f"{folder.path}/{MANIFEST}")
        self.clear(note_of(folder))

    def copy(self, folder: Folder, target: str) -> None:
        note = note_of(folder)._replace(path=target)
        self._check()
        self._write_note(note)
        for name in note.files:
            store.copy(url_of(folder, name), posixpath.join(target, folder.data, name))
        store.write(f"{target}/{MANIFEST}", json.dumps(folder.manifest, indent=1).encode())
        store.remove(self._note_url(note))


def files_below(folder: str) -> Iterable[str]:
    """Yield the paths of the files below a local folder, as a manifest has them."""
    for parent, _, names in os.walk(folder):
        for name in names:
            yield os.path.relpath(os.path.join(parent, name), folder).replace(os.sep, "/")
