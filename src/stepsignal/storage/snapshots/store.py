"""The snapshots of one template on the disk: written whole or not at all, and found again."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import warnings
from itertools import count
from pathlib import Path
from typing import Any, Callable, Container, Iterable

from stepsignal.storage.snapshots.folder import (
    MANIFEST,
    DamagedSnapshotError,
    Folder,
    newest_first,
    seal,
    sync,
)
from stepsignal.storage.snapshots.scores import score_of
from stepsignal.storage.snapshots.template import Template
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown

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
            message = f"cannot write snapshots to {shown(folder)}: {error.strerror}"
            raise OSError(error.errno, message) from None
        if self.template.is_fixed and _is_occupied(path) and not _has_manifest(path):
            message = f"{shown(path)} exists and is not a snapshot; choose another path"
            raise FileExistsError(message)
        for path in self.template.existing(_PARTIAL):
            shutil.rmtree(path + _PARTIAL)
        for path in self.template.existing(_REPLACED):
            _finish_replacing(path)

    def write(
        self,
        path: str,
        fill: Callable[[str], object],
        before_renaming: Callable[[], object],
        **fields: Any,
    ) -> Folder:
        partial = path + _PARTIAL
        os.makedirs(partial)
        try:
            fill(partial)
            seal(partial, template=self.template.identity, **fields)
            before_renaming()
            _make_way(path)
            os.rename(partial, path)
            sync(os.path.dirname(partial))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            _finish_replacing(path)
        return Folder(path)

    def remove(self, path: str, if_: Callable[[Folder], bool]) -> None:
        """Nothing behind a link is touched, save that the template's own folder may be one."""
        folder, root = read_or_none(path), self.template.folder
        unlinked = os.path.join(os.path.realpath(root), os.path.relpath(path, root))
        is_direct = os.path.realpath(os.path.dirname(path)) == os.path.dirname(unlinked)
        if folder is not None and is_direct and if_(folder):
            folder.remove()

    def readable(self) -> list[Folder]:
        return _read(self.template.existing())[0]

    def newest(self) -> Folder | None:
        """The whole snapshot with the highest step. Damaged ones are reported."""
        folders, problems = self._read_all()
        chosen = self._first_whole(folders, problems)
        self._warn_of_several_runs(folders, chosen, "has the highest step")
        return chosen

    def newest_before(self, is_own: Callable[[Folder], bool], step: int) -> Folder | None:
        folders, problems = self._read_all()
        earlier = [one for one in folders if is_own(one) and one.position[0] < step]
        return self._first_whole(earlier, problems)

    def best(
        self, is_own: Callable[[Folder], bool], step: float, names: Container[Any]
    ) -> Folder | None:
        """This run's before others'. Then the best score, or else the newest up to ``step``.

        Of several scores, one of ``names`` counts.
        """
        folders, problems = self._read_all()
        own = [one for one in folders if is_own(one)]
        others = [one for one in folders if not is_own(one)]
        own.sort(key=lambda one: one.position[0] > step)
        return self._first_whole([*_best_first(own, names), *_best_first(others, names)], problems)

    def best_of_any_run(self) -> Folder | None:
        folders, problems = self._read_all()
        chosen = self._first_whole(_best_first(folders, ()), problems)
        self._warn_of_several_runs(folders, chosen, "is taken")
        return chosen

    def _warn_of_several_runs(self, folders: list[Folder], chosen: Folder | None, why: str) -> None:
        runs = {one.run_id for one in folders}
        if chosen is not None and len(runs - {None}) + (None in runs and not chosen.inherits) > 1:
            warnings.warn(
                f"{self.template.text} has snapshots of several runs, and {shown(chosen.path)} "
                f"{why}; move the others away, or give each run its own path",
                stacklevel=2,
            )

    def _read_all(self) -> tuple[list[Folder], list[str]]:
        paths = set(self.template.existing())
        # A kill between two renames leaves the only copy under its name for that moment.
        moved = [one + _REPLACED for one in self.template.existing(_REPLACED) if one not in paths]
        return _read(sorted(paths) + moved)

    def _first_whole(self, folders: list[Folder], problems: list[str]) -> Folder | None:
        for folder in folders:
            try:
                folder.verify()
            except DamagedSnapshotError as error:
                problems.append(str(error))
                continue
            for problem in problems:
                message = f"damaged snapshot: {problem}; using {shown(folder.path)}"
                warnings.warn(message, stacklevel=2)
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
            logger.warning(message, template.text, shown(folder), others)


def _best_first(folders: list[Folder], names: Container[Any]) -> list[Folder]:
    scores = [score_of(key) for folder in folders for key in folder.scores]
    scores.sort(key=lambda score: score.name not in names)
    return scores[0].best_first(folders) if scores else folders


def _read(paths: Iterable[str]) -> tuple[list[Folder], list[str]]:
    folders, problems = [], []
    for path in filter(_was_a_snapshot, paths):
        try:
            folders.append(Folder(path))
        except DamagedSnapshotError as error:
            problems.append(str(error))
    return newest_first(folders), problems


def read_or_none(path: str) -> Folder | None:
    try:
        return Folder(path)
    except ValueError:
        return None


def _is_occupied(path: str) -> bool:
    is_empty = os.path.isdir(path) and not os.path.islink(path) and not os.listdir(path)
    return os.path.lexists(path) and not is_empty


def _has_manifest(path: str) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


def _was_a_snapshot(path: str) -> bool:
    names = os.listdir(path) if os.path.isdir(path) else ()
    return any(name == MANIFEST or name.partition(".")[0] == "model" for name in names)


def _make_way(path: str) -> None:
    if read_or_none(path) is not None:
        os.rename(path, path + _REPLACED)
    elif _is_occupied(path):
        _warn_of_strays(path, set_aside(path, path))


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
        _warn_of_strays(path, set_aside(old, path))


def set_aside(source: str, path: str) -> str:
    names = (f"{path}.kept-{number}" for number in count(1))
    target = next(name for name in names if not os.path.lexists(name))
    os.rename(source, target)
    return target


def _warn_of_strays(path: str, target: str) -> None:
    message = f"{shown(path)} held files of no whole snapshot; they are now in {shown(target)}"
    warnings.warn(message, stacklevel=2)
