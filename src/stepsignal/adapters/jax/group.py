"""A group on ``jax.distributed``."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from itertools import count

import jax

from stepsignal.adapters.jax import internals
from stepsignal.groups.mail import MailGroup

_LONGEST_WAIT_MS = 7 * 24 * 3600 * 1000  # the service itself ends the job when a process dies
_connections = count()  # the same on every rank, since all begin the same trainings


class DistributedGroup(MailGroup):
    """The processes of ``jax.distributed``, or without it this one alone.

    It talks through JAX's coordination service, so it never waits for a device.
    """

    @property
    def rank(self) -> int:
        return int(jax.process_index())

    @property
    def size(self) -> int:
        return int(jax.process_count())

    def connect(self) -> None:
        self._client, self._connection = internals.coordinator(), next(_connections)
        self._counts: Counter[tuple[int, int]] = Counter()

    def disconnect(self) -> None:
        with suppress(RuntimeError):  # the service has gone with rank 0
            super().disconnect()

    def _next_key(self, sender: int, to: int) -> str:
        self._counts[sender, to] += 1
        return f"stepsignal/{self._connection}/{sender}/{to}/{self._counts[sender, to]}"

    def _send(self, to: int, data: bytes) -> None:
        self._client.key_value_set_bytes(self._next_key(self.rank, to), data)

    def _receive(self, sender: int) -> bytes:
        key = self._next_key(sender, self.rank)
        data = bytes(self._client.blocking_key_value_get_bytes(key, _LONGEST_WAIT_MS))
        self._client.key_value_delete(key)
        return data
