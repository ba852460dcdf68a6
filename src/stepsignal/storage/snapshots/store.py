"""Writes the snapshots of one template whole or not at all, and finds them again."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, Callable, Container, Iterator

from stepsignal.storage.local import RefusedError, retry_while_in_use, sync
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

_PARTIAL = ".stepsignal-partial"  # ends the name of a snapshot while it is being written
_REPLACED = ".stepsignal-replaced"  # ends the name of an old one while a new one takes its path


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.template = Template(path)

    def prepare_to_write(self) -> None:
        """Check that a save can work, and clear up after one that was killed."""
        folder = self.template.folder
        path = self.template.fill(0, 0)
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
        """Move snapshots that wait under a temporary name to their paths, where possible."""
        for path in filter(is_unplaced, self.template.existing(_PARTIAL)):
            with _unless_refused(path + _PARTIAL):
                _clear_partial(path)
        for path in self.template.existing(WAITING):
            with _unless_refused(path + WAITING):
                _replace(path + WAITING, path)

    def write(
        self,
        path: str,
        fill: Callable[[str], object],
        before_renaming: Callable[[], object],
        **fields: Any,
    ) -> Folder:
        """Write a snapshot under a temporary name, and rename it to ``path``.

        ``fill`` writes its files into the folder that it is given. If the snapshot is whole and
        cannot be renamed, it stays under the temporary name, where readers find it.
        """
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

    def remove(self, path: str, only_if: Callable[[Folder], bool]) -> None:
        """Remove the snapshot at ``path`` if ``only_if`` accepts it.

        Nothing behind a link is touched, except that the template's own folder may be a link.
        """
        folder = read_or_none(path)
        root = self.template.folder
        unlinked = os.path.join(os.path.realpath(root), os.path.relpath(path, root))
        is_direct = os.path.realpath(os.path.dirname(path)) == os.path.dirname(unlinked)
        if folder is not None and is_direct and only_if(folder):
            retry_while_in_use(folder.remove, once=True)

    def readable(self) -> list[Folder]:
        """Return the snapshots whose manifest can be read, newest first."""
        return self._read_all()[0]

    def newest(self) -> Folder | None:
        """Return the whole snapshot with the highest step, and warn of damaged ones."""
        folders, problems = self._read_all()
        chosen = self._first_whole(folders, problems)
        self._warn_of_several_runs(folders, chosen, "has the highest step")
        return chosen

    def newest_before(self, is_own: Callable[[Folder], bool], step: int) -> Folder | None:
        folders, problems = self._read_all()
        earlier = [folder for folder in folders if is_own(folder) and folder.position[0] < step]
        return self._first_whole(earlier, problems)

    def best(
        self, is_own: Callable[[Folder], bool], step: float, names: Container[Any]
    ) -> Folder | None:
        """Return the whole snapshot with the best score, preferring this run's to others'.

        Of several scores, one in ``names`` counts. Without scores, return the newest snapshot up
        to ``step``.
        """
        folders, problems = self._read_all()
        own = [folder for folder in folders if is_own(folder)]
        others = [folder for folder in folders if not is_own(folder)]
        own.sort(key=lambda folder: folder.position[0] > step)
        return self._first_whole([*best_first(own, names), *best_first(others, names)], problems)

    def best_of_any_run(self) -> Folder | None:
        folders, problems = self._read_all()
        chosen = self._first_whole(best_first(folders, ()), problems)
        self._warn_of_several_runs(folders, chosen, "is taken")
        return chosen

    def _warn_of_several_runs(self, folders: list[Folder], chosen: Folder | None, why: str) -> None:
        if chosen is None:
            return
        runs = {folder.run_id for folder in folders}
        if chosen.inherits:
            runs.discard(None)  # snapshots of release 0.1 have no id, and belong to the chosen run
        if len(runs) > 1:
            warnings.warn(
                f"{self.template.text} has snapshots of several runs, and {shown(chosen.path)} "
                f"{why}; move the others away, or give each run its own path",
                stacklevel=2,
            )

    def _read_all(self) -> tuple[list[Folder], list[str]]:
        """Return the snapshots, newest first, and a message for each unreadable manifest."""
        found: dict[str, str] = {}
        # A kill between two renames leaves the only copy under a temporary name.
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
        """Return the first snapshot whose checksums match. Raise if there are only damaged ones."""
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
        """Warn of snapshots that lie near the template's paths, since the path may be mistyped."""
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
    """Log a refusal in place of raising it, for a clean-up that can be done later."""
    try:
        yield
    except RefusedError as error:
        logger.warning("%s stays for now: %s", shown(leftover), error)


