"""What differs between Linux, macOS and Windows, and between their file systems.

The locks are our own: they lie on the run file itself, and must leave it readable everywhere.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import sys
import weakref
from time import sleep
from typing import TYPE_CHECKING, Any, Callable, TypeVar

import numpy as np

if TYPE_CHECKING:  # the core imports this module, and needs no shared memory
    import mmap

_Result = TypeVar("_Result")

#: Without them a process is ended unasked, and only Ctrl-C can be heard.
HAS_POSIX_SIGNALS = os.name == "posix"

_REFUSALS = (errno.EACCES, errno.EPERM, errno.EBUSY, errno.ETXTBSY)
_PAUSES = (0.002, 0.01, 0.04, 0.15, 0.3)  # a reader or a virus scanner is mostly gone by then
_FAILED_WRITES = (errno.EIO, errno.ENOSPC)
#: Where a lock also keeps readers out, it is put on this byte, which no file reaches.
_FAR_BYTE = 2**62


class RefusedError(PermissionError):
    """The system will not let us touch a file for now: mostly, another program has it open."""


def patiently(action: Callable[..., _Result], *arguments: Any, once: bool = False) -> _Result:
    """Try for half a second, or ``once``, and then raise `RefusedError`."""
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


def array_of(values: Any) -> Any:
    """Of Python's numbers. NumPy 1 on Windows would give integers 32 bits, and sums would wrap."""
    array = np.array(values)
    return array.astype(np.int64) if array.dtype == np.int32 else array


def check_removable(path: str) -> None:
    """Windows refuses this for a file that is open. It changes nothing on any system."""
    os.rename(path, path)


def sync_file(descriptor: int) -> None:
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache there
            return
        except OSError as error:  # network drives do not have it
            if error.errno in _FAILED_WRITES:
                raise
    os.fsync(descriptor)


def sync(path: str | os.PathLike[str]) -> None:
    """Of a file or a folder."""
    try:
        descriptor = os.open(path, _TO_SYNC)
    except PermissionError:  # on Windows, a read-only file
        return
    try:
        sync_file(descriptor)
    except OSError as error:  # some network file systems cannot sync a folder
        if error.errno in _FAILED_WRITES or not os.path.isdir(path):
            raise
    finally:
        os.close(descriptor)


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE

    _TO_SYNC = os.O_RDWR | 0x2000  # _O_OBTAIN_DIR
    _ERROR_ACCESS_DENIED, _ERROR_LOCK_VIOLATION, _SYNCHRONIZE = 5, 33, 0x100000
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.OpenProcess.restype = HANDLE

    def _far_byte_of(file: io.FileIO) -> tuple[Any, ...]:
        return HANDLE(msvcrt.get_osfhandle(file.fileno())), 0, _FAR_BYTE >> 32, 1, 0

    def lock(file: io.FileIO) -> bool:
        """False if another has it. Where there are no locks, everybody gets one."""
        is_locked = bool(_kernel.LockFile(*_far_byte_of(file)))
        return is_locked or ctypes.get_last_error() != _ERROR_LOCK_VIOLATION

    def unlock(file: io.FileIO) -> None:
        _kernel.UnlockFile(*_far_byte_of(file))

    def is_alive(pid: int) -> bool:
        """``os.kill(pid, 0)`` would send a Ctrl-C here."""
        process = HANDLE(_kernel.OpenProcess(_SYNCHRONIZE, False, DWORD(pid)))
        if not process:
            return ctypes.get_last_error() == _ERROR_ACCESS_DENIED
        try:
            return bool(_kernel.WaitForSingleObject(process, 0))
        finally:
            _kernel.CloseHandle(process)

    def new_shared_memory(size: int, owner: object) -> tuple[str, mmap.mmap]:
        """It has a name and no file, since a file that is mapped could not be removed."""
        address = f"stepsignal-{os.urandom(16).hex()}"
        return address, shared_memory_at(address, size)

    def shared_memory_at(address: str, size: int) -> mmap.mmap:
        import mmap

        return mmap.mmap(-1, size, tagname=address)

else:
    import fcntl

    _TO_SYNC = os.O_RDONLY

    def lock(file: io.FileIO) -> bool:
        """False if another has it. Where there are no locks, everybody gets one."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def unlock(file: io.FileIO) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)

    def is_alive(pid: int) -> bool:
        try:
            os.kill(pid, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, PermissionError)
        return True

    def new_shared_memory(size: int, owner: object) -> tuple[str, mmap.mmap]:
        """Return the address by which other processes find it while ``owner`` lives, too."""
        import mmap
        import tempfile

        descriptor, path = tempfile.mkstemp(prefix="stepsignal-")
        os.write(descriptor, bytes(size))
        address = f"/proc/{os.getpid()}/fd/{descriptor}"
        if os.path.exists(address):
            os.remove(path)  # so that not even a kill leaves it behind
            weakref.finalize(owner, os.close, descriptor).atexit = False
        else:
            address = path
            weakref.finalize(owner, _remove, descriptor, path, os.getpid())
        return address, mmap.mmap(descriptor, size)

    def _remove(descriptor: int, path: str, creator: int) -> None:
        os.close(descriptor)
        if os.getpid() == creator:
            with contextlib.suppress(OSError):
                os.remove(path)

    def shared_memory_at(address: str, size: int) -> mmap.mmap:
        import mmap

        if os.path.getsize(address) != size:
            raise FileNotFoundError(f"{address} is another file by now")
        with open(address, "r+b") as file:
            return mmap.mmap(file.fileno(), size)
