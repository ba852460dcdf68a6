"""Shares a run's history with a user who calls ``wandb.log(..., step=i)``.

A history has one row for each value of W&B's counter, and drops what comes for a lower value. Each
row that is committed adds one. So the last row is left open, for the reports of its step, and the
counter stays behind the tracker's step. Once the user has given a step, rows wait rather than pass
it: one of them joins each row of the user's. They carry their own x, so they are drawn in place.
"""

from __future__ import annotations

from collections import deque
from typing import Any


class History:
    def __init__(self, run: Any, x_key: str) -> None:
        self._run, self._axes = run, {"step", x_key}
        self._has_counter = run.settings.mode not in ("shared", "disabled")
        self._waiting: deque[dict[str, Any]] = deque()
        self._open_row: dict[str, Any] = {}  # our values in the uncommitted row at `_open_at`
        self._open_at = 0

    @property
    def is_behind(self) -> bool:
        """True while some rows are unsent or uncommitted."""
        return bool(self._waiting or self._open_row)

    @property
    def is_shared(self) -> bool:
        """True if the user has logged with a step, or if W&B's private flag for that has moved.

        In the second case nothing is known, and waiting is the safe choice.
        """
        try:
            return bool(self._run._telemetry_obj.feature.set_step_log)  # noqa: SLF001
        except AttributeError:
            return True

    def add(self, row: dict[str, Any]) -> None:
        if self._waiting and self._can_join(self._waiting[-1], row):
            self._waiting[-1].update(row)
        else:
            self._waiting.append(row)

    def send(self, step: int, may_wait: bool = True) -> None:
        """Log the waiting rows. With ``may_wait``, hold back those that would pass the user."""
        if not self._has_counter:
            while self._waiting:
                self._run.log(self._waiting.popleft())
            return
        run, waiting = self._run, self._waiting
        counter = run.step
        limit = step - 1  # the user may count from 0
        waits = may_wait and counter <= step + 1 and self.is_shared
        if counter != self._open_at:
            self._open_row = {}
        if self._open_row and not (waiting and self._can_join(self._open_row, waiting[0])):
            if counter >= limit and (waits or (not waiting and self._open_row["step"] == step)):
                return
            run.log({})
            counter, self._open_row = counter + 1, {}
        while waiting:
            row = waiting.popleft()
            commits = counter < limit or (bool(waiting) and not waits)
            run.log(row, commit=commits)
            if not commits:
                self._open_row, self._open_at = {**self._open_row, **row}, run.step
                return
            counter, self._open_row = counter + 1, {}

    def commit_open_row(self) -> None:
        """Commit the open row, unless the user may still need its step."""
        if self._open_row and not self.is_shared:
            if self._run.step == self._open_at:
                self._run.log({})
            self._open_row = {}

    def _can_join(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        """Return whether two rows have the same step and x, and no other key in common."""
        is_same_position = all(first[key] == second[key] for key in self._axes)
        return is_same_position and all(key in self._axes or key not in first for key in second)
