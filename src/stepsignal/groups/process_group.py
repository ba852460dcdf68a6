"""What the ranks do together. A single process has the same methods, and agrees with itself."""

from __future__ import annotations

import math
from functools import partial
from operator import itemgetter
from time import monotonic
from typing import Any, Sequence

from stepsignal.groups.averaging import Message, merge_messages, values_to_merge, with_shared
from stepsignal.groups.blocks import pack
from stepsignal.groups.group import Group
from stepsignal.groups.sync_interval import SyncInterval
from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.rules import Rules, Warn
from stepsignal.support.stops import Stop

#: The name of an exchange between two windows' ends, which carries no rows.
HEARTBEAT = "heartbeat"


class SingleProcess:
    """A process that trains by itself, or a rank outside training or after an error."""

    is_together = False
    #: When this training has done this many steps, the ranks exchange even if no window closes.
    heartbeat_at = math.inf

    def __init__(self, rank: int = 0) -> None:
        self.rank = rank  # kept, because the launcher's group may be gone before the run closes

    def leave(self) -> None:
        """Disconnect. Ranks that still wait for this one get an error."""

    def clock(self) -> float:
        """Return a time in seconds that is the same on every rank."""
        return monotonic()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0. What the other ranks get is not defined."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value."""
        return value

    def check_same(self, value: object, what: str) -> None:
        """Wait for all ranks, and raise unless they have the same value."""


class ProcessGroup(SingleProcess):
    """Several ranks, from the beginning of training to its end or to an error."""

    is_together = True

    def __init__(
        self, group: Group, rank: int, rules: Rules, warn: Warn, interval: SyncInterval
    ) -> None:
        super().__init__(rank)
        group.connect()
        interval.restart(0)
        self._group, self._rules, self._warn, self._interval = group, rules, warn, interval
        self.heartbeat_at = interval.first_heartbeat
        self._began = monotonic()
        self._seconds = 0.0  # rank 0's clock at the last exchange

    def leave(self) -> None:
        self._group.disconnect()

    def clock(self) -> float:
        return self._seconds

    def exchange_rows(
        self,
        position: tuple[str, int],
        steps_done: int,
        windows: Sequence[ClosedWindow],
        *,
        stop: Stop | None,
        run_id: str,
        cause: str | None,
        is_writing: bool,
    ) -> Message:
        """Merge every rank's values into the windows, and return what the ranks have agreed on.

        ``position`` is the name of the call and the step, which must be the same on all ranks. The
        result has any rank's stop, any rank's cause for a save, rank 0's run id, and whether any
        rank is writing a snapshot.
        """
        tables = [(window.phase, window.table) for window in windows]
        seconds = monotonic() - self._began
        shared = values_to_merge(tables, self._rules)
        blocks = pack(shared)
        rules = repr(self._rules)
        silence = self._interval.steps_until_heartbeat(steps_done)
        message = Message(
            position, shared, stop, seconds, run_id, rules, blocks, cause, silence, is_writing
        )
        merged: Message | str = self._group.exchange(message, partial(merge_messages, self._rules))
        if isinstance(merged, str):
            raise RuntimeError(merged)
        for window, table in zip(windows, with_shared(tables, merged.shared)):
            window.table = table
        self._seconds = merged.seconds
        self.heartbeat_at = steps_done + merged.steps_until_heartbeat
        self._interval.restart(steps_done)
        for kind, text in merged.warnings.items():
            self._warn(kind, text)
        return merged

    def gather(self, value: Any) -> list[Any]:
        gathered = []

        def keep(values: list[Any]) -> list[Any] | None:
            # The transport merges on one rank. Only if that is not rank 0 is the list sent back.
            gathered.extend(values)
            return values if self.rank else None

        return self._group.exchange(value, keep) or gathered

    def broadcast(self, value: Any) -> Any:
        return self._group.exchange(value, itemgetter(0))

    def check_same(self, value: object, what: str) -> None:
        distinct = self._group.exchange(
            value, lambda values: list(dict.fromkeys(map(repr, values)))
        )
        if len(distinct) > 1:
            raise RuntimeError(f"the ranks differ in {what}: {', '.join(distinct)}")
