"""A group on any transport that can carry bytes from one rank to another."""

from __future__ import annotations

import pickle
from collections import Counter
from itertools import count
from typing import Any, Callable

from stepsignal.groups.group import Group

_LEFT = b"left"  # it cannot be mistaken for a pickle
_connections = count()  # the same on every rank, since all begin the same trainings


class PointToPointGroup(Group):
    """A group in which rank 0 receives every message, merges them, and sends the result back.

    A rank that leaves says so in place of its next message, so that nobody waits for it.
    """

    def _send(self, to: int, data: bytes) -> None:
        """Send bytes to a rank, without waiting for it to receive them.

        Messages that were sent before the latest `connect` must never arrive.
        """
        raise NotImplementedError

    def _receive(self, sender: int) -> bytes:
        raise NotImplementedError

    def _peers(self) -> range:
        return range(1, self.size) if self.rank == 0 else range(1)

    def disconnect(self) -> None:
        for peer in self._peers():
            self._send(peer, _LEFT)

    def exchange(self, message: Any, merge: Callable[[list[Any]], Any]) -> Any:
        if self.rank:
            self._send(0, pickle.dumps(message, protocol=4))
            return self._message_from(0)
        merged = merge([message, *map(self._message_from, self._peers())])
        data = pickle.dumps(merged, protocol=4)
        for peer in self._peers():
            self._send(peer, data)
        return merged

    def _message_from(self, sender: int) -> Any:
        data = self._receive(sender)
        if data == _LEFT:
            raise RuntimeError(f"another rank has failed or left the run: rank {sender} has gone")
        return pickle.loads(data)


class KeyedPointToPointGroup(PointToPointGroup):
    """A group on a key-value store. Both sides find a message's key by counting messages."""

    def connect(self) -> None:
        self._connection = next(_connections)
        self._counts: Counter[tuple[int, int]] = Counter()

    def _next_key(self, sender: int, to: int) -> str:
        self._counts[sender, to] += 1
        return f"stepsignal/{self._connection}/{sender}/{to}/{self._counts[sender, to]}"
