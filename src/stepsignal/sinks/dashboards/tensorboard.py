"""The sink that writes TensorBoard's event files."""

from __future__ import annotations

import os
from typing import Any

from stepsignal.core.callback import Sink
from stepsignal.core.tracker import Tracker
from stepsignal.process.rank import with_rank
from stepsignal.rows.window import Window
from stepsignal.sinks.dashboards.points import Points
from stepsignal.support.extras import require
from stepsignal.support.paths import absolute, is_url


class TensorBoard(Sink):
    """Writes each number of the train and report rows as a scalar, beside any events there."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        require("tensorboard", extra="tensorboard")
        given = with_rank(directory)
        self.directory = given if is_url(given) else absolute(given)  # its writer knows some URLs
        self._points = Points("TensorBoard")
        self._last_step: int | None = None

    def __enter__(self) -> TensorBoard:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer: Any = EventFileWriter(self.directory, max_queue_size=1000)
        return self

    def __exit__(self, *details: object) -> None:
        self._writer.close()

    def on_window(self, tracker: Tracker, window: Window) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if window.phase == "train":
            self._mark_restart(window)
        for step, time, values in self._points.of(window):
            event = Event(step=step, wall_time=time)
            for name, value in values.items():
                event.summary.value.add(tag=name, simple_value=value)
            self._writer.add_event(event)
        self._writer.flush()

    def _mark_restart(self, window: Window) -> None:
        """Have TensorBoard hide what an earlier attempt wrote from this step on."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        steps, _, times, _ = window.table
        if steps[0] > 1 if self._last_step is None else steps[0] <= self._last_step:
            start = SessionLog(status=SessionLog.START)
            for _ in range(2):  # one of its readers passes over the first such mark
                self._writer.add_event(Event(step=steps[0], wall_time=times[0], session_log=start))
        self._last_step = steps[-1]
