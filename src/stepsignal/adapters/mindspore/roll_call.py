"""Finds out whether all of a job's processes have come to one point, through a temporary file.

A collective cannot find that out. A rank that never comes to this point would answer it with its
next collective for gradients.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from typing import IO, Any, Iterator

_POLL_SECONDS = 0.02
_STALE_SECONDS = 2.0  # an entry that is not renewed for this long belongs to a killed process


def roll_call(job: str, rank: int, size: int, answer: str, seconds: float) -> list[str] | None:
    """Return every rank's answer, or None unless all ranks come within ``seconds``.

    Either all ranks get the answers, or none does.
    """
    digest = hashlib.sha256(f"{os.getuid()} {job} {size}".encode()).hexdigest()[:24]
    path = os.path.join(tempfile.gettempdir(), f"stepsignal-ranks-{digest}")
    deadline = time.monotonic() + seconds
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb+", 0) as file:
        while True:
            with _locked(file) as present:
                if len(present) < size:  # once all ranks are present, the entries never change
                    now = time.time()
                    is_late = time.monotonic() > deadline
                    # An entry is [time, answer]. A time of 0 makes it stale, which withdraws it.
                    present[str(rank)] = [0 if is_late else now, answer]
                    for key in [key for key in present if present[key][0] < now - _STALE_SECONDS]:
                        del present[key]
                    if len(present) in (0, size):
                        with suppress(FileNotFoundError):
                            os.remove(path)  # ranks that have it open can still read it
                    if is_late:
                        return None
                if len(present) == size:
                    return [present[str(member)][1] for member in range(size)]
            time.sleep(_POLL_SECONDS)


@contextmanager
def _locked(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Lock the file, yield its entries by rank, and write them back after the block."""
    import fcntl  # Windows has neither this nor msrun

    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        file.seek(0)
        present = json.loads(file.read() or "{}")
        yield present
        file.seek(0)
        file.truncate(file.write(json.dumps(present).encode()))
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)
