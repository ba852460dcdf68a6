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
        self._open: dict[str, Any] = {}  # what the row at `_open_at` holds of ours
        self._open_at = 0

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting or self._open)

    @property
    def is_shared(self) -> bool:
        """Whether the user has given a step. If this private flag has moved, waiting is safe."""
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
        if not self._has_counter:
            while self._waiting:
                self._run.log(self._waiting.popleft())
            return
        run, waiting = self._run, self._waiting
        at = run.step
        limit = step - 1  # the user may count from 0
        waits = may_wait and at <= step + 1 and self.is_shared
        if at != self._open_at:
            self._open = {}
        if self._open and not (waiting and self._can_join(self._open, waiting[0])):
            if at >= limit and (waits or (not waiting and self._open["step"] == step)):
                return
            run.log({})
            at, self._open = at + 1, {}
        while waiting:
            row = waiting.popleft()
            commits = at < limit or (bool(waiting) and not waits)
            run.log(row, commit=commits)
            if not commits:
                self._open, self._open_at = {**self._open, **row}, run.step
                return
            at, self._open = at + 1, {}

    def settle(self) -> None:
        """Commit the open row, unless the user may still need its step."""
        if self._open and not self.is_shared:
            if self._run.step == self._open_at:
                self._run.log({})
            self._open = {}

    def _can_join(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        same_place = all(first[key] == second[key] for key in self._axes)
        return same_place and all(key in self._axes or key not in first for key in second)
