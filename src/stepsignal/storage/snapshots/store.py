"""The snapshots of one template on the disk: written whole or not at all, and found again."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, Callable, Container, Iterator

from stepsignal.storage.local import RefusedError, patiently, sync
from stepsignal.storage.snapshots.folder import (
    MANIFEST,
    UNPLACED,
    WAITING,
    DamagedSnapshotError,
    Folder,
    current,
    newest_first,
    seal,
)
from stepsignal.storage.snapshots.scores import best_first
from stepsignal.storage.snapshots.template import Template
from stepsignal.support.errors import logger, naming_path
from stepsignal.support.paths import kept_name, shown

_PARTIAL, _REPLACED = ".stepsignal-partial", ".stepsignal-replaced"


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.template = Template(path)

    def prepare_to_write(self) -> None:
        """Check that a save can work, and clear up after one that was killed."""
        folder, path = self.template.folder, self.template.fill(0, 0)
        try:
            os.makedirs(folder, exist_ok=True)
            probe = tempfile.mkdtemp(dir=folder)
        except OSError as error:
            message = f"cannot write snapshots to {shown(folder)}: {error.strerror}"
            raise OSError(error.errno, message) from None
        _check_renaming(probe)
        if self.template.is_fixed and _is_occupied(path) and not Path(path, MANIFEST).is_file():
            message = f"{shown(path)} exists and is not a snapshot; choose another path"
            raise FileExistsError(message)
        for path in self.template.existing(_PARTIAL):
            with _unless_refused(path + _PARTIAL):
                _clear_partial(path)
        for end in ("", WAITING):
            for path in self.template.existing(end + _REPLACED):
                with _unless_refused(path + end + _REPLACED):
                    _finish_replacing(path + end)

    def place_waiting(self) -> None:
        for path in filter(is_unplaced, self.template.existing(_PARTIAL)):
            with _unless_refused(path + _PARTIAL):
                _clear_partial(path)
        for path in self.template.existing(WAITING):
            with _unless_refused(path + WAITING):
                _put(path + WAITING, path)

    def write(
        self,
        path: str,
        fill: Callable[[str], object],
        before_renaming: Callable[[], object],
        **fields: Any,
    ) -> Folder:
        """Write a snapshot. If it is whole and cannot be given its name, it stays where it is."""
        partial = path + _PARTIAL
        if os.path.isdir(partial):
            _clear_partial(path)
        os.makedirs(partial)
        try:
            with naming_path(path):
                fill(partial)
                seal(partial, template=self.template.identity, **fields)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        try:
            before_renaming()
            _place(path)
        except OSError as error:
            if not os.path.isdir(partial):
                raise
            Path(partial, UNPLACED).touch()
            message = (
                f"{error.strerror}; the snapshot is whole in {shown(partial)}, where Resume and "
                "load_snapshot find it"
            )
            raise type(error)(error.errno, message, error.filename) from error
        return Folder(current(path))

    def remove(self, path: str, if_: Callable[[Folder], bool]) -> None:
        """Nothing behind a link is touched, save that the template's own folder may be one."""
        folder, root = read_or_none(path), self.template.folder
        unlinked = os.path.join(os.path.realpath(root), os.path.relpath(path, root))
        is_direct = os.path.realpath(os.path.dirname(path)) == os.path.dirname(unlinked)
        if folder is not None and is_direct and if_(folder):
            patiently(folder.remove, once=True)

    def readable(self) -> list[Folder]:
        return self._read_all()[0]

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
        return self._first_whole([*best_first(own, names), *best_first(others, names)], problems)

    def best_of_any_run(self) -> Folder | None:
        folders, problems = self._read_all()
        chosen = self._first_whole(best_first(folders, ()), problems)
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
        """Newest first; and what is wrong with those whose manifest cannot be read."""
        found: dict[str, str] = {}
        # A kill between two renames leaves the only copy under its name for that moment.
        for end in (_REPLACED, "", WAITING + _REPLACED, WAITING):
            found.update({path: path + end for path in self.template.existing(end)})
        unplaced = filter(is_unplaced, self.template.existing(_PARTIAL))
        found.update({path: path + _PARTIAL for path in unplaced})
        folders, problems = [], []
        for path in filter(_was_a_snapshot, sorted(found.values())):
            try:
                folders.append(Folder(path))
            except DamagedSnapshotError as error:
                problems.append(str(error))
        return newest_first(folders), problems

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


