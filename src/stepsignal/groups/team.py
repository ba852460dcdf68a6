"""All that differs between one process and several, behind one interface."""

from __future__ import annotations

import math
from time import monotonic
from typing import Sequence

from stepsignal.groups.averaging import Message, merge_messages, scalars_of, with_scalars
from stepsignal.groups.group import Group
from stepsignal.rows.closed import ClosedWindow


class Alone:
    """One process, or a rank outside training or after an error. It agrees with itself."""

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank  # kept, because the launcher's group may be gone before the run closes

    def join(self, group: Group) -> Alone:
        return Together(group, self.rank) if group.size > 1 else self

    def leave(self) -> None:
        """Ranks that still wait for this one get an error."""

    def clock(self) -> float:
        """Seconds that read the same on every rank."""
        return monotonic()

    def takes_stop(self, reason: str) -> bool:
        """Whether the request is kept for the next `share`, instead of acting now."""
        return False

    def outlasts_signal(self, cause: str) -> bool:
        """Whether this rank trains on past its safe point."""
        return False

    def all_take_part(self, every_rank_calls: bool) -> bool:
        return True

    def window_limits(self, rows: float, now: float) -> tuple[float, float]:
        """The rows and the time by which a training window may close before its multiple."""
        return rows, now

    def share(self, step: int, windows: Sequence[ClosedWindow]) -> str | None:
        """Merge every rank's scalars into the windows, and return any rank's stop."""
        return None

    def check_same(self, value: object, what: str) -> None:
        """Wait for all ranks, and raise unless they have the same value."""


class Together(Alone):
    """From training's begin to its end or an error."""

    def __init__(self, group: Group, rank: int) -> None:
        super().__init__(rank)
        group.connect()
        self._group = group
        self._stop_reason: str | None = None
        self._began = monotonic()
        self._seconds = 0.0  # rank 0's clock at the last exchange

    def leave(self) -> None:
        self._group.disconnect()

    def clock(self) -> float:
        return self._seconds

    def takes_stop(self, reason: str) -> bool:
        if self._stop_reason is None:
            self._stop_reason = reason
        return True

    def outlasts_signal(self, cause: str) -> bool:
        return self.rank != 0 and self.takes_stop(cause)  # rank 0 may need it to end one more step

    def all_take_part(self, every_rank_calls: bool) -> bool:
        return every_rank_calls

    def window_limits(self, rows: float, now: float) -> tuple[float, float]:
        return math.inf, math.inf  # neither sinks nor clocks are the same on all ranks

    def share(self, step: int, windows: Sequence[ClosedWindow]) -> str | None:
        kind = "report" if windows and windows[-1].phase == "report" else "flush"
        tables = [(window.phase, window.table) for window in windows]
        seconds = monotonic() - self._began
        message = Message((kind, step), scalars_of(tables), self._stop_reason, seconds)
        merged: Message | str = self._group.exchange(message, merge_messages)
        if isinstance(merged, str):
            raise RuntimeError(merged)
        for window, table in zip(windows, with_scalars(tables, merged.scalars)):
            window.table = table
        self._seconds = merged.seconds
        return merged.stop_reason

    def check_same(self, value: object, what: str) -> None:
        distinct = self._group.exchange(value, lambda each: list(dict.fromkeys(map(repr, each))))
        if len(distinct) > 1:
            raise RuntimeError(f"the ranks differ in {what}: {', '.join(distinct)}")
