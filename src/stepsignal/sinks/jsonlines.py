"""The sink that writes the run file."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from functools import partial
from time import monotonic, time
from typing import Any, NamedTuple

from stepsignal.arrays.pending import MEDIA_IN_USE
from stepsignal.core.callback import Sink
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.repeats import Repeats
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.saves import Saves
from stepsignal.process.rank import with_rank
from stepsignal.rows.window import Window
from stepsignal.storage.local import RefusedError, sync
from stepsignal.storage.remote.store import require_driver
from stepsignal.storage.runfile.final_rows import FinalRows
from stepsignal.storage.runfile.format import encode_window
from stepsignal.storage.runfile.media import without_media, write_images
from stepsignal.storage.runfile.meta_writer import MetaWriter
from stepsignal.storage.runfile.mirror import Mirror
from stepsignal.storage.runfile.reader import PathLike
from stepsignal.storage.runfile.writer import RunWriter
from stepsignal.support.errors import attempt, logger, raise_first
from stepsignal.support.paths import absolute, is_url
from stepsignal.support.prerequisites import put_off
from stepsignal.tracker import Tracker

BACKLOG_BYTES = 64 * 2**20
RETRY_SECONDS = 30.0


class _Chunk(NamedTuple):
    """One encoded window. A training window also has its first and last step."""

    lines: bytes
    train_steps: tuple[int, int] | None
    images: dict[str, bytes]

    @property
    def nbytes(self) -> int:
        return len(self.lines) + sum(map(len, self.images.values()))


class JsonLines(Sink):
    """Writes one row a line to ``path``, which `read_run` reads back.

    An existing run file is continued. Rows that new ones supersede move to a sibling file.
    Beside the run file are ``<stem>.meta.json``, and any images in ``<stem>.media``.

    If ``path`` is a URL, the new rows are uploaded about once a minute, with each snapshot, and at
    the end.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = absolute(with_rank(path))
        if is_url(self.path):
            require_driver(self.path)
        # These are set only during a run, and the mirror only for a URL.
        self._writer: RunWriter | None = None
        self._mirror: Mirror | None = None
        #: The windows that are yet to be written. They pile up while writing fails.
        self._backlog: deque[_Chunk] = deque()
        self._backlog_bytes = 0
        self._final_rows = FinalRows()
        # These parts of the tracker are kept from `on_begin` on, for methods that get no tracker.
        self._outcome: RunOutcome | None = None
        self._repeats: Repeats | None = None

    def __enter__(self) -> JsonLines:
        self._mirror = Mirror(self.path) if is_url(self.path) else None
        self._local_path = self.path if self._mirror is None else self._mirror.path
        self._is_new = not os.path.lexists(self._local_path)
        try:
            self._writer = RunWriter(self._local_path, self.path if self._mirror else None)
        except BaseException:
            self._close_mirror(is_refused=True)
            raise
        self._meta = MetaWriter(self._writer.path)
        self._meta.note_kill(self._writer.last_train_step)
        self._described: object = None
        self._outcome = self._repeats = None
        self._has_trained = False
        # When to try again, after the system has refused to change the run file or the meta file.
        self._next_try = self._next_meta_try = 0.0
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_refused = self._outcome is None or self._outcome.is_refused
        errors: list[BaseException] = []
        attempt(errors, self._try_writing_backlog, True)
        attempt(errors, self._spill_backlog)
        attempt(errors, self._close_files, error, is_refused)
        attempt(errors, self._close_mirror, is_refused)
        raise_first(errors)

    def _close_files(self, error: BaseException | None, is_refused: bool) -> None:
        writer, self._writer = self._writer, None
        try:
            if self._outcome is None or is_refused:
                self._meta.undo_writes()
            else:
                self._meta.write(**self._outcome.given(error)._asdict(), ended=time())
            if self._backlog:
                rows = sum(chunk.lines.count(b"\n") for chunk in self._backlog)
                logger.error("%d rows could not be written to %s", rows, self.path)
        finally:
            if writer is not None:
                writer.close()
        if is_refused and self._is_new:
            with contextlib.suppress(OSError):
                if not os.path.getsize(self._local_path):
                    os.remove(self._local_path)

    def _close_mirror(self, is_refused: bool) -> None:
        mirror, self._mirror = self._mirror, None
        if mirror is not None:
            mirror.close(is_refused)

    def on_begin(self, tracker: Tracker) -> None:
        self._outcome, self._repeats = RunOutcome.of(tracker), Repeats.of(tracker)
        if self._meta.start.get("phase") != "train" and not self._outcome.is_refused:
            self._meta.start.update(phase=tracker.phase, first_step=tracker.step)
            self._update_meta(tracker)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        steps = window.table.steps
        train_steps = (steps[0], steps[-1]) if window.phase == "train" else None
        plain, images = without_media(window, self._local_path) if MEDIA_IN_USE else (window, {})
        lines, refused = encode_window(plain)
        errors: list[BaseException] = [*refused]
        chunk = _Chunk(lines, train_steps, images)
        if train_steps is not None and not self._has_trained:
            self._note_resume(tracker)
            self._has_trained = True
            self._warn_of_lost_rows(tracker)
        if train_steps is None:
            self._final_rows.add(window.table.times)
        self._backlog.append(chunk)
        self._backlog_bytes += chunk.nbytes
        try:
            self._try_writing_backlog()
        finally:
            self._bound_backlog()
        self._update_meta(tracker)
        if self._mirror is not None:
            attempt(errors, self._mirror.note_window)
        raise_first(errors)

    def _note_resume(self, tracker: Tracker) -> None:
        """Note a resume, which a trainer's adapter may have made after ``on_begin``."""
        resumes, start = Resumes.of(tracker), self._meta.start
        if not self._has_trained:
            start["first_step"] = start.get("first_step") or resumes.loaded_step or 0
            start["has_resumed"] = resumes.loaded_step == start["first_step"]

    def _warn_of_lost_rows(self, tracker: Tracker) -> None:
        """Before the first training rows, warn if the file ends before a resumed snapshot."""
        resumes = Resumes.of(tracker)
        if self._writer is None or not resumes.has_resumed or RunIdentity.of(tracker).parent:
            return
        last = max(self._writer.last_train_step(), self._meta.branched_at)
        if last < (resumes.loaded_step or 0):
            message = "the run resumes at step %d, but %s lacks its rows from step %d to there"
            logger.warning(message, resumes.loaded_step, self.path, last + 1)

    def on_snapshot(self, tracker: Tracker, path: str) -> None:
        self._meta.start["snapshots"] = Saves.of(tracker).saved_steps
        self._update_meta(tracker)

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == self._meta.start.get("phase"):
            self._note_resume(tracker)
            self._meta.start["last_step"] = tracker.step
            self._meta.describe(tracker.run_id, tracker.config, self._has_trained)
        if tracker.phase == "train" and self._writer is not None and not self._is_replaced():
            try:
                self._writer.supersede_repeats(self._final_rows)
            except RefusedError as refusal:
                self._retry_later(refusal)

    def state_dict(self) -> dict[str, Any]:
        """Sync the file to disk, and return which of its last rows no resume will repeat."""
        if self._writer is not None:
            with contextlib.suppress(OSError, ValueError):  # a full disk is reported by the writes
                if self._next_try:
                    self._try_writing_backlog(is_urgent=True)
                # After a power cut, no snapshot may be ahead of the file.
                if self._mirror is None:
                    if not put_off(partial(sync, self._writer.path)):
                        self._writer.sync()
                elif not put_off(self._mirror.upload):
                    self._mirror.upload_soon()
        replays_from = self._repeats.replays_from if self._repeats else None
        spans = self._final_rows.spans(before=replays_from)
        return {"settled": spans} if spans else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._final_rows = FinalRows(state.get("settled", ()))

    def _update_meta(self, tracker: Tracker) -> None:
        """Write the meta file if what it says of the run has changed, or if its last write failed.

        A trainer's adapter may bring the total, the config or a resume after ``on_begin``.
        """
        total = tracker.expected_steps or self._meta.start.get("total_steps", 0)
        phase = self._meta.start.get("phase")
        last_saved = self._meta.start.get("snapshots", ())[-1:]
        facts = phase, total, tracker.run_id, id(tracker.config), self._has_trained, last_saved
        if facts != self._described or (self._meta.is_behind and monotonic() > self._next_meta_try):
            self._next_meta_try = monotonic() + RETRY_SECONDS
            self._described = facts
            self._meta.describe(tracker.run_id, tracker.config, self._has_trained)
            parent = RunIdentity.of(tracker).parent
            self._meta.write(total_steps=total, **({"parent": parent} if parent else {}))

    def _retry_later(self, refusal: RefusedError) -> None:
        if not self._next_try:
            logger.warning("new rows wait until %s can be changed: %s", self.path, refusal)
        self._next_try = monotonic() + RETRY_SECONDS

    def _try_writing_backlog(self, is_urgent: bool = False) -> None:
        """Write the backlog. After a refusal, wait for the next try unless it is urgent."""
        if is_urgent or monotonic() >= self._next_try:
            try:
                self._write_backlog()
                self._next_try = 0.0
            except RefusedError as refusal:
                self._retry_later(refusal)

    def _spill_backlog(self) -> None:
        """Append the rows that the run file could not take to a file beside it."""
        if self._backlog:
            spill_path = f"{self._local_path}.unwritten"
            with open(spill_path, "ab") as file:
                file.writelines(chunk.lines for chunk in self._backlog)
            self._backlog.clear()
            self._backlog_bytes = 0
            logger.error(
                "%s could not be changed, so its newest rows are in %s", self.path, spill_path
            )

    def _is_replaced(self) -> bool:
        """Return whether another program has changed the file. A mirror's file is private."""
        return self._mirror is None and self._writer is not None and not self._writer.is_in_place()

    def _write_backlog(self) -> None:
        if self._backlog and self._writer is not None and self._is_replaced():
            self._writer.abandon()
            self._writer = RunWriter(self.path)
            self._meta.write()
            logger.warning("%s was replaced or removed; writing goes on at that path", self.path)
        while self._backlog and self._writer is not None:
            lines, train_steps, images = self._backlog[0]
            write_images(images)
            if images and self._mirror is not None:
                self._mirror.add_images(images)
            if train_steps is None:
                self._writer.append(lines)
            else:
                self._writer.append_steps(lines, *train_steps, self._final_rows)
                self._final_rows = FinalRows()
            self._backlog_bytes -= self._backlog.popleft().nbytes

    def _bound_backlog(self) -> None:
        """Drop the oldest rows if the backlog has grown too large."""
        if self._backlog_bytes <= BACKLOG_BYTES:
            return
        rows = 0
        while self._backlog_bytes > BACKLOG_BYTES * 0.9:  # some slack, so that this logs rarely
            chunk = self._backlog.popleft()
            self._backlog_bytes -= chunk.nbytes
            rows += chunk.lines.count(b"\n")
        logger.error("the backlog for %s is full: dropped its oldest %d rows", self.path, rows)
