"""The variables behind an `Outfeed`, and the reading of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from stepsignal.tracker import Tracker


class Ring(NamedTuple):
    capacity: int
    written: Any  # only grows, so that several readers can each keep their place
    buffers: dict[str, Any]

    def record(self, tracker: Tracker, fetched: dict[str, Any], first: int, count: int) -> None:
        """Record ``count`` steps from write number ``first`` on; any overwritten lack values."""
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
    """None or one. The graph keeps it, so that each has its own, which goes when it does."""
    rings: list[Ring] = graph.get_collection_ref(outfeed)
    return rings
