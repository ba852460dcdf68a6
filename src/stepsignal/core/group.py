"""Several processes that train together, and what they tell each other once per window."""

from __future__ import annotations

from time import monotonic
from typing import Any, Callable, Sequence

from stepsignal.core import checks
from stepsignal.core.averaging import Message, merge_messages, scalars_of, with_scalars
from stepsignal.core.table import Table


class Group:
    """The transport between ranks. This base class is one process alone."""

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def connect(self) -> None:
        """Called on every rank when training begins."""

    def disconnect(self) -> None:
        """Ranks that still wait for this one must get an error."""

    def exchange(self, message: Any, merge: Callable[[list[Any]], Any]) -> Any:
        """Give every rank what ``merge`` makes, on one of them, of all ranks' messages."""
        raise NotImplementedError


class Team:
    """A tracker's side of a group. It is ``together`` from training's begin to an end or error."""

    def __init__(self, group: Group) -> None:
        checks.instance("group", group, Group)
        self.group = group
        self.together = False
        self.rank = 0  # as of the run's opening: the launcher's group may be gone before its close
        self.stop_reason: str | None = None  # asked for here, and not shared yet
        self.seconds = 0.0  # rank 0's clock at the last exchange

    def join(self) -> None:
        if self.group.size > 1:
            self.group.connect()
            self.together, self.stop_reason = True, None
            self.seconds, self._began = 0.0, monotonic()

    def leave(self) -> None:
        if self.together:
            self.together = False
            self.group.disconnect()

    def share(
        self, position: tuple[str, int], tables: Sequence[tuple[str, Table]]
    ) -> tuple[list[Table], str | None]:
        """Return the tables with every rank's scalars merged in, and any rank's stop."""
        message = Message(position, scalars_of(tables), self.stop_reason, monotonic() - self._began)
        merged = self._exchange(message, merge_messages)
        if isinstance(merged, str):
            self.leave()
            raise RuntimeError(merged)
        self.seconds = merged.seconds
        return with_scalars(tables, merged.scalars), merged.stop_reason

    def check_same(self, value: object, what: str) -> None:
        distinct = self._exchange(value, lambda values: list(dict.fromkeys(map(repr, values))))
        if len(distinct) > 1:
            raise RuntimeError(f"the ranks differ in {what}: {', '.join(distinct)}")

    def _exchange(self, message: Any, merge: Callable[[list[Any]], Any]) -> Any:
        try:
            return self.group.exchange(message, merge)
        except BaseException:
            self.leave()
            raise
