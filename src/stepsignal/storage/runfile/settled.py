"""Which of the evaluation rows and reports after the last training row must stay in the file.

A resumed run may write some of them again, and the older copies then go. Equal names do not make
a copy, since two validations can share a step. So rows that no resume will repeat are told apart
by their times, which are saved with the tracker's state.
"""

from __future__ import annotations

from typing import Sequence

_TICK = 1e-6  # less than lies between two rows, and more than a time's rounding


class SettledRows:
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
        own = self._own
        if own and before is not None:
            own = [own[0], min(own[1], before - _TICK)]
        return [*self._loaded, own] if own and own[0] <= own[1] else list(self._loaded)
