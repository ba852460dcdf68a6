"""Keeps up with a run file that another process is writing."""

from __future__ import annotations

import os
from typing import Any

from stepsignal.cli.series import Curve, Pace
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.storage.runfile.reader import open_run, parse_line
from stepsignal.storage.runfile.status import RUNNING, read_status


class Follower:
    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name
        self.status = read_status(path)
        self._start()

    def _start(self) -> None:
        self._file = open_run(self.path)
        self._unfinished_line, self._line_number = "", 0
        self.step = self.epoch = 0
        self.latest: dict[str, Any] = {}
        self.curve, self.pace = Curve(400), Pace(half_life_seconds=300)

    def close(self) -> None:
        self._file.close()

    def catch_up(self) -> None:
        # The status first: once it says that the run has ended, all rows are in the file.
        before, self.status = self.status, read_status(self.path)
        new_writer = self.status.pid != before.pid  # which may have cut a torn line off
        if new_writer or self._was_rewritten():
            self.close()
            self._start()
        for line in iter(self._file.readline, ""):
            line, self._unfinished_line = self._unfinished_line + line, ""
            if not line.endswith("\n") and self.status.state == RUNNING:
                self._unfinished_line = line
                return
            self._line_number += 1
            row = parse_line(line, self.path, self._line_number)
            if row is not None:
                self._take(row)

    def _was_rewritten(self) -> bool:
        if not self._file.seekable():  # a pipe
            return False
        now, descriptor = os.stat(self.path), self._file.fileno()
        is_same = os.path.samestat(now, os.fstat(descriptor))
        return not is_same or now.st_size < os.lseek(descriptor, 0, os.SEEK_CUR)

    def _take(self, row: dict[str, Any]) -> None:
        self.step, self.epoch = row.pop("step"), row.pop("epoch")
        phase, time = row.pop("phase"), row.pop("time")
        if phase == "train":
            self.pace.add(self.step, time)
        if phase in STEERING_PHASES:
            self.latest.update(row)
            self.curve.add(self.step, row.get(self.name))
