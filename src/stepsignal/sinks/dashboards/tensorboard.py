"""The sink that writes TensorBoard's event files."""

from __future__ import annotations

import os
import time
from typing import Any, Mapping

from stepsignal.core.callback import Sink
from stepsignal.core.protocols import ProtectsParent
from stepsignal.process.rank import with_rank
from stepsignal.rows.window import Window
from stepsignal.sinks.dashboards.names import Names
from stepsignal.sinks.dashboards.points import Points
from stepsignal.support.extras import require
from stepsignal.support.paths import absolute, is_url, shown
from stepsignal.tracker import Tracker

_SUFFIX = ".stepsignal"
#: This and the run's id come before the suffix in a file's name, except in releases 0.1 and 0.2.
_RUN_MARK = ".run-"


class TensorBoard(Sink, ProtectsParent):
    """Writes the config, and the numbers and media of train and report rows, drawn against ``x``.

    What an earlier attempt wrote for the steps that are trained again is hidden.

    A folder holds one run, so a start from step 0 hides the run that was there. HParams keeps the
    folder's first config. A text is shown as a code block.

    ``x`` is "step", "epoch" or the name of a value. A row without that value is drawn at the last
    one. It is rounded to a whole number, and never goes back.
    """

    def __init__(self, directory: str | os.PathLike[str], x: str = "step") -> None:
        require("tensorboard", extra="tensorboard")
        given = with_rank(directory)
        self.directory = given if is_url(given) else absolute(given)  # its writer knows some URLs
        self._points = Points("TensorBoard", x, whole=True, rising=True)
        self._names = Names("TensorBoard")
        #: The last training step of this attempt, or None before its first.
        self._last_step: int | None = None

    def __enter__(self) -> TensorBoard:
        if not is_url(self.directory):  # so that a folder which cannot be written fails now
            os.makedirs(self.directory, exist_ok=True)
            if not os.access(self.directory, os.W_OK):
                raise PermissionError(f"TensorBoard cannot write to {self.directory}")
        self._writer: Any = None
        self._has_earlier_attempt = False
        #: The x of the reports that came before this attempt's first training row.
        self._early_report_x: int | None = None
        return self

    def __exit__(self, *details: object) -> None:
        if self._writer is not None:
            try:
                self._replace_reports(continues_training=False)
            finally:
                self._writer.close()

    def why_unable_to_branch(self, parent: Mapping[str, Any]) -> str | None:
        for name in map(os.path.basename, self._own_files()):
            if _RUN_MARK not in name or name.endswith(
                f"{_RUN_MARK}{parent.get('run_id')}{_SUFFIX}"
            ):
                return (
                    f"{shown(self.directory)} has an earlier run's curves, which a branch would "
                    "hide from its first step on; give the branch's TensorBoard another folder"
                )
        return None

    def _own_files(self) -> list[str]:
        from stepsignal.sinks.dashboards.events import event_files

        return [path for path in event_files(self.directory) if path.endswith(_SUFFIX)]

    def _open(self, tracker: Tracker) -> None:
        """Open the event file. This is put off, so that a refused resume leaves no file."""
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._writer is None:
            suffix = f"{_RUN_MARK}{tracker.run_id}{_SUFFIX}"
            self._writer = EventFileWriter(self.directory, 1000, filename_suffix=suffix)
            if len(self._own_files()) > 1:
                self._has_earlier_attempt = True

    def on_window(self, tracker: Tracker, window: Window) -> None:
        from stepsignal.sinks.dashboards import events

        self._open(tracker)
        steps, points = window.table.steps, self._points
        if self._last_step is not None:
            expected_from = self._last_step + 1 if window.phase == "train" else self._last_step
            if steps[0] < expected_from:  # the run has gone back
                self._begin_attempt()
        x_before = points.x if steps[0] == points.step + 1 else None
        found = list(points.of(window))
        if window.phase == "train" and points.x is not None:
            if self._last_step is None:
                first_x = found[0].x if found else points.x
                from_x = first_x if x_before is None else x_before + 1
                self._hide_earlier_attempt(steps[0], int(from_x))
            self._last_step = steps[-1]
        elif (
            window.phase == "report"
            and found
            and self._last_step is None
            and self._has_earlier_attempt
        ):
            self._early_report_x = int(found[0].x)
        if found:
            self._write_config(tracker, int(found[0].x))
        for point in found:
            self._writer.add_event(events.of_point(point, self._names.of))
        self._writer.flush()

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._write_config(tracker, int(self._points.x or 0))

    def state_dict(self) -> dict[str, Any]:
        return self._points.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._points.load_state_dict(state)
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        """Note that the run has resumed or gone back, so that steps may be written again."""
        self._last_step = None
        self._has_earlier_attempt = True
        self._points.send_config_again()

    def _write_config(self, tracker: Tracker, x: int) -> None:
        from stepsignal.sinks.dashboards import events

        config = self._points.new_config(tracker)
        if config:
            self._open(tracker)
            self._writer.add_event(events.of_config(config, x))

    def _hide_earlier_attempt(self, step: int, x: int) -> None:
        """Hide what an earlier attempt wrote from this attempt's first training step on."""
        # At a first start, the events there are those of the user's own writer.
        if step > 1 or self._has_earlier_attempt:
            self._replace_reports(continues_training=True)
            self._hide_from(x if step > 1 else min(x, 1))

    def _replace_reports(self, continues_training: bool) -> None:
        """Hide an earlier attempt's copies of the reports that came before training.

        Only a whole step can be hidden, so that step's newest events are then written again.
        """
        from stepsignal.sinks.dashboards import events

        x, self._early_report_x = self._early_report_x, None
        if x is not None:
            self._writer.flush()
            kept, has_later = events.newest_at(self.directory, x)
            if continues_training or not has_later:
                self._hide_from(x)
                for event in kept:
                    self._writer.add_event(event)

    def _hide_from(self, x: int) -> None:
        """Write a restart event, which makes TensorBoard drop the earlier events from ``x`` on."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        start = SessionLog(status=SessionLog.START)
        for _ in range(2):  # one of TensorBoard's readers ignores the first such event
            self._writer.add_event(Event(step=x, wall_time=time.time(), session_log=start))
