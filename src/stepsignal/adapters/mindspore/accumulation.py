"""Counts the updates of a network that accumulates the gradients of several batches."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.mindspore import internals, outputs
from stepsignal.adapters.private import refuse_actions, warn_of_lack
from stepsignal.tracker import Tracker


class Accumulation:
    """A copy on the host of the network's batch counter, which is on the device."""

    def __init__(self, tracker: Tracker, network: Any) -> None:
        cells = [cell for _, cell in network.cells_and_names()]
        self.size, self._counter, lack = internals.accumulator(cells)
        if lack is not None:
            refuse_actions(tracker, lack, "save", "load", "roll_back")
            warn_of_lack(tracker, lack, "each batch counts as a step, though gradients accumulate")
        #: The batches that await an update, some of which the network may have left out.
        self.pending = 0
        #: The values and the overflow flag of each batch that the network may have left out.
        self._unconfirmed: list[tuple[Any, Any]] = []
        self.read()

    def read(self) -> None:
        """Fetch the network's counter. This waits for the device."""
        if self.size > 1:
            self.pending, self._unconfirmed = int(self._counter.asnumpy()), []

    def updates_after(self, batches: int) -> int:
        """Return the updates that so many more batches will complete."""
        return int(self.pending + batches) // self.size

    def count(self, batches: int, values: Any, net_outputs: Any) -> tuple[int, list[Any]]:
        """Add batches. Return the updates that they complete, and the values known to count.

        A network with an overflow flag may leave a batch out, and only its own counter shows
        that. The counter is read only once enough batches for an update have come.
        """
        gathered = self.pending = self.pending + batches
        if not outputs.is_loss_scaled(net_outputs):
            self.pending %= self.size
            return gathered // self.size, [values]
        self._unconfirmed.append((values, net_outputs[1]))
        if gathered < self.size:
            return 0, []
        unconfirmed = self._unconfirmed
        self.read()
        kept = [values for values, overflow in unconfirmed if not overflow]
        updates, left = divmod(gathered - len(unconfirmed) + len(kept), self.size)
        if left == self.pending:
            return updates, kept
        return (gathered - self.pending) // self.size, [values for values, _ in unconfirmed]