def read_or_none(path: str) -> Folder | None:
    try:
        return Folder(path)
    except ValueError:
        return None


def _is_occupied(path: str) -> bool:
    is_empty = os.path.isdir(path) and not os.path.islink(path) and not os.listdir(path)
    return os.path.lexists(path) and not is_empty


def _was_a_snapshot(path: str) -> bool:
    names = os.listdir(path) if os.path.isdir(path) else ()
    return any(name == MANIFEST or name.partition(".")[0] == "model" for name in names)


@contextlib.contextmanager
def _unless_refused(leftover: str) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        logger.warning("%s stays for now: %s", shown(leftover), error)


def _check_renaming(probe: str) -> None:
    """A mounted bucket may take files and yet rename no folder. ``probe`` is an empty one."""
    try:
        Path(probe, "file").touch()
        patiently(os.rename, probe, probe + _REPLACED)
    except OSError as error:
        is_brief = isinstance(error, RefusedError) and os.name == "nt"  # a virus scanner, mostly
        if not is_brief:
            message = (
                f"cannot save snapshots in {shown(os.path.dirname(probe))}, because a folder "
                f"cannot be renamed there ({error.strerror}); use a local disk, or a mount that "
                "renames folders"
            )
            raise OSError(error.errno, message) from None
    finally:
        for path in (probe, probe + _REPLACED):
            shutil.rmtree(path, ignore_errors=True)


def is_unplaced(path: str) -> bool:
    """Whether a newer snapshot for ``path`` is whole, and could not be given that name."""
    return Path(path + _PARTIAL, UNPLACED).exists()


def _clear_partial(path: str) -> None:
    """Delete what a killed save has left. A snapshot that only lacks its name gets that."""
    if not is_unplaced(path):
        patiently(shutil.rmtree, path + _PARTIAL)
        return
    new, old = read_or_none(path + _PARTIAL), read_or_none(current(path))
    if new and old and (new.run_id != old.run_id or old.scores.keys() - new.scores.keys()):
        set_aside(old.path, path)
    _place(path)
    Path(current(path), UNPLACED).unlink()


def _place(path: str) -> None:
    """Give the snapshot that has just been written its name, or have it wait for that."""
    partial, waiting = path + _PARTIAL, path + WAITING
    if current(path) == waiting:  # which must never be older than the one at the path
        _put(partial, waiting)
        with contextlib.suppress(RefusedError):
            _put(waiting, path)
        return
    try:
        _put(partial, path)
    except RefusedError as error:
        _put(partial, waiting)
        message = "%s cannot be replaced yet, so the new snapshot waits in %s: %s"
        logger.warning(message, shown(path), shown(waiting), error)


def _put(source: str, path: str) -> None:
    """What was at ``path`` goes only once the new snapshot is on the disk in its place."""
    _finish_replacing(path)
    try:
        _make_way(path)
        patiently(os.rename, source, path)
        sync(os.path.dirname(path))
    finally:
        with _unless_refused(path + _REPLACED):
            _finish_replacing(path)


def _make_way(path: str) -> None:
    if read_or_none(path) is not None:
        patiently(os.rename, path, path + _REPLACED)
    elif _is_occupied(path):
        _warn_of_strays(path, set_aside(path, path))
    elif os.path.isdir(path):
        patiently(os.rmdir, path)  # Windows renames onto no folder, however empty


def _finish_replacing(path: str) -> None:
    old = path + _REPLACED
    if not os.path.isdir(old):
        return
    if not os.path.lexists(path):
        patiently(os.rename, old, path)
        return
    with contextlib.suppress(DamagedSnapshotError):
        patiently(Folder(old).remove)
    with contextlib.suppress(OSError):
        os.rmdir(old)
    if os.path.isdir(old):
        _warn_of_strays(path, set_aside(old, path))


def set_aside(source: str, path: str) -> str:
    target = kept_name(path)
    patiently(os.rename, source, target)
    return target


def _warn_of_strays(path: str, target: str) -> None:
    message = f"{shown(path)} held files of no whole snapshot; they are now in {shown(target)}"
    warnings.warn(message, stacklevel=2)
