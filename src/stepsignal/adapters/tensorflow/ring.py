"""Holds and reads the variables behind an `Outfeed`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from stepsignal.tracker import Tracker


class Ring(NamedTuple):
    """A ring-buffer variable for each name, and a variable that counts the writes."""

    capacity: int
    written: Any  # counts all writes, so that several readers can each keep their own cursor
    buffers: dict[str, Any]

    def record(self, tracker: Tracker, fetched: dict[str, Any], first: int, count: int) -> None:
        """Record ``count`` steps from write number ``first`` on. Overwritten ones get no values."""
        lost = max(0, count - self.capacity)
        if lost:
            tracker.record_loop(lost)
        slots = np.arange(first + lost, first + count) % self.capacity
        tracker.record_loop(len(slots), each={name: kept[slots] for name, kept in fetched.items()})

    def check_fit(self, count: int) -> None:
        if count > self.capacity:
            raise ValueError(
                f"one call ran {count} steps, but Outfeed({self.capacity}) kept the values of "
                f"only the last {self.capacity}; give it a capacity of at least {count}"
            )


def rings_in(graph: Any, outfeed: object) -> list[Ring]:
    """Return the list that holds the outfeed's ring in this graph, or is empty if it has none.

    The graph owns the list, so each graph has its own ring, which is freed with the graph.
    """
    rings: list[Ring] = graph.get_collection_ref(outfeed)
    return rings
