"""How long each training window took on the device, from what the host can see of it.

The host may queue a window's steps long before they run, so its own time says too little. But when
a fetch makes it wait, the device has just finished that window, and the time between two such
waits is the device's. After a flush that leaves nothing queued, the clock stands until training
goes on: that leaves out evaluations and snapshots. A window whose time is unknown gets no timing.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, TypeVar

from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.window import Timing
from stepsignal.support.clock import time
from stepsignal.support.errors import logger
from stepsignal.support.part import Part

Item = TypeVar("Item")

_NOTABLE = 0.05  # of a window's time
_TAILS_BEFORE_WARNING = 4


class _Lap(NamedTuple):
    steps: int
    host: float
    drawing: float | None
    #: The part of ``host`` after the last step, if that was long: an evaluation, most likely.
    tail: float


class Stopwatch(Part):
    """Steps are counted as in ``Phase.recorded``."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._laps: dict[ClosedWindow, _Lap] = {}
        self._closed_at, self._pace, self._asked = 0, 0.0, 0.0
        self._is_drawn_by_us = False
        self._tails_in_a_row = 0
        self._pauses: list[tuple[float, float]] = []  # from and to, by the loop's clock
        self.note_idle(0)

    def note_idle(self, recorded: int) -> None:
        """Nothing is queued on the device."""
        self._idle_at = recorded
        self.skip_idle_time(recorded)

    def skip_idle_time(self, recorded: int) -> None:
        """The time since `note_idle` was no training, unless a step has come since."""
        if recorded == self._idle_at:
            self._began = self._caught_up = self._clock()
            self._drawing, self._steps_behind, self._paused = 0.0, 0, 0.0

    def leaving_out(self, work: Callable[..., Item], *args: Any, **kwargs: Any) -> Item:
        """Call what is no training, and comes in the middle of a window."""
        start, since = self._clock(), time()
        try:
            return work(*args, **kwargs)
        finally:
            now = self._clock()
            self._began = min(self._began + now - start, now)
            self._caught_up = min(self._caught_up + now - start, now)
            self._paused += now - start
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
        host, tail = now - self._began, time() - window.last_time
        pauses, self._pauses = self._pauses, []
        tail -= sum(end - start for start, end in pauses if start >= window.last_time)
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
        # The most that these steps can have taken, going by all since the device was last idle.
        at_most = (now - self._caught_up) * lap.steps / self._steps_behind
        self._count_tail(has_tail and is_on_device and not has_waited)
        if is_on_device and self._paused > _NOTABLE * (now - self._caught_up):
            seconds = 0.0  # the device may have spent any part of the pause on these steps
        elif has_waited:
            seconds = at_most
        elif has_tail and is_on_device:
            seconds = 0.0  # or any part of the tail
        elif is_on_device and self._laps and at_most > (1 + _NOTABLE) * lap.host:
            # With overlap, it was done at some time since. Only an earlier pace can tell when.
            seconds = max(lap.host, min(self._pace * lap.steps, at_most)) if self._pace else 0.0
        else:
            seconds = lap.host + wait - (lap.tail if has_tail else 0.0)
        if has_waited or not self._laps:
            self._caught_up, self._steps_behind, self._paused = now, 0, 0.0
        if seconds > 0:
            self._pace = seconds / lap.steps
            window.timing = Timing(lap.steps, seconds, lap.drawing)
        return fault

    def _count_tail(self, hides_the_time: bool) -> None:
        self._tails_in_a_row = self._tails_in_a_row + 1 if hides_the_time else 0
        if self._tails_in_a_row == _TAILS_BEFORE_WARNING:
            logger.warning(
                "Throughput cannot tell training from the work that follows it; "
                'put each evaluation inside `with tracker.run("eval"):`'
            )
