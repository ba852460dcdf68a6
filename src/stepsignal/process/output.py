"""Keeps ``print`` working while a signal is held back, even if it killed our output's reader.

With ``python train.py | tee log``, Ctrl-C ends ``tee`` at once. The loop's next ``print`` would
then raise in the middle of a step, and the run could not be saved.
"""

from __future__ import annotations

import os
import stat
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Iterator

_STDOUT_AND_STDERR = (1, 2)
_LAST_OUTPUT_SECONDS = 0.2


def outlast_readers() -> ExitStack:
    """Send piped output through a thread that ignores write errors, until the result is closed."""
    undo = ExitStack()
    for descriptors in _pipes():
        original, (reader, writer) = os.dup(descriptors[0]), os.pipe()
        thread = threading.Thread(target=_forward, args=(reader, os.dup(original)), daemon=True)
        thread.start()
        undo.callback(thread.join, _LAST_OUTPUT_SECONDS)
        undo.callback(os.close, original)
        for descriptor in descriptors:
            os.dup2(writer, descriptor)
            undo.callback(os.dup2, original, descriptor)
        os.close(writer)
    return undo


def say_on_stderr(line: str) -> None:
    with suppress(Exception):  # a signal's handler may have interrupted another write
        print(line, file=sys.stderr, flush=True)


def _pipes() -> Iterator[list[int]]:
    """Yield, for each pipe or socket, those of stdout and stderr that write to it.

    If both write to the same one, they are forwarded together, so that their output stays in order.
    """
    found: dict[tuple[int, int], list[int]] = {}
    for descriptor in _STDOUT_AND_STDERR:
        with suppress(OSError):  # it is closed
            status = os.fstat(descriptor)
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                found.setdefault((status.st_dev, status.st_ino), []).append(descriptor)
    yield from found.values()


def _forward(reader: int, target: int) -> None:
    """Copy from one descriptor to the other, and drop whatever cannot be written."""
    for data in iter(lambda: os.read(reader, 2**16), b""):
        with suppress(OSError):
            while data:
                data = data[os.write(target, data) :]
    os.close(reader)
    os.close(target)
