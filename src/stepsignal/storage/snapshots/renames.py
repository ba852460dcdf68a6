"""Renames a folder into a snapshot's place, in such a way that a kill loses neither of them."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterator

from stepsignal.storage.local import RefusedError, retry_while_in_use, sync
from stepsignal.storage.snapshots.folder import (
    UNPLACED,
    WAITING,
    DamagedSnapshotError,
    Folder,
    current,
)
from stepsignal.storage.snapshots.worker import warn
from stepsignal.support.errors import logger
from stepsignal.support.paths import kept_name, shown

PARTIAL = ".stepsignal-partial"  # ends the name of a snapshot while it is being written
REPLACED = ".stepsignal-replaced"  # ends the name of an old one while a new one takes its path


def read_or_none(path: str) -> Folder | None:
    try:
        return Folder(path)
    except ValueError:
        return None


def is_occupied(path: str) -> bool:
    is_empty = os.path.isdir(path) and not os.path.islink(path) and not os.listdir(path)
    return os.path.lexists(path) and not is_empty


@contextlib.contextmanager
def unless_refused(leftover: str) -> Iterator[None]:
    """Log a refusal in place of raising it, for a clean-up that can be done later."""
    try:
        yield
    except RefusedError as error:
        logger.warning("%s stays for now: %s", shown(leftover), error)


def check_renaming(probe: str) -> None:
    """Raise unless the empty folder ``probe`` can be renamed, and remove it.

    A mounted bucket may accept files and yet rename no folder.
    """
    try:
        Path(probe, "file").touch()
        retry_while_in_use(os.rename, probe, probe + REPLACED)
    except OSError as error:
        is_brief = isinstance(error, RefusedError) and os.name == "nt"  # usually a virus scanner
        if not is_brief:
            message = (
                f"cannot save snapshots in {shown(os.path.dirname(probe))}, because a folder "
                f"cannot be renamed there ({error.strerror}); if this is a mounted bucket, give "
                "its URL instead, such as s3://bucket/folder or gs://bucket/folder"
            )
            raise OSError(error.errno, message) from None
    finally:
        for path in (probe, probe + REPLACED):
            shutil.rmtree(path, ignore_errors=True)


def is_unplaced(path: str) -> bool:
    """Return whether a newer snapshot for ``path`` is whole, but could not be renamed to it."""
    return Path(path + PARTIAL, UNPLACED).exists()


def clear_partial(path: str) -> None:
    """Delete what a killed save has left, or rename it to ``path`` if it is marked as whole."""
    if not is_unplaced(path):
        retry_while_in_use(shutil.rmtree, path + PARTIAL)
        return
    new, old = read_or_none(path + PARTIAL), read_or_none(current(path))
    if new and old and (new.run_id != old.run_id or old.scores.keys() - new.scores.keys()):
        set_aside(old.path, path)
    place(path)
    Path(current(path), UNPLACED).unlink()


def place(path: str) -> None:
    """Rename the snapshot that was just written to ``path``, or to its waiting name if refused."""
    partial, waiting = path + PARTIAL, path + WAITING
    if current(path) == waiting:  # a waiting snapshot must never be older than the one at the path
        replace(partial, waiting)
        with contextlib.suppress(RefusedError):
            replace(waiting, path)
        return
    try:
        replace(partial, path)
    except RefusedError as error:
        replace(partial, waiting)
        message = "%s cannot be replaced yet, so the new snapshot waits in %s: %s"
        logger.warning(message, shown(path), shown(waiting), error)


def replace(source: str, path: str) -> None:
    """Rename ``source`` to ``path``. The old snapshot goes only once the new one is synced."""
    finish_replacing(path)
    try:
        _vacate(path)
        retry_while_in_use(os.rename, source, path)
        sync(os.path.dirname(path))
    finally:
        with unless_refused(path + REPLACED):
            finish_replacing(path)


def _vacate(path: str) -> None:
    """Free ``path`` for a new snapshot, without deleting any file."""
    if read_or_none(path) is not None:
        retry_while_in_use(os.rename, path, path + REPLACED)
    elif is_occupied(path):
        _warn_of_strays(path, set_aside(path, path))
    elif os.path.isdir(path):
        retry_while_in_use(os.rmdir, path)  # Windows renames onto no folder, however empty


def finish_replacing(path: str) -> None:
    """Remove the snapshot that was replaced at ``path``, or put it back if no new one arrived."""
    old = path + REPLACED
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
    warn(message)