def _check_renaming(probe: str) -> None:
    """Raise unless the empty folder ``probe`` can be renamed, and remove it.

    A mounted bucket may accept files and yet rename no folder.
    """
    try:
        Path(probe, "file").touch()
        retry_while_in_use(os.rename, probe, probe + _REPLACED)
    except OSError as error:
        is_brief = isinstance(error, RefusedError) and os.name == "nt"  # usually a virus scanner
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
    """Return whether a newer snapshot for ``path`` is whole, but could not be renamed to it."""
    return Path(path + _PARTIAL, UNPLACED).exists()


def _clear_partial(path: str) -> None:
    """Delete what a killed save has left, or rename it to ``path`` if it is marked as whole."""
    if not is_unplaced(path):
        retry_while_in_use(shutil.rmtree, path + _PARTIAL)
        return
    new, old = read_or_none(path + _PARTIAL), read_or_none(current(path))
    if new and old and (new.run_id != old.run_id or old.scores.keys() - new.scores.keys()):
        set_aside(old.path, path)
    _place(path)
    Path(current(path), UNPLACED).unlink()


def _place(path: str) -> None:
    """Rename the snapshot that was just written to ``path``, or to its waiting name if refused."""
    partial, waiting = path + _PARTIAL, path + WAITING
    if current(path) == waiting:  # a waiting snapshot must never be older than the one at the path
        _replace(partial, waiting)
        with contextlib.suppress(RefusedError):
            _replace(waiting, path)
        return
    try:
        _replace(partial, path)
    except RefusedError as error:
        _replace(partial, waiting)
        message = "%s cannot be replaced yet, so the new snapshot waits in %s: %s"
        logger.warning(message, shown(path), shown(waiting), error)


def _replace(source: str, path: str) -> None:
    """Rename ``source`` to ``path``. The old snapshot goes only once the new one is synced."""
    _finish_replacing(path)
    try:
        _vacate(path)
        retry_while_in_use(os.rename, source, path)
        sync(os.path.dirname(path))
    finally:
        with _unless_refused(path + _REPLACED):
            _finish_replacing(path)


def _vacate(path: str) -> None:
    """Free ``path`` for a new snapshot, without deleting any file."""
    if read_or_none(path) is not None:
        retry_while_in_use(os.rename, path, path + _REPLACED)
    elif _is_occupied(path):
        _warn_of_strays(path, set_aside(path, path))
    elif os.path.isdir(path):
        retry_while_in_use(os.rmdir, path)  # Windows renames onto no folder, however empty


def _finish_replacing(path: str) -> None:
    """Remove the snapshot that was replaced at ``path``, or put it back if no new one arrived."""
    old = path + _REPLACED
    if not os.path.isdir(old):
        return
    if not os.path.lexists(path):
        retry_while_in_use(os.rename, old, path)
        return
    with contextlib.suppress(DamagedSnapshotError):
        retry_while_in_use(Folder(old).remove)
    with contextlib.suppress(OSError):
        os.rmdir(old)
    if os.path.isdir(old):
        _warn_of_strays(path, set_aside(old, path))


def set_aside(source: str, path: str) -> str:
    """Rename ``source`` to an unused name beside ``path``, and return that name."""
    target = kept_name(path)
    retry_while_in_use(os.rename, source, target)
    return target


def _warn_of_strays(path: str, target: str) -> None:
    message = f"{shown(path)} held files of no whole snapshot; they are now in {shown(target)}"
    warnings.warn(message, stacklevel=2)
