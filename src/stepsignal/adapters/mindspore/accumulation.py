"""Counts updates in a network that gathers the gradients of several batches for each."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.mindspore import internals


class Accumulation:
    """The network's own counter is on the device, so this one goes along on the host."""

    def __init__(self, network: Any) -> None:
        self._cell, self.size, self._counter = internals.accumulator(network)
        #: The batches that await an update.
        self.pending = 0
        self.read()

    def read(self) -> None:
        if self.size > 1:
            self.pending = int(getattr(self._cell, self._counter).asnumpy())

    def count(self, batches: int, may_skip: bool) -> int:
        """Return the updates among these. If the network may skip one, only it can tell."""
        gathered = self.pending + batches
        if may_skip:
            self.read()
        else:
            self.pending = gathered % self.size
        return (gathered - self.pending) // self.size
