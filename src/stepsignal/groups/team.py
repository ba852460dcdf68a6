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
from stepsignal.groups.pace import Pace
from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.rules import Rules, Warn
from stepsignal.support.stops import Stop, foremost

#: An exchange between two windows' ends, which carries no rows.
CHECK_IN = "check-in"


class Alone:
    """One process, or a rank outside training or after an error. It agrees with itself."""

    is_together = False
    #: Some rank's signal or failed sink, once all know of it. They then save at one safe point.
    agreed_interruption: str | None = None
    #: After so many steps of this training the ranks exchange, even if no window closes.
    check_in_at = math.inf

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank  # kept, because the launcher's group may be gone before the run closes

    def join(self, group: Group, rules: Rules, warn: Warn, pace: Pace) -> Alone:
        return Together(group, self.rank, rules, warn, pace) if group.size > 1 else self

    def leave(self) -> None:
        """Ranks that still wait for this one get an error."""

    def clock(self) -> float:
        """Seconds that read the same on every rank."""
        return monotonic()

    def takes_stop(self, stop: Stop) -> bool:
        """Whether the request is kept for the next `share`, instead of acting now."""
        return False

    def all_take_part(self, every_rank_calls: bool) -> bool:
        return True

    def window_limits(self, rows: float, now: float) -> tuple[float, float]:
        """The rows and the time by which a training window may close before its multiple."""
        return rows, now

    def share(
        self,
        position: tuple[str, int],
        steps_done: int,
        windows: Sequence[ClosedWindow],
        run_id: str,
        interruption: str | None,
    ) -> tuple[Stop | None, str]:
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

    def __init__(self, group: Group, rank: int, rules: Rules, warn: Warn, pace: Pace) -> None:
        super().__init__(rank)
        group.connect()
        pace.restart(0)
        self._group, self._rules, self._warn, self._pace = group, rules, warn, pace
        self.check_in_at = pace.first_check_in
        self._stop: Stop | None = None
        self._began = monotonic()
        self._seconds = 0.0  # rank 0's clock at the last exchange

    def leave(self) -> None:
        self._group.disconnect()

    def clock(self) -> float:
        return self._seconds

    def takes_stop(self, stop: Stop) -> bool:
        self._stop = foremost([self._stop, stop])
        return True

    def all_take_part(self, every_rank_calls: bool) -> bool:
        return every_rank_calls

    def window_limits(self, rows: float, now: float) -> tuple[float, float]:
        return math.inf, math.inf  # neither sinks nor clocks are the same on all ranks

    def share(
        self,
        position: tuple[str, int],
        steps_done: int,
        windows: Sequence[ClosedWindow],
        run_id: str,
        interruption: str | None,
    ) -> tuple[Stop | None, str]:
        tables = [(window.phase, window.table) for window in windows]
        seconds = monotonic() - self._began
        shared = to_share(tables, self._rules)
        blocks, rules = pack(shared), repr(self._rules)
        # A stop waits for its window, so that its step does not depend on the pace.
        stop = None if position[0] == CHECK_IN else self._stop
        silence = self._pace.steps_of_silence(steps_done)
        message = Message(
            position, shared, stop, seconds, run_id, rules, blocks, interruption, silence
        )
        merged: Message | str = self._group.exchange(message, partial(merge_messages, self._rules))
        if isinstance(merged, str):
            raise RuntimeError(merged)
        for window, table in zip(windows, with_shared(tables, merged.shared)):
            window.table = table
        self._seconds, self.agreed_interruption = merged.seconds, merged.interruption
        self.check_in_at = steps_done + merged.steps_of_silence
        self._pace.restart(steps_done)
        for kind, text in merged.warnings.items():
            self._warn(kind, text)
        return merged.stop, merged.run_id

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
