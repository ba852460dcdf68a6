"""All that differs between one process and several, behind one interface."""

from __future__ import annotations

import math
from functools import partial
from operator import itemgetter
from time import monotonic
from typing import Any, Sequence

from stepsignal.groups.averaging import Message, merge_messages, to_share, with_shared
from stepsignal.groups.blocks import pack
from stepsignal.groups.group import Group
from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.rules import Rules, Warn


class Alone:
    """One process, or a rank outside training or after an error. It agrees with itself."""

    is_together = False
    #: A signal that some rank has got, once all know of it. They then close at one safe point.
    agreed_signal: str | None = None

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank  # kept, because the launcher's group may be gone before the run closes

    def join(self, group: Group, rules: Rules, warn: Warn) -> Alone:
        return Together(group, self.rank, rules, warn) if group.size > 1 else self

    def leave(self) -> None:
        """Ranks that still wait for this one get an error."""

    def clock(self) -> float:
        """Seconds that read the same on every rank."""
        return monotonic()

    def takes_stop(self, reason: str) -> bool:
        """Whether the request is kept for the next `share`, instead of acting now."""
        return False

    def outlasts_signal(self, steps_done: int, steps_left: int, grace_seconds: float) -> bool:
        """Whether this rank trains on past its safe point, ``steps_left`` before an exchange."""
        return False

    def all_take_part(self, every_rank_calls: bool) -> bool:
        return True

    def window_limits(self, rows: float, now: float) -> tuple[float, float]:
        """The rows and the time by which a training window may close before its multiple."""
        return rows, now

    def share(
        self,
        position: tuple[str, int],
        windows: Sequence[ClosedWindow],
        run_id: str,
        signal: str | None,
    ) -> tuple[str | None, str]:
        """Merge every rank's values into the windows; return any rank's stop, and rank 0's id."""
        return None, run_id

    def gather(self, value: Any) -> list[Any]:
        """On rank 0, every rank's value."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def check_same(self, value: object, what: str) -> None:
        """Wait for all ranks, and raise unless they have the same value."""


class Together(Alone):
    """From training's begin to its end or an error."""

    is_together = True

    def __init__(self, group: Group, rank: int, rules: Rules, warn: Warn) -> None:
        super().__init__(rank)
        group.connect()
        self._group, self._rules, self._warn = group, rules, warn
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

    def outlasts_signal(self, steps_done: int, steps_left: int, grace_seconds: float) -> bool:
        if self.agreed_signal is not None:
            return False
        seconds_left = (monotonic() - self._began) / max(steps_done, 1) * steps_left
        # If the exchange is too far off, rank 0 saves alone. It may need the others to get there.
        return self.rank != 0 or seconds_left < grace_seconds / 2

    def all_take_part(self, every_rank_calls: bool) -> bool:
        return every_rank_calls

    def window_limits(self, rows: float, now: float) -> tuple[float, float]:
        return math.inf, math.inf  # neither sinks nor clocks are the same on all ranks

    def share(
        self,
        position: tuple[str, int],
        windows: Sequence[ClosedWindow],
        run_id: str,
        signal: str | None,
    ) -> tuple[str | None, str]:
        tables = [(window.phase, window.table) for window in windows]
        seconds = monotonic() - self._began
        shared = to_share(tables, self._rules)
        blocks, rules = pack(shared), repr(self._rules)
        message = Message(
            position, shared, self._stop_reason, seconds, run_id, rules, blocks, signal
        )
        merged: Message | str = self._group.exchange(message, partial(merge_messages, self._rules))
        if isinstance(merged, str):
            raise RuntimeError(merged)
        for window, table in zip(windows, with_shared(tables, merged.shared)):
            window.table = table
        self._seconds, self.agreed_signal = merged.seconds, merged.signal
        for kind, text in merged.warnings.items():
            self._warn(kind, text)
        return merged.stop_reason, merged.run_id

    def gather(self, value: Any) -> list[Any]:
        gathered = []

        def keep(each: list[Any]) -> list[Any] | None:
            gathered.extend(each)
            return each if self.rank else None  # it goes back to all ranks only if it must

        return self._group.exchange(value, keep) or gathered

    def broadcast(self, value: Any) -> Any:
        return self._group.exchange(value, itemgetter(0))

    def check_same(self, value: object, what: str) -> None:
        distinct = self._group.exchange(value, lambda each: list(dict.fromkeys(map(repr, each))))
        if len(distinct) > 1:
            raise RuntimeError(f"the ranks differ in {what}: {', '.join(distinct)}")
