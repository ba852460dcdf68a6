"""Calls to the local file system: retries while a file is in use, and syncs to the disk."""

from __future__ import annotations

import errno
import os
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from time import sleep
from typing import Any, Callable, Iterator, TypeVar

if sys.platform == "win32":
    _TO_SYNC = os.O_RDWR | 0x2000  # _O_OBTAIN_DIR
else:
    import fcntl

    _TO_SYNC = os.O_RDONLY

_Result = TypeVar("_Result")

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EBUSY, errno.ETXTBSY)
_PAUSES = (0.002, 0.01, 0.04, 0.15, 0.3)  # long enough for most readers and virus scanners
_FAILED_WRITES = (errno.EIO, errno.ENOSPC)
_collected_syncs: ContextVar[list[str] | None] = ContextVar("collected_syncs", default=None)


class RefusedError(PermissionError):
    """The system refuses access to a file for now, usually because another program has it open."""


def retry_while_in_use(
    action: Callable[..., _Result], *arguments: Any, once: bool = False
) -> _Result:
    """Call ``action``, and retry for half a second while the system refuses access.

    Then raise `RefusedError`. With ``once``, there is no retry.
    """
    pauses = [] if once else list(_PAUSES)
    while True:
        try:
            return action(*arguments)
        except OSError as error:
            if error.errno not in _REFUSALS:
                raise
            if not pauses:
                raise RefusedError(error.errno, error.strerror, error.filename) from error
        sleep(pauses.pop(0))


def check_removable(path: str) -> None:
    """Raise if Windows would refuse to remove a file because it is open. Nothing is changed."""
    os.rename(path, path)


def sync_file(descriptor: int) -> None:
    """Wait until an open file's data is on the disk."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache there
            return
        except OSError as error:  # network drives lack F_FULLFSYNC
            if error.errno in _FAILED_WRITES:
                raise
    os.fsync(descriptor)


def sync(path: str | os.PathLike[str]) -> None:
    """Wait until a file or a folder is on the disk."""
    try:
        descriptor = os.open(path, _TO_SYNC)
    except PermissionError:  # Windows cannot open a read-only file for syncing
        return
    try:
        sync_file(descriptor)
    except OSError as error:  # some network file systems cannot sync a folder
        if error.errno in _FAILED_WRITES or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def collecting_syncs() -> Iterator[list[str]]:
    """Yield a list of the paths that `put_off_sync` gets meanwhile. The caller must sync them."""
    paths: list[str] = []
    token = _collected_syncs.set(paths)
    try:
        yield paths
    finally:
        _collected_syncs.reset(token)


def put_off_sync(path: str) -> bool:
    """Leave a file's sync to the snapshot that is being taken. Return False if there is none."""
    paths = _collected_syncs.get()
    if paths is not None:
        paths.append(path)
    return paths is not None
