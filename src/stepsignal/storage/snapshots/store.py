"""The snapshots of one template: written whole or not at all, and ordered by step."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import warnings
from itertools import count
from pathlib import Path
from typing import Any, Callable

from stepsignal.storage.snapshots.folder import MANIFEST, DamagedSnapshotError, Folder, seal, sync
from stepsignal.storage.snapshots.template import Template
from stepsignal.support.errors import logger

_PARTIAL, _REPLACED = ".stepsignal-partial", ".stepsignal-replaced"


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.template = Template(path)

    def prepare_to_write(self) -> None:
        """Check that a save can work, and clear up after one that was killed."""
        folder, path = self.template.folder, self.template.fill(0, 0)
        try:
            os.makedirs(folder, exist_ok=True)
            os.rmdir(tempfile.mkdtemp(dir=folder))
        except OSError as error:
            message = f"cannot write snapshots to {folder}: {error.strerror}"
            raise OSError(error.errno, message) from None
        if self.template.is_fixed and _is_occupied(path) and not _has_manifest(path):
            raise FileExistsError(f"{path} exists and is not a snapshot; choose another path")
        for path in self.template.existing(_PARTIAL):
            shutil.rmtree(path + _PARTIAL)
        for path in self.template.existing(_REPLACED):
            _finish_replacing(path)

    def write(self, path: str, save: Callable[[str], object], model: str, **fields: Any) -> None:
        partial = os.path.abspath(path + _PARTIAL)
        os.makedirs(partial)
        try:
            save(os.path.join(partial, model))
            seal(partial, template=self.template.identity, model=model, **fields)
            _make_way(path)
            os.rename(partial, path)
            sync(os.path.dirname(partial))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            _finish_replacing(path)

    def own(self) -> list[Folder]:
        """Those that this very template wrote, newest first."""
        folders, _ = self._read(self.template.existing())
        return [one for one in folders if one.manifest["template"] == self.template.identity]

    def newest(self) -> Folder | None:
        """The whole snapshot with the highest step. Damaged ones are reported."""
        paths = self.template.existing()
        # A kill between two renames leaves the only copy under its name for that moment.
        paths += [one + _REPLACED for one in self.template.existing(_REPLACED) if one not in paths]
        folders, problems = self._read(paths)
        for folder in folders:
            try:
                folder.verify()
            except DamagedSnapshotError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                warnings.warn(f"damaged snapshot: {problem}; using {folder.path}", stacklevel=2)
            return folder
        if problems:
            raise DamagedSnapshotError(
                f"every snapshot of {self.template.text} is damaged: {'; '.join(problems)}. "
                "Move them away to go on without them"
            )
        return None

    def warn_of_near_misses(self) -> None:
        """A wrong path would start from nothing without a word."""
        template = self.template
        is_folder = template.is_fixed and os.path.isdir(template.fill(0, 0))
        folder = template.fill(0, 0) if is_folder else template.folder
        others = sorted(path.parent.name for path in Path(folder).glob(f"*/{MANIFEST}"))
        if others:
            message = "no snapshot matches %s, so training starts afresh; %s holds %s"
            logger.warning(message, template.text, folder, others)

    def _read(self, paths: list[str]) -> tuple[list[Folder], list[str]]:
        folders, problems = [], []
        for path in filter(_was_a_snapshot, paths):
            try:
                folders.append(Folder(path))
            except DamagedSnapshotError as error:
                problems.append(str(error))
        return sorted(folders, key=lambda folder: folder.position, reverse=True), problems


def _is_occupied(path: str) -> bool:
    return os.path.lexists(path) and not (os.path.isdir(path) and not os.listdir(path))


def _has_manifest(path: str) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


def _was_a_snapshot(path: str) -> bool:
    names = os.listdir(path) if os.path.isdir(path) else ()
    return any(name == MANIFEST or name.partition(".")[0] == "model" for name in names)


def _make_way(path: str) -> None:
    if not _is_occupied(path):
        return
    try:
        Folder(path)
    except ValueError:
        _set_aside(path, path)
    else:
        os.rename(path, path + _REPLACED)


def _finish_replacing(path: str) -> None:
    old = path + _REPLACED
    if not os.path.isdir(old):
        return
    if not os.path.lexists(path):
        os.rename(old, path)
        return
    with contextlib.suppress(DamagedSnapshotError):
        Folder(old).remove()
    with contextlib.suppress(OSError):
        os.rmdir(old)
    if os.path.isdir(old):
        _set_aside(old, path)


def _set_aside(source: str, path: str) -> None:
    names = (f"{path}.kept-{number}" for number in count(1))
    target = next(name for name in names if not os.path.lexists(name))
    os.rename(source, target)
    warnings.warn(f"{path} held files of no whole snapshot; they are now in {target}", stacklevel=2)
