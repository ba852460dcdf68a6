"""Opens a file for one writer alone. The system drops the lock when that process dies."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import weakref

if sys.platform != "win32":
    import fcntl

_held: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def open_exclusively(path: str) -> io.FileIO:
    while True:
        file = io.FileIO(path, "a+")
        if not _lock(file):
            file.close()
            raise RuntimeError(
                f"{path} is being written by another run; give each run its own path"
            )
        if is_at(file, path):
            _held.add(file)
            return file
        file.close()  # its last writer replaced or removed it while we were opening it


def is_at(file: io.FileIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _lock(file: io.FileIO) -> bool:
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            pass  # some cluster file systems have no locks
    return True


def release(file: io.FileIO) -> None:
    if sys.platform != "win32" and not file.closed:
        with contextlib.suppress(OSError):  # a child forked a moment ago may still share it
            fcntl.flock(file, fcntl.LOCK_UN)
    file.close()


def _close_inherited() -> None:
    """A worker that outlives a killed parent must not keep the resumed run locked out."""
    for file in list(_held):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
