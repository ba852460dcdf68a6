"""A process group on ``jax.distributed``."""

from __future__ import annotations

from contextlib import suppress

import jax

from stepsignal.adapters.jax import internals
from stepsignal.groups.point_to_point import KeyedPointToPointGroup

_LONGEST_WAIT_MS = 7 * 24 * 3600 * 1000  # the service itself ends the job when a process dies


class DistributedGroup(KeyedPointToPointGroup):
    """The processes of ``jax.distributed``, or only this process if that is not initialized.

    It talks through JAX's coordination service, so it never waits for a device.

    Call ``jax.distributed.initialize()`` before you make the tracker. JAX's own handler only notes
    a SIGTERM, so the script continues after the save until it is killed.
    """

    @property
    def rank(self) -> int:
        return int(jax.process_index())

    @property
    def size(self) -> int:
        return int(jax.process_count())

    def connect(self) -> None:
        super().connect()
        self._client = internals.coordinator()

    def disconnect(self) -> None:
        with suppress(RuntimeError):  # the service ends when rank 0 exits
            super().disconnect()

    def _send(self, to: int, data: bytes) -> None:
        self._client.key_value_set_bytes(self._next_key(self.rank, to), data)

    def _receive(self, sender: int) -> bytes:
        key = self._next_key(sender, self.rank)
        data = bytes(self._client.blocking_key_value_get_bytes(key, _LONGEST_WAIT_MS))
        self._client.key_value_delete(key)
        return data
