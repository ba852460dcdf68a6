"""Locks a run file, and tells a live writer from the lock that a dead machine has left."""

from __future__ import annotations

import io
import os
import platform
from time import monotonic, sleep

from stepsignal.storage import lock
from stepsignal.storage.runfile.meta import RUNNING, read_status
from stepsignal.support.errors import logger

#: An NFS server keeps a lost machine's lock until its lease ends, which often takes 90 seconds.
STALE_LOCK_SECONDS = 120.0
_POLL_SECONDS = 0.1


def open_when_free(path: str) -> io.FileIO:
    """Open and lock a run file. Wait for a lock whose holder shows no sign of life."""
    deadline = first_size = None
    while True:
        try:
            return lock.open_exclusively(path)
        except RuntimeError:
            status, size = read_status(path), os.path.getsize(path)
            runs_here = status.state == RUNNING and status.host == platform.node()
            if runs_here or lock.is_held_here(path) or first_size not in (None, size):
                raise
        if deadline is None:
            deadline, first_size = monotonic() + STALE_LOCK_SECONDS, size
            message = "%s is locked, perhaps by a machine that was lost; waiting up to %.0f s"
            logger.warning(message, path, STALE_LOCK_SECONDS)
        elif monotonic() > deadline:
            raise RuntimeError(
                f"{path} is still locked, although nothing writes to it. Either another run has it "
                "open, or an NFS server keeps the stale lock of a machine that was lost; give each "
                "run its own path, or try again once the server's lease has ended"
            )
        sleep(_POLL_SECONDS)
