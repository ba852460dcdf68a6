"""Counts updates in a network that gathers the gradients of several batches for each."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.mindspore import internals


class Accumulation:
    """The network's own counter is on the device, so this one goes along on the host."""

    def __init__(self, network: Any) -> None:
        self._cell, self.size, self._counter = internals.accumulator(network)
        #: The batches that await an update, some of which the network may have left out.
        self.pending = 0
        self._unsure: list[tuple[Any, Any]] = []
        self.read()

    def read(self) -> None:
        if self.size > 1:
            self.pending, self._unsure = int(getattr(self._cell, self._counter).asnumpy()), []

    def count(self, batches: int, values: Any, overflow: Any) -> tuple[int, list[Any]]:
        """Return the updates among these, and the values of batches now known to count.

        A network with an ``overflow`` flag may leave a batch out, and only it can tell. It is
        asked when an update could have come, and no sooner.
        """
        gathered = self.pending = self.pending + batches
        if overflow is None:
            self.pending %= self.size
            return gathered // self.size, [values]
        self._unsure.append((values, overflow))
        if gathered < self.size:
            return 0, []
        unsure = self._unsure
        self.read()
        kept = [values for values, overflow in unsure if not overflow]
        updates, left = divmod(gathered - len(unsure) + len(kept), self.size)
        if left == self.pending:
            return updates, kept
        return (gathered - self.pending) // self.size, [values for values, _ in unsure]
