"""Tells whether a write has failed for lack of space, and repeats it once some has been freed."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import traceback
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Callable, Iterator, TypeVar

from stepsignal.storage.local import append_whole, sync_file
from stepsignal.storage.remote import scratch
from stepsignal.support.paths import shown

_Result = TypeVar("_Result")

FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_PROBE_BYTES = 2**16


class NoSpaceError(OSError):
    """A snapshot does not fit. The message says how much it needs."""

    @property
    def is_disk_full(self) -> bool:
        """False if it is a limit on the size of one file that has been passed."""
        return self.errno in FULL_DISK


def write_with_room(
    write: Callable[[], _Result],
    staging: str,
    make_room: Callable[[], bool] | None,
    needed_bytes: Callable[[], int | None],
) -> _Result:
    """Call ``write``, which writes into the folder ``staging``, until it does not lack space.

    ``make_room`` returns whether it has freed any. It is None if other ranks write into that folder
    too, so that a write cannot be undone and repeated.
    """
    before = set(Path(staging).rglob("*"))
    while True:
        try:
            return write()
        except NoSpaceError:
            raise
        except Exception as error:
            code = _lack_named_by(error) or _lack_found_in(staging)
            if code is None:
                raise
            written = sum(_sizes_in(staging))
            for cause in _chain_of(error):  # its frames may hold a file open, and so its space
                traceback.clear_frames(cause.__traceback__)
            if make_room is not None:
                _remove_all_but(before, staging)  # at once, so that the run file finds room
            if make_room is None or code not in FULL_DISK or not make_room():
                raise _no_space(code, staging, needed_bytes(), written) from error


def _remove_all_but(paths: set[Path], folder: str) -> None:
    for path in sorted(set(Path(folder).rglob("*")) - paths, reverse=True):
        (path.rmdir if path.is_dir() and not path.is_symlink() else path.unlink)()


def _chain_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _lack_named_by(error: BaseException) -> int | None:
    """Return the system's code for a lack of space, which frameworks may give only as its text."""
    for cause, code in product(_chain_of(error), (*FULL_DISK, errno.EFBIG)):
        if getattr(cause, "errno", None) == code or os.strerror(code) in str(cause):
            return code
    return None


def _lack_found_in(staging: str) -> int | None:
    """Return that code if the disk takes no more, since PyTorch's error does not say why."""
    try:
        with tempfile.TemporaryFile(dir=staging, buffering=0) as probe:
            probe.seek(max(_sizes_in(staging), default=0))  # the limit may be on a file's size
            append_whole(probe, os.urandom(_PROBE_BYTES), 0)
            sync_file(probe.fileno())
    except OSError as error:
        return error.errno if error.errno in (*FULL_DISK, errno.EFBIG) else None
    return None


def _sizes_in(staging: str) -> Iterator[int]:
    for path in Path(staging).rglob("*"):
        with suppress(OSError):  # another rank may have renamed it
            if path.is_file():
                yield path.stat().st_size


def _no_space(code: int, staging: str, needed: int | None, written: int) -> NoSpaceError:
    need = f"about {_in_words(needed)}" if needed and needed >= written else None
    need = need or f"more than the {_in_words(written)} that fitted"
    if code in FULL_DISK:
        folder = shown(os.path.dirname(staging))
        cause = f"the disk of {folder} is full, and no older snapshot can be spared"
        remedy = "free some space, or lower keep"
        if scratch.holds(staging):
            remedy = "snapshots wait there for their upload, so set TMPDIR to a larger disk"
    else:
        cause, remedy = "a file is too large for this disk or process", "see ulimit -f"
    message = f"{os.strerror(code)}: {cause}. The snapshot needs {need}; {remedy}"
    return NoSpaceError(code, message)


def free_bytes(folder: str) -> float:
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        if usage.total:  # some network file systems report nothing but zeros
            return usage.free
    return float("inf")


def _in_words(size: int) -> str:
    for unit, power in (("GB", 9), ("MB", 6), ("kB", 3)):
        if size >= 10**power:
            return f"{size / 10**power:.1f} {unit}"
    return f"{size} bytes"
