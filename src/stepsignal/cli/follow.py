"""Keeps up with a run file that another process is writing."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepsignal.cli.rate import StepRate
from stepsignal.plotting.curve import Curve, as_floats, is_drawable
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.storage.runfile.meta import RUNNING, read_status
from stepsignal.storage.runfile.reader import as_text, parse_line
from stepsignal.storage.runfile.source import open_source

_POINTS_AT_ONCE = 10_000


class Follower:
    """The latest position, values and speed of a run, and the curve of one of its names."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name
        self.status = read_status(path)
        self._start()

    def _start(self) -> None:
        """Open the file at its beginning, and forget what was read before."""
        self._source = open_source(self.path)
        self._file = as_text(self._source)
        self._unfinished_line = ""
        self._line_number = 0
        self.step = self.epoch = 0
        self.latest: dict[str, Any] = {}
        self._curve = Curve(400)
        #: The steps and the values that the curve has not been given yet.
        self._new_points: list[tuple[int, float]] = []
        self.speed = StepRate(half_life_seconds=300)

    def close(self) -> None:
        self._file.close()

    def catch_up(self) -> None:
        """Read the new rows. If the file was rewritten, as by a resume, read all of it again."""
        # The status is read first: once it says that the run has ended, all rows are in the file.
        self.status = read_status(self.path)
        self._read_new_lines()
        while self._source.was_rewritten:
            self.close()
            self._start()
            self._read_new_lines()
        self._source.close_until_next_read()

    def _read_new_lines(self) -> None:
        for line in iter(self._file.readline, ""):
            line, self._unfinished_line = self._unfinished_line + line, ""
            is_whole = line.endswith("\n")
            may_grow = not is_whole and self.status.state == RUNNING
            row = None if may_grow else parse_line(line, self.path, self._line_number + 1)
            if row is None and not is_whole:
                # Keep the part for the next read. This holds for a line that a crash cut off too,
                # since a resumed run may write the same bytes again and complete them.
                self._unfinished_line = line
                return
            self._line_number += is_whole
            if row is not None:
                self._add_row(row)

    def _add_row(self, row: dict[str, Any]) -> None:
        self.step, self.epoch = row.pop("step"), row.pop("epoch")
        phase, time = row.pop("phase"), row.pop("time")
        if phase == "train":
            self.speed.add(self.step, time)
        if phase in STEERING_PHASES:
            self.latest.update(row)
            if isinstance(row.get(self.name), (int, float)):
                self._new_points.append((self.step, row[self.name]))
                if len(self._new_points) >= _POINTS_AT_ONCE:
                    self._extend_curve()

    def _extend_curve(self) -> None:
        if self._new_points:
            steps, values = zip(*self._new_points)
            self._curve.extend(as_floats(values), np.array(steps, float))
            self._new_points = []

    def points(self) -> tuple[list[float], list[float]]:
        """Return the steps and the finite values of the thinned curve."""
        self._extend_curve()
        if not self._curve.count:
            return [], []
        points = self._curve.points()
        points = points.where(is_drawable(points.values))
        return points.places.tolist(), points.values.tolist()
