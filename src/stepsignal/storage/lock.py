"""Locks a file for a single writer. The system drops the lock when that process dies.

The lock lies on the file itself, so that it needs no second file and is never left behind.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import sys
import weakref
from typing import Any

from stepsignal.storage.local import retry_while_in_use

_held: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes.wintypes import HANDLE

    #: On Windows a lock also keeps readers out, so it is put on this byte, which no file reaches.
    _FAR_BYTE = 2**62
    _ERROR_LOCK_VIOLATION = 33
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)

    def _far_byte_of(file: io.FileIO) -> tuple[Any, ...]:
        return HANDLE(msvcrt.get_osfhandle(file.fileno())), 0, _FAR_BYTE >> 32, 1, 0

    def _try_lock(file: io.FileIO) -> bool:
        """Return False if another writer has the lock. Without support for locks, return True."""
        is_locked = bool(_kernel.LockFile(*_far_byte_of(file)))
        return is_locked or ctypes.get_last_error() != _ERROR_LOCK_VIOLATION

    def _unlock(file: io.FileIO) -> None:
        _kernel.UnlockFile(*_far_byte_of(file))

else:
    import fcntl

    def _try_lock(file: io.FileIO) -> bool:
        """Return False if another writer has the lock. Without support for locks, return True."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def _unlock(file: io.FileIO) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)


def open_exclusively(path: str) -> io.FileIO:
    """Open and lock a file for appending. Raise RuntimeError if another writer has the lock."""
    while True:
        file = retry_while_in_use(io.FileIO, path, "a+")
        if not _try_lock(file):
            file.close()
            raise RuntimeError(
                f"{path} is being written by another run; give each run its own path, and the "
                "ranks of one run a Tracker(group=...), or {rank} in the path"
            )
        if is_at(file, path):
            _held.add(file)
            return file
        file.close()  # its last writer replaced or removed it while we were opening it


def is_held_here(path: str) -> bool:
    """Return whether this process has the lock on a file."""
    return any(not file.closed and is_at(file, path) for file in list(_held))


def is_at(file: io.FileIO, path: str) -> bool:
    """Return whether ``path`` still names the open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return False


def release(file: io.FileIO) -> None:
    """Unlock and close a file. It may be closed already."""
    if not file.closed:
        _unlock(file)  # a child forked a moment ago may still share the lock
    file.close()


def shed_inherited_lock(path: str) -> None:
    """Replace a file that this process has just written by a copy, if it is still locked.

    A library may lock a file while it writes. A process that another thread forks in that time
    inherits the lock, and keeps it for as long as it lives.
    """
    with io.FileIO(path, "r+") as file:
        if _try_lock(file):
            _unlock(file)
            return
    copy = shutil.copyfile(path, f"{path}.copy")
    os.replace(copy, path)


def _close_inherited() -> None:
    """Close the locked files in a forked child.

    Otherwise a worker that outlives its killed parent would keep the resumed run locked out.
    """
    for file in list(_held):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
