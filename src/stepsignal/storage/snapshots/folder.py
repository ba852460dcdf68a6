"""Snapshot format 1: a folder with what the controls wrote, and a manifest. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from operator import attrgetter
from pathlib import Path
from typing import Any, Dict, Iterable, Sequence

from stepsignal.storage.local import check_removable, sync
from stepsignal.support.paths import shown

VERSION = 1
MANIFEST = "snapshot.json"
# These flags are empty files, because making or removing one cannot be left half done.
STOPPING = "snapshot.stopping"
ENDED = "snapshot.ended"
#: Flags a snapshot that is whole, but could not be renamed to its path.
UNPLACED = "snapshot.unplaced"
#: Ends the name of a snapshot that could not take the place of the one before it.
WAITING = ".stepsignal-waiting"
_FIELDS = {"template": str, "model": str, "files": dict, "latest": dict, "tracker": dict}
#: Reading in large blocks lets the worker take Python's lock from the loop less often.
_BLOCK_BYTES = 8 * 2**20

#: The size and the checksum of some files, by their paths within a snapshot.
Fingerprints = Dict[str, Dict[str, int]]


class DamagedSnapshotError(ValueError):
    """A snapshot is not as it was written."""


class Reader:
    """One of the processes that load a snapshot together. This base class is a single process."""

    rank, size = 0, 1

    def agree(self, folder: Folder | None, damage: str | None) -> str | None:
        """Raise unless all readers have come to this snapshot. Return the damage that any found."""
        return damage

    def owns(self, folder: Folder, name: str) -> bool:
        """Return whether it is this reader's turn to check one of a snapshot's files."""
        return folder.writers.get(name, 0) % self.size == self.rank


ALONE = Reader()


class Folder:
    """A snapshot whose manifest has been read.

    One at a URL is given its manifest, and the local folder ``root`` for the copies of its files.
    """

    def __init__(self, path: str, manifest: bytes | None = None, root: str | None = None) -> None:
        self.path = path
        try:
            content = Path(path, MANIFEST).read_bytes() if manifest is None else manifest
            self.manifest: dict[str, Any] = json.loads(content)
            version = int(self.manifest["version"])
            if version <= VERSION:
                self._check_manifest(root)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise DamagedSnapshotError(
                f"{shown(path)} has no readable {MANIFEST} ({error!r})"
            ) from None
        if version > VERSION:
            raise ValueError(
                f"{path} has format {version}, and this stepsignal reads up to {VERSION}; "
                "upgrade stepsignal"
            )

    def _check_manifest(self, root: str | None) -> None:
        manifest = self.manifest
        if any(type(manifest[name]) is not kind for name, kind in _FIELDS.items()):
            raise TypeError("a field has the wrong type")
        if not all(type(entry["bytes"]) is int for entry in manifest["files"].values()):
            raise TypeError("a file has no size")
        #: The folder below its path that holds its files, or "" if they lie beside the manifest.
        self.data: str = manifest.get("data", "")
        for name in (self.data, manifest["model"], *manifest["files"]):
            if not is_inside(name):
                raise ValueError(f"{name} is outside the snapshot")
        self.position = int(manifest["tracker"]["step"]), int(manifest["tracker"]["epoch"])
        #: The local folder in which its files are read.
        self.root = os.path.abspath(root or os.path.join(self.path, self.data))
        self.model_path = os.path.abspath(os.path.join(self.root, manifest["model"]))
        #: None if release 0.1 saved it.
        self.run_id: str | None = manifest["tracker"].get("run_id")
        #: True if release 0.1 saved it, or its run has resumed from a snapshot of that release.
        self.inherits = self.run_id is None or bool(manifest["tracker"].get("inherits"))
        #: Under release 0.2, one of several callbacks on its template may have had no ``keep``.
        self.is_kept_for_good = not all(dict(manifest.get("holders", {})).values())
        #: The files that ranks other than 0 have written, each with that rank.
        self.writers = {name: int(rank) for name, rank in dict(manifest.get("writers", {})).items()}
        #: The files that a load asks for by `fetch_on_demand`, since few ranks need each of them.
        self.on_demand = frozenset(manifest.get("on_demand", ()))
        self.scores: dict[str, float] = dict(manifest.get("scores", {}))

    @property
    def size(self) -> int:
        """The bytes of all its files."""
        return sum(entry["bytes"] for entry in self.manifest["files"].values())

    @property
    def file_names(self) -> list[str]:
        """The files that it lists, and the flags that may lie among them."""
        return [*self.manifest["files"], STOPPING, ENDED]

    @property
    def is_stopping(self) -> bool:
        """True if the snapshot holds a stop request that the run had yet to carry out."""
        return Path(self.root, STOPPING).exists()

    @property
    def has_ended(self) -> bool:
        """True if a clean end of training saved the snapshot, and that end ran to completion."""
        return Path(self.root, ENDED).exists()

    def verify(self, reader: Reader = ALONE) -> None:
        """Raise `DamagedSnapshotError` unless every listed file has its size and checksum.

        Of several readers, each checks all sizes, and the checksums of the files that it wrote.
        """
        for name in self.manifest["files"]:
            if not self.has_file(name, by_checksum=reader.owns(self, name)):
                file = shown(os.path.join(self.root, name))
                raise DamagedSnapshotError(f"{file} is missing, or is not as it was written")

    def has_file(self, name: str, by_checksum: bool = True) -> bool:
        """Return whether a listed file is on the disk, with its size and perhaps its checksum."""
        file, expected = Path(self.root, name), self.manifest["files"][name]
        has_size = file.is_file() and file.stat().st_size == expected["bytes"]
        return has_size and (not by_checksum or _fingerprint(file) == expected)

    def sizes_match(self) -> bool:
        """Return whether every listed file exists and has its size, without reading any."""
        with contextlib.suppress(OSError):
            return all(self.has_file(name, by_checksum=False) for name in self.manifest["files"])
        return False

    def remove(self) -> None:
        """Remove what the manifest lists, and no file that somebody has added or linked."""
        if os.path.islink(self.path):
            os.remove(self.path)
            return
        root = os.path.realpath(self.path)
        # The manifest goes last, so that a kill leaves the folder prunable.
        in_data = (os.path.join(self.data, name) for name in self.file_names)
        names = (*in_data, UNPLACED, MANIFEST)
        files = (os.path.normpath(os.path.join(root, name)) for name in names)
        own = [
            file
            for file in files
            if os.path.realpath(os.path.dirname(file)) == os.path.dirname(file)
        ]
        for action in (check_removable, os.remove):  # if one is in use, the snapshot stays whole
            for file in own:
                with contextlib.suppress(FileNotFoundError):
                    action(file)
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def is_inside(name: str) -> bool:
    """Return whether a relative path stays within the folder to which it is joined."""
    return not (os.path.isabs(name) or ".." in Path(name).parts)


def newest_first(folders: Iterable[Folder]) -> list[Folder]:
    """Sort snapshots by falling step and epoch, and those of one position by their paths."""
    by_path = sorted(folders, key=attrgetter("path"))
    return sorted(by_path, key=attrgetter("position"), reverse=True)


def sync_and_fingerprint(path: str, files: Iterable[str | Path]) -> Fingerprints:
    """Sync some files of the folder ``path`` to the disk, and return their fingerprints."""
    found = {}
    for file in map(Path, files):
        found[file.relative_to(path).as_posix()] = _fingerprint(file)
        sync(file)
    return found


def seal(path: str, parts: Sequence[Fingerprints], **fields: Any) -> None:
    """Add the manifest to a folder, and sync it all to the disk.

    ``parts`` has, for each rank, the files that have been through `sync_and_fingerprint`.
    """
    listed = {name: part[name] for part in parts for name in part}
    files = [file for file in Path(path).rglob("*") if file.is_file()]
    others = [file for file in files if file.relative_to(path).as_posix() not in listed]
    listed.update(sync_and_fingerprint(path, others))
    writers = {name: rank for rank, part in enumerate(parts) for name in part if rank}
    if writers:
        fields["writers"] = writers
    manifest = Path(path, MANIFEST)
    content = {"version": VERSION, **fields, "files": dict(sorted(listed.items()))}
    manifest.write_bytes(json.dumps(content, indent=1).encode())
    if fields["stop"] is not None:
        Path(path, STOPPING).touch()
    for written in (manifest, *{Path(path), *(file.parent for file in files)}):
        sync(written)


def current(path: str) -> str:
    """Return where the last snapshot saved for ``path`` is: there, or under its waiting name."""
    path = path[: -len(WAITING)] if path.endswith(WAITING) else path
    return path + WAITING if os.path.isdir(path + WAITING) else path


def _fingerprint(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb", buffering=0) as content:
        block = memoryview(bytearray(min(os.fstat(content.fileno()).st_size + 1, _BLOCK_BYTES)))
        for length in iter(lambda: content.readinto(block), 0):
            checksum = zlib.crc32(block[:length], checksum)
        return {"bytes": content.tell(), "crc32": checksum}
