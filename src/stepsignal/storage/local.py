"""Calls to the local file system: retries while a file is in use, and syncs to the disk."""

from __future__ import annotations

import errno
import io
import os
import sys
from time import sleep
from typing import Any, Callable, TypeVar

from stepsignal.support.errors import naming_path

if sys.platform == "win32":
    _TO_SYNC = os.O_RDWR | 0x2000  # _O_OBTAIN_DIR
else:
    import fcntl

    _TO_SYNC = os.O_RDONLY

_Result = TypeVar("_Result")

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EBUSY, errno.ETXTBSY)
_PAUSES = (0.002, 0.01, 0.04, 0.15, 0.3)  # long enough for most readers and virus scanners
_FAILED_WRITES = (errno.EIO, errno.ENOSPC)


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


def append_whole(file: io.FileIO, data: bytes, size_on_failure: int) -> None:
    """Append all of ``data``, or cut the file back to ``size_on_failure`` and raise."""
    try:
        written = file.write(data)
        while written < len(data):
            written += file.write(data[written:])
    except BaseException:
        file.truncate(size_on_failure)
        with naming_path(str(file.name)):
            raise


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
