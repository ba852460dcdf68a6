"""Snapshot format 1: a folder with what the controls wrote, and a manifest. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Iterable

from stepsignal.storage.local import check_removable, sync
from stepsignal.support.paths import shown

VERSION = 1
MANIFEST = "snapshot.json"
# These flags are empty files, because making or removing one cannot be left half done.
_STOPPING = "snapshot.stopping"
_ENDED = "snapshot.ended"
#: Flags a snapshot that is whole, but could not be renamed to its path.
UNPLACED = "snapshot.unplaced"
#: Ends the name of a snapshot that could not take the place of the one before it.
WAITING = ".stepsignal-waiting"
_FIELDS = {"template": str, "model": str, "files": dict, "latest": dict, "tracker": dict}


class DamagedSnapshotError(ValueError):
    """A snapshot is not as it was written."""


class Folder:
    """A snapshot whose manifest has been read."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.manifest: dict[str, Any] = json.loads(Path(path, MANIFEST).read_bytes())
            version = int(self.manifest["version"])
            if version <= VERSION:
                self._check_manifest()
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise DamagedSnapshotError(
                f"{shown(path)} has no readable {MANIFEST} ({error!r})"
            ) from None
        if version > VERSION:
            raise ValueError(
                f"{path} has format {version}, and this stepsignal reads up to {VERSION}; "
                "upgrade stepsignal"
            )

    def _check_manifest(self) -> None:
        manifest = self.manifest
        if any(type(manifest[name]) is not kind for name, kind in _FIELDS.items()):
            raise TypeError("a field has the wrong type")
        for name in (manifest["model"], *manifest["files"]):
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise ValueError(f"{name} is outside the snapshot")
        self.position = int(manifest["tracker"]["step"]), int(manifest["tracker"]["epoch"])
        self.model_path = os.path.abspath(os.path.join(self.path, manifest["model"]))
        #: None if release 0.1 saved it.
        self.run_id: str | None = manifest["tracker"].get("run_id")
        #: True if release 0.1 saved it, or its run has resumed from a snapshot of that release.
        self.inherits = self.run_id is None or bool(manifest["tracker"].get("inherits"))
        #: Under release 0.2, one of several callbacks on its template may have had no ``keep``.
        self.is_kept_for_good = not all(dict(manifest.get("holders", {})).values())
        self.scores: dict[str, float] = dict(manifest.get("scores", {}))

    @property
    def is_stopping(self) -> bool:
        """True if the snapshot holds a stop request that the run had yet to carry out."""
        return Path(self.path, _STOPPING).exists()

    @property
    def has_ended(self) -> bool:
        """True if a clean end of training saved the snapshot, and that end ran to completion."""
        return Path(self.path, _ENDED).exists()

    def verify(self) -> None:
        """Raise `DamagedSnapshotError` unless every listed file has its size and checksum."""
        for name, expected in self.manifest["files"].items():
            file = Path(self.path, name)
            if not file.is_file() or _fingerprint(file) != expected:
                raise DamagedSnapshotError(
                    f"{shown(str(file))} is missing, or is not as it was written"
                )

    def sizes_match(self) -> bool:
        """Return whether every listed file exists and has its size, without reading any."""
        listed = self.manifest["files"].items()
        with contextlib.suppress(OSError):
            return all(
                Path(self.path, name).stat().st_size == entry["bytes"] for name, entry in listed
            )
        return False

    def is_whole(self) -> bool:
        try:
            self.verify()
        except DamagedSnapshotError:
            return False
        return True

    def remove(self) -> None:
        """Remove what the manifest lists, and no file that somebody has added or linked."""
        if os.path.islink(self.path):
            os.remove(self.path)
            return
        root = os.path.realpath(self.path)
        # The manifest goes last, so that a kill leaves the folder prunable.
        names = (*self.manifest["files"], _STOPPING, _ENDED, UNPLACED, MANIFEST)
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


def newest_first(folders: Iterable[Folder]) -> list[Folder]:
    """Sort snapshots by falling step and epoch, and those of one position by their paths."""
    by_path = sorted(folders, key=attrgetter("path"))
    return sorted(by_path, key=attrgetter("position"), reverse=True)


def seal(path: str, **fields: Any) -> None:
    """Add the manifest to a folder, and sync all its files to the disk."""
    files = sorted(file for file in Path(path).rglob("*") if file.is_file())
    listed = {file.relative_to(path).as_posix(): _fingerprint(file) for file in files}
    manifest = Path(path, MANIFEST)
    text = json.dumps({"version": VERSION, **fields, "files": listed}, indent=1)
    manifest.write_bytes(text.encode())
    if fields["stop"] is not None:
        Path(path, _STOPPING).touch()
    for written in (*files, manifest, *{Path(path), *(file.parent for file in files)}):
        sync(written)


def current(path: str) -> str:
    """Return where the last snapshot saved for ``path`` is: there, or under its waiting name."""
    path = path[: -len(WAITING)] if path.endswith(WAITING) else path
    return path + WAITING if os.path.isdir(path + WAITING) else path


def clear_pending_stop(path: str) -> None:
    with contextlib.suppress(OSError):  # it may be pruned, or in a read-only folder
        os.remove(os.path.join(current(path), _STOPPING))


def mark_ended(path: str) -> None:
    with contextlib.suppress(OSError):  # without the flag, a restart only repeats the end
        Path(current(path), _ENDED).touch()


def _fingerprint(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as content:
        for block in iter(partial(content.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": content.tell(), "crc32": checksum}
