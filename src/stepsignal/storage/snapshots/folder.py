"""Snapshot format 1: a folder with what the controls wrote, and a manifest. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from functools import partial
from pathlib import Path
from typing import Any

VERSION = 1
MANIFEST = "snapshot.json"
_STOPPING = "snapshot.stopping"  # an empty file, because removing one cannot be left half done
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
            raise DamagedSnapshotError(f"{path} has no readable {MANIFEST} ({error!r})") from None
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

    @property
    def pending_stop(self) -> str | None:
        """The reason of a stop that the run had yet to carry out."""
        return self.manifest.get("stop") if Path(self.path, _STOPPING).exists() else None

    def verify(self) -> None:
        for name, expected in self.manifest["files"].items():
            file = Path(self.path, name)
            if not file.is_file() or _fingerprint(file) != expected:
                raise DamagedSnapshotError(f"{file} is missing, or is not as it was written")

    def remove(self) -> None:
        """Remove what the manifest lists, and no file that somebody has added."""
        # The manifest goes last, so that a kill leaves the folder prunable.
        for name in (*self.manifest["files"], _STOPPING, MANIFEST):
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(self.path, name))
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def seal(path: str, **fields: Any) -> None:
    """Add the manifest to a folder, and see to it that all of it is on the disk."""
    files = sorted(file for file in Path(path).rglob("*") if file.is_file())
    if not files:
        raise RuntimeError(f"Controls.save wrote nothing in {path}; write to the path it is given")
    listed = {file.relative_to(path).as_posix(): _fingerprint(file) for file in files}
    manifest = Path(path, MANIFEST)
    manifest.write_text(json.dumps({"version": VERSION, **fields, "files": listed}, indent=1))
    if fields["stop"] is not None:
        Path(path, _STOPPING).touch()
    for written in (*files, manifest, Path(path)):
        sync(written)


def clear_pending_stop(path: str) -> None:
    with contextlib.suppress(OSError):  # pruned, or in a folder that is only there to be read
        os.remove(os.path.join(path, _STOPPING))


def sync(path: str | Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _fingerprint(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as content:
        for block in iter(partial(content.read, 2**20), b""):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": content.tell(), "crc32": checksum}
