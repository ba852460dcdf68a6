"""The sink that writes the run file."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from time import monotonic, time
from typing import Any, Iterator, NamedTuple

from stepsignal.arrays.pending import MEDIA_IN_USE
from stepsignal.core.callback import Sink
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.repeats import Repeats
from stepsignal.process.rank import with_rank
from stepsignal.rows.window import Window
from stepsignal.storage.local import RefusedError
from stepsignal.storage.runfile.final_rows import FinalRows
from stepsignal.storage.runfile.format import encode_window
from stepsignal.storage.runfile.media import without_media, write_images
from stepsignal.storage.runfile.meta_writer import MetaWriter
from stepsignal.storage.runfile.reader import PathLike
from stepsignal.storage.runfile.writer import RunWriter
from stepsignal.support.errors import logger, raise_first
from stepsignal.support.paths import absolute
from stepsignal.tracker import Tracker

BACKLOG_BYTES = 64 * 2**20
RETRY_SECONDS = 30.0


class _Chunk(NamedTuple):
    lines: bytes
    train_steps: tuple[int, int] | None
    images: dict[str, bytes]

    @property
    def nbytes(self) -> int:
        return len(self.lines) + sum(map(len, self.images.values()))


class JsonLines(Sink):
    """Writes one row a line to ``path``, which `read_run` reads back.

    An existing run file is continued. Rows that new ones supersede move to a sibling file.
    Beside it lie ``<stem>.meta.json``, and any images in ``<stem>.media``.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = absolute(with_rank(path))
        self._writer: RunWriter | None = None
        self._backlog: deque[_Chunk] = deque()
        self._backlog_bytes = 0
        self._final_rows = FinalRows()
        # These are the tracker's, from its `on_begin` on.
        self._outcome: RunOutcome | None = None
        self._repeats: Repeats | None = None

    def __enter__(self) -> JsonLines:
        self._is_new = not os.path.lexists(self.path)
        self._writer = RunWriter(self.path)
        self._meta = MetaWriter(self._writer.path)
        self._described: object = None
        self._outcome, self._repeats, self._has_trained = None, None, False
        self._next_try = self._next_meta_try = 0.0  # after a refusal
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._catch_up(is_urgent=True)
            self._put_backlog_aside()
        finally:
            is_refused = self._outcome is None or self._outcome.is_refused
            if self._outcome is None or is_refused:
                self._meta.undo_writes()
            else:
                self._meta.write(**self._outcome.given(error)._asdict(), ended=time())
            writer, self._writer = self._writer, None
            if self._backlog:
                rows = sum(chunk.lines.count(b"\n") for chunk in self._backlog)
                logger.error("%d rows could not be written to %s", rows, self.path)
            if writer is not None:
                writer.close()
            if is_refused and self._is_new:
                with contextlib.suppress(OSError):
                    if not os.path.getsize(self.path):
                        os.remove(self.path)

    def on_begin(self, tracker: Tracker) -> None:
        self._outcome, self._repeats = RunOutcome.of(tracker), Repeats.of(tracker)
        if self._meta.start.get("phase") != "train" and not self._outcome.is_refused:
            self._meta.start.update(phase=tracker.phase, first_step=tracker.step)
            self._describe(tracker)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        steps = window.table.steps
        train_steps = (steps[0], steps[-1]) if window.phase == "train" else None
        plain, images = without_media(window, self.path) if MEDIA_IN_USE else (window, {})
        lines, refused = encode_window(plain)
        chunk = _Chunk(lines, train_steps, images)
        self._has_trained |= train_steps is not None
        if train_steps is None:
            self._final_rows.add(window.table.times)
        self._backlog.append(chunk)
        self._backlog_bytes += chunk.nbytes
        try:
            self._catch_up()
        finally:
            self._bound_backlog()
        self._describe(tracker)
        raise_first(refused)

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == self._meta.start.get("phase"):
            self._meta.start["last_step"] = tracker.step
            self._meta.describe(tracker.run_id, tracker.config, self._has_trained)
        if tracker.phase == "train" and self._writer is not None and self._writer.is_in_place():
            with self._surviving_refusal():
                self._writer.supersede_repeats(self._final_rows)

    def state_dict(self) -> dict[str, Any]:
        if self._writer is not None:
            with contextlib.suppress(OSError, ValueError):  # a full disk is reported by the writes
                if self._next_try:
                    self._catch_up(is_urgent=True)
                self._writer.sync()  # after a power cut, no snapshot is ahead of the file
        spans = self._final_rows.spans(before=self._repeats.replays_from if self._repeats else None)
        return {"settled": spans} if spans else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._final_rows = FinalRows(state.get("settled", ()))

    def _describe(self, tracker: Tracker) -> None:
        """A trainer's adapter may bring the total, the config or a resume after the begin."""
        total = tracker.expected_steps or self._meta.start.get("total_steps", 0)
        phase = self._meta.start.get("phase")
        now = phase, total, tracker.run_id, id(tracker.config), self._has_trained
        if now != self._described or (self._meta.is_behind and monotonic() > self._next_meta_try):
            self._next_meta_try = monotonic() + RETRY_SECONDS
            self._described = now
            self._meta.describe(tracker.run_id, tracker.config, self._has_trained)
            parent = RunIdentity.of(tracker).parent
            self._meta.write(total_steps=total, **({"parent": parent} if parent else {}))

    @contextlib.contextmanager
    def _surviving_refusal(self) -> Iterator[None]:
        try:
            yield
        except RefusedError as error:
            if not self._next_try:
                logger.warning("new rows wait until %s can be changed: %s", self.path, error)
            self._next_try = monotonic() + RETRY_SECONDS

    def _catch_up(self, is_urgent: bool = False) -> None:
        if is_urgent or monotonic() >= self._next_try:
            with self._surviving_refusal():
                self._write_backlog()
                self._next_try = 0.0

    def _put_backlog_aside(self) -> None:
        if self._backlog:
            aside = f"{self.path}.unwritten"
            with open(aside, "ab") as file:
                file.writelines(chunk.lines for chunk in self._backlog)
            self._backlog.clear()
            self._backlog_bytes = 0
            logger.error("%s could not be changed, so its newest rows are in %s", self.path, aside)

    def _write_backlog(self) -> None:
        if self._backlog and self._writer is not None and not self._writer.is_in_place():
            self._writer.abandon()
            self._writer = RunWriter(self.path)
            self._meta.write()
            logger.warning("%s was replaced or removed; writing goes on at that path", self.path)
        while self._backlog and self._writer is not None:
            lines, train_steps, images = self._backlog[0]
            write_images(images)
            if train_steps is None:
                self._writer.append(lines)
            else:
                self._writer.append_steps(lines, *train_steps, self._final_rows)
                self._final_rows = FinalRows()
            self._backlog_bytes -= self._backlog.popleft().nbytes

    def _bound_backlog(self) -> None:
        if self._backlog_bytes <= BACKLOG_BYTES:
            return
        rows = 0
        while self._backlog_bytes > BACKLOG_BYTES * 0.9:  # some slack, so that this logs rarely
            chunk = self._backlog.popleft()
            self._backlog_bytes -= chunk.nbytes
            rows += chunk.lines.count(b"\n")
        logger.error("the backlog for %s is full: dropped its oldest %d rows", self.path, rows)
