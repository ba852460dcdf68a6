"""The sink that writes the run file."""

from __future__ import annotations

import contextlib
from collections import deque
from typing import Any, NamedTuple

from stepsignal.core.callback import Sink
from stepsignal.core.state import RunState
from stepsignal.core.tracker import Tracker
from stepsignal.process.handlers import is_signal_name
from stepsignal.process.rank import with_rank
from stepsignal.rows.window import Window
from stepsignal.storage.runfile import status
from stepsignal.storage.runfile.format import encode_window
from stepsignal.storage.runfile.reader import PathLike
from stepsignal.storage.runfile.settled import SettledRows
from stepsignal.storage.runfile.writer import RunWriter
from stepsignal.support.errors import logger
from stepsignal.support.paths import absolute

BACKLOG_BYTES = 64 * 2**20


class _Chunk(NamedTuple):
    lines: bytes
    train_steps: tuple[int, int] | None


class JsonLines(Sink):
    """Writes one row a line to ``path``, which `read_run` reads back.

    An existing run file is continued. Rows that new ones supersede move to a sibling file.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = absolute(with_rank(path))
        self._writer: RunWriter | None = None
        self._backlog: deque[_Chunk] = deque()
        self._backlog_bytes = 0
        self._settled = SettledRows()
        self._state: RunState | None = None

    def __enter__(self) -> JsonLines:
        self._writer = RunWriter(self.path)
        self._total: int | None = None
        self._stop_reason = ""
        self._write_status(status.RUNNING)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._catch_up()
        finally:
            reason = self._stop_reason if error is None else type(error).__name__
            cut_off = error is not None or is_signal_name(reason)
            self._write_status(status.INTERRUPTED if cut_off else status.FINISHED, reason)
            writer, self._writer = self._writer, None
            if self._backlog:
                rows = sum(chunk.lines.count(b"\n") for chunk in self._backlog)
                logger.error("%d rows could not be written to %s", rows, self.path)
            if writer is not None:
                writer.close()

    def on_window(self, tracker: Tracker, window: Window) -> None:
        steps = window.table.steps
        train_steps = (steps[0], steps[-1]) if window.phase == "train" else None
        chunk = _Chunk(encode_window(window), train_steps)
        if train_steps is None:
            self._state = tracker.internals.state
            self._settled.add(window.table.times)
        self._backlog.append(chunk)
        self._backlog_bytes += len(chunk.lines)
        try:
            self._catch_up()
        finally:
            self._bound_backlog()
        total = tracker.expected_steps or self._total
        if total != self._total:
            self._total = total
            self._write_status(status.RUNNING)

    def on_end(self, tracker: Tracker) -> None:
        self._stop_reason = tracker.stop_reason or ""
        if tracker.phase == "train" and self._writer is not None and self._writer.is_in_place():
            self._writer.supersede_repeats(self._settled)

    def state_dict(self) -> dict[str, Any]:
        if self._writer is not None:
            with contextlib.suppress(OSError, ValueError):  # a full disk is reported by the writes
                self._writer.sync()  # after a power cut, no snapshot is ahead of the file
        spans = self._settled.spans(before=self._state.replays_from if self._state else None)
        return {"settled": spans} if spans else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._settled = SettledRows(state.get("settled", ()))

    def _write_status(self, state: str, reason: str = "") -> None:
        if self._writer is not None:
            status.write_status(self._writer.path, state, reason, self._total)

    def _catch_up(self) -> None:
        if self._backlog and self._writer is not None and not self._writer.is_in_place():
            self._writer.abandon()
            self._writer = RunWriter(self.path)
            self._write_status(status.RUNNING)
            logger.warning("%s was replaced or removed; writing goes on at that path", self.path)
        while self._backlog and self._writer is not None:
            lines, train_steps = self._backlog[0]
            if train_steps is None:
                self._writer.append(lines)
            else:
                self._writer.append_steps(lines, *train_steps, self._settled)
                self._settled = SettledRows()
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
