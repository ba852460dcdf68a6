"""How long each training window took on the device, from what the host can see of it.

The host may queue a window's steps long before they run, so its own time says too little. But when
a fetch makes it wait, the device has just finished that window, and the time between two such
waits is the device's. After a flush that leaves nothing queued, the clock stands until training
goes on: that leaves out evaluations and snapshots.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, TypeVar

from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.window import Timing
from stepsignal.support.system import time

Item = TypeVar("Item")

_NOTABLE = 0.05  # of a window's time


class _Lap(NamedTuple):
    steps: int
    host: float
    drawing: float | None
    #: The part of ``host`` after the last step, if that was long: an evaluation, most likely.
    tail: float


class Stopwatch:
    """Steps are counted as in ``Phase.recorded``."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._laps: dict[ClosedWindow, _Lap] = {}
        self._closed_at, self._pace, self._asked = 0, 0.0, 0.0
        self._is_drawn_by_us = False
        self._pauses: list[tuple[float, float]] = []  # from and to, in the time of rows
        self.rest(0)

    def rest(self, recorded: int) -> None:
        """Nothing is queued on the device."""
        self._resting_at = recorded
        self.skip_rest(recorded)

    def skip_rest(self, recorded: int) -> None:
        """The time since `rest` was no training, unless a step has come since."""
        if recorded == self._resting_at:
            self._began = self._caught_up = self._clock()
            self._drawing, self._steps_behind = 0.0, 0

    def leaving_out(self, work: Callable[..., Item], *args: Any, **kwargs: Any) -> Item:
        """Call what is no training, and comes in the middle of a window."""
        start, since = self._clock(), time()
        try:
            return work(*args, **kwargs)
        finally:
            now = self._clock()
            self._began = min(self._began + now - start, now)
            self._caught_up = min(self._caught_up + now - start, now)
            self._pauses.append((since, time()))

    def drawing(self, items: Iterator[Item]) -> Iterator[Item]:
        clock, self._is_drawn_by_us = self._clock, True
        asked = clock()
        for item in items:
            self._drawing += clock() - max(asked, self._began)
            yield item
            asked = clock()

    def begin_drawing(self) -> None:
        """For a trainer that draws the items itself."""
        self._asked, self._is_drawn_by_us = self._clock(), True

    def end_drawing(self) -> None:
        self._drawing += self._clock() - max(self._asked, self._began)

    def close(self, window: ClosedWindow, recorded: int) -> None:
        now = self._clock()
        host, tail = now - self._began, time() - window.table.times[-1]
        pauses, self._pauses = self._pauses, []
        tail -= sum(end - start for start, end in pauses if start >= window.table.times[-1])
        self._laps[window] = _Lap(
            steps=recorded - self._closed_at,
            host=host,
            drawing=self._drawing if self._is_drawn_by_us else None,
            tail=tail if _NOTABLE * host < tail < host else 0.0,
        )
        self._closed_at, self._began, self._drawing = recorded, now, 0.0

    def _has_tail(self) -> bool:
        """With overlap, the last window may have closed before the evaluation."""
        if not self._laps:
            return False
        since = self._clock() - self._began
        return any(lap.tail or since > _NOTABLE * lap.host for lap in [*self._laps.values()][-1:])

    def fetch(self, window: ClosedWindow, is_on_schedule: bool) -> Exception | None:
        """Fetch it, and give it its timing if that can be known."""
        has_tail = not is_on_schedule and self._has_tail()
        lap, is_on_device, asked = self._laps.pop(window, None), window.is_on_device, self._clock()
        fault, now = window.fetch(), self._clock()
        if lap is None:
            return fault
        wait = now - asked
        self._began += wait
        self._steps_behind += lap.steps
        has_waited = is_on_device and wait > _NOTABLE * (lap.host + wait)
        if has_waited:
            seconds = (now - self._caught_up) * lap.steps / self._steps_behind
        elif has_tail and is_on_device:
            seconds = 0.0  # the device may have spent any part of the tail on these steps
        elif is_on_device and self._laps and self._steps_behind == lap.steps:
            # With overlap, it was done at some time since; most likely at the last window's pace.
            seconds = max(lap.host, min(self._pace * lap.steps, now - self._caught_up))
        else:
            seconds = lap.host + wait - (lap.tail if has_tail else 0.0)
        if has_waited or not self._laps:
            self._caught_up, self._steps_behind = now, 0
        if seconds > 0:
            self._pace = seconds / lap.steps
            window.timing = Timing(lap.steps, seconds, lap.drawing)
        return fault
