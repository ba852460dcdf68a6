"""Counts the updates of a network that accumulates the gradients of several batches."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.mindspore import internals


class Accumulation:
    """A copy on the host of the network's batch counter, which is on the device."""

    def __init__(self, network: Any) -> None:
        self._cell, self.size, self._counter = internals.accumulator(network)
        #: The batches that await an update, some of which the network may have left out.
        self.pending = 0
        #: The values and the overflow flag of each batch that the network may have left out.
        self._unconfirmed: list[tuple[Any, Any]] = []
        self.read()

    def read(self) -> None:
        """Fetch the network's counter. This waits for the device."""
        if self.size > 1:
            self.pending, self._unconfirmed = int(getattr(self._cell, self._counter).asnumpy()), []

    def count(self, batches: int, values: Any, overflow: Any) -> tuple[int, list[Any]]:
        """Add batches. Return the updates that they complete, and the values known to count.

        A network with an ``overflow`` flag may leave a batch out, and only its own counter shows
        that. The counter is read only once enough batches for an update have come.
        """
        gathered = self.pending = self.pending + batches
        if overflow is None:
            self.pending %= self.size
            return gathered // self.size, [values]
        self._unconfirmed.append((values, overflow))
        if gathered < self.size:
            return 0, []
        unconfirmed = self._unconfirmed
        self.read()
        kept = [values for values, overflow in unconfirmed if not overflow]
        updates, left = divmod(gathered - len(unconfirmed) + len(kept), self.size)
        if left == self.pending:
            return updates, kept
        return (gathered - self.pending) // self.size, [values for values, _ in unconfirmed]
