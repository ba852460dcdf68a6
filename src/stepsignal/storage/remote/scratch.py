"""This process's private folder for the local copies of what is at a URL.

It lies in the temporary folder, and is removed at exit. What a killed process has left is removed
by the next one on that machine. Only a copy that could not be uploaded stays.
"""

from __future__ import annotations

import atexit
import io
import os
import platform
import re
import shutil
import tempfile
import threading
import zlib
from contextlib import suppress
from pathlib import Path

from stepsignal.storage import lock
from stepsignal.support.system import is_alive

_KEEP = ".keep"  # ends the name of an empty file beside a folder that must stay
_LOCK = "lock"

#: The folder and its locked file, by process. A forked child needs a folder of its own.
_FOLDERS: dict[int, tuple[str, io.FileIO]] = {}
_making = threading.Lock()


def path_of(name: str) -> str:
    """Return the path for a folder of copies. It is not created."""
    with _making:
        pid = os.getpid()
        if pid not in _FOLDERS or not os.path.isdir(_FOLDERS[pid][0]):
            prefix = f"stepsignal-{zlib.crc32(platform.node().encode()):08x}-"
            _clear_dead_folders(prefix)
            folder = tempfile.mkdtemp(prefix=f"{prefix}{pid}-")
            _FOLDERS[pid] = folder, lock.open_exclusively(os.path.join(folder, _LOCK))
        return os.path.join(_FOLDERS[pid][0], name)


def holds(path: str) -> bool:
    """Return whether a folder of copies is this process's own, and not another rank's."""
    return os.path.dirname(path) == _FOLDERS.get(os.getpid(), (None,))[0]


def keep(path: str) -> bool:
    """Have a folder of copies outlast this process. Return False if that was so already."""
    flag = Path(path + _KEEP)
    is_new = not flag.exists()
    with suppress(OSError):
        flag.touch()
    return is_new


def let_go(path: str) -> None:
    """Undo `keep`."""
    with suppress(OSError):
        os.remove(path + _KEEP)


def remove(path: str, even_if_kept: bool = False) -> None:
    if even_if_kept:
        let_go(path)
    if not os.path.exists(path + _KEEP):
        shutil.rmtree(path, ignore_errors=True)


def _clear_dead_folders(prefix: str) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        named = re.match(r"([0-9]+)-", folder.name[len(prefix) :])
        # A container that restarts may get the same process id again.
        if named and (int(named[1]) == os.getpid() or not is_alive(int(named[1]))):
            with suppress(OSError, RuntimeError):
                is_own = not hasattr(os, "getuid") or folder.lstat().st_uid == os.getuid()
                if is_own and not folder.is_symlink():
                    _clear(str(folder), lock.open_exclusively(str(folder / _LOCK)))


def _clear(folder: str, locked: io.FileIO) -> None:
    lock.release(locked)
    with suppress(OSError):
        for name in os.listdir(folder):
            remove(os.path.join(folder, name))
        os.remove(os.path.join(folder, _LOCK))
        os.rmdir(folder)


@atexit.register  # this runs after the hook that closes open runs, which is registered later
def _clear_own_folder() -> None:
    if os.getpid() in _FOLDERS:
        _clear(*_FOLDERS.pop(os.getpid()))
