"""Opens a file for one writer alone. The system drops the lock when that process dies."""

from __future__ import annotations

import io
import os
import weakref

from stepsignal.support import system

_held: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def open_exclusively(path: str) -> io.FileIO:
    while True:
        file = system.patiently(io.FileIO, path, "a+")
        if not system.lock(file):
            file.close()
            raise RuntimeError(
                f"{path} is being written by another run; give each run its own path, and the "
                "ranks of one run a Tracker(group=...), or {rank} in the path"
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


def release(file: io.FileIO) -> None:
    if not file.closed:
        system.unlock(file)  # a child forked a moment ago may still share it
    file.close()


def _close_inherited() -> None:
    """A worker that outlives a killed parent must not keep the resumed run locked out."""
    for file in list(_held):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
