"""The sink that writes the run file."""

from __future__ import annotations

import os
from collections import deque
from typing import NamedTuple

from stepsignal.core.callback import Sink
from stepsignal.core.failures import logger
from stepsignal.core.tracker import Tracker
from stepsignal.core.window import Window, table_of
from stepsignal.sinks.runfile.format import encode_window
from stepsignal.sinks.runfile.reader import PathLike
from stepsignal.sinks.runfile.writer import RunWriter

BACKLOG_BYTES = 64 * 2**20


class _Chunk(NamedTuple):
    lines: bytes
    train_steps: tuple[int, int] | None


class JsonLines(Sink):
    """Writes one row a line to ``path``, which `read_run` reads back.

    An existing run file is continued. Rows that new ones supersede move to a sibling file.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        self._writer: RunWriter | None = None
        self._backlog: deque[_Chunk] = deque()
        self._backlog_bytes = 0

    def __enter__(self) -> JsonLines:
        self._writer = RunWriter(self.path)
        return self

    def __exit__(self, *details: object) -> None:
        try:
            self._catch_up()
        finally:
            writer, self._writer = self._writer, None
            if self._backlog:
                rows = sum(chunk.lines.count(b"\n") for chunk in self._backlog)
                logger.error("%d rows could not be written to %s", rows, self.path)
            if writer is not None:
                writer.close()

    def on_window(self, tracker: Tracker, window: Window) -> None:
        steps = table_of(window).steps
        train_steps = (steps[0], steps[-1]) if window.phase == "train" else None
        chunk = _Chunk(encode_window(window), train_steps)
        self._backlog.append(chunk)
        self._backlog_bytes += len(chunk.lines)
        try:
            self._catch_up()
        finally:
            self._bound_backlog()

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train" and self._writer is not None:
            self._writer.supersede_repeats()

    def _catch_up(self) -> None:
        while self._backlog and self._writer is not None:
            self._writer.append(*self._backlog[0])
            self._backlog_bytes -= len(self._backlog.popleft().lines)

    def _bound_backlog(self) -> None:
        if self._backlog_bytes <= BACKLOG_BYTES:
            return
        rows = 0
        while self._backlog_bytes > BACKLOG_BYTES * 0.9:  # some slack, so that this logs rarely
            lines = self._backlog.popleft().lines
            self._backlog_bytes -= len(lines)
            rows += lines.count(b"\n")
        logger.error("the backlog for %s is full: dropped its oldest %d rows", self.path, rows)
