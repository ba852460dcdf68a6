"""Tracks which evaluation rows and reports after the last training row must stay in the file.

A resumed run may write some of them again, and the older copies are then superseded. Equal names do
not prove a copy, since two validations can share a step. So the final rows, which no resume will
repeat, are recognised by their times, which are saved with the tracker's state.
"""

from __future__ import annotations

from typing import Sequence

_TIME_MARGIN = 1e-6  # less than the time between two rows, and more than a rounding error


class FinalRows:
    """The spans of time in which the final rows were recorded."""

    def __init__(self, spans: Sequence[Sequence[float]] = ()) -> None:
        self._loaded = [list(span) for span in spans]
        self._own: list[float] = []  # the first and the last time that this process has written

    def __bool__(self) -> bool:
        return bool(self._loaded or self._own)

    def __contains__(self, time: float) -> bool:
        return any(first <= time <= last for first, last in self.spans())

    def add(self, times: Sequence[float]) -> None:
        ends = [*self._own, times[0], times[-1]]
        self._own = [min(ends), max(ends)]

    def spans(self, before: float | None = None) -> list[list[float]]:
        """Return the spans as [first, last], without this process's rows from ``before`` on."""
        own = self._own
        if own and before is not None:
            own = [own[0], min(own[1], before - _TIME_MARGIN)]
        if own and own[0] <= own[1]:
            return [*self._loaded, own]
        return list(self._loaded)
