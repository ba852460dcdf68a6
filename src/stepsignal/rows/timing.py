"""Estimates how long each training window took on the device, from what the host can see.

The host may queue a window's steps long before they run, so its own time says too little. But when
a fetch makes it wait, the device has just finished that window, and the time between two such waits
is the device's. After a flush that leaves nothing queued, the clock is paused until training
continues, which leaves out evaluations and snapshots. A window whose time is unknown gets no
timing.

The host does not wait for a window that the clock has closed. It knows only that the device has
finished it between two steps: the last that found it unfinished, and the first that found it done.
Such a window gets the mean speed of enough steps to make that doubt small.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, NamedTuple, TypeVar

from stepsignal.rows.closed import ClosedWindow
from stepsignal.rows.window import Timing
from stepsignal.support.clock import time
from stepsignal.support.errors import logger
from stepsignal.support.part import Part

Item = TypeVar("Item")

_NOTABLE_SHARE = 0.05  # of a window's time
_TAILS_BEFORE_WARNING = 4


class _Lap(NamedTuple):
    """What the host measured of one window, in seconds."""

    steps: int
    host: float
    #: The time spent waiting for data, if that is measured.
    drawing: float | None
    #: The part of ``host`` after the last step, if that was long: an evaluation, most likely.
    tail: float
    last_step: int
    #: When the window closed, or when the device was last found not to have finished it.
    unfinished_at: float
    #: Whether a step after its last one has found it unfinished.
    is_behind: bool = False


class Stopwatch(Part):
    """The timer of training windows. Steps are counted as in ``Phase.recorded``."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._laps: dict[ClosedWindow, _Lap] = {}
        self._last_step, self._step_seconds, self._draw_began = 0, 0.0, 0.0
        self._times_data = False
        self._tails_in_a_row = 0
        self._pauses: list[tuple[float, float]] = []  # start and end, by the loop's clock
        self.note_idle(0)

    def note_idle(self, recorded: int) -> None:
        """Note that nothing is queued on the device."""
        self._idle_at = recorded
        self.skip_idle_time(recorded)

    def note_unfinished(self, windows: Iterable[ClosedWindow], recorded: int) -> None:
        """Note that the device has yet to finish these closed windows."""
        now = self._clock()
        for window in filter(self._laps.__contains__, windows):
            lap = self._laps[window]
            self._laps[window] = lap._replace(unfinished_at=now, is_behind=recorded > lap.last_step)

    def skip_idle_time(self, recorded: int) -> None:
        """Leave out the time since `note_idle`, unless a step has been recorded since."""
        if recorded == self._idle_at:
            self._lap_began, self._data_seconds, self._has_kept_up = self._clock(), 0.0, False
            self._catch_up(self._lap_began, 0.0)

    def _catch_up(self, moment: float, doubt: float) -> None:
        """Note when the device finished the windows fetched so far, give or take ``doubt``."""
        self._caught_up_at, self._doubt = moment, doubt
        self._steps_behind, self._paused = 0, 0.0

    def call_untimed(self, work: Callable[..., Item], *args: Any, **kwargs: Any) -> Item:
        """Call ``work``, which is not training, and leave its time out of the open window's."""
        start, since = self._clock(), time()
        try:
            return work(*args, **kwargs)
        finally:
            now = self._clock()
            self._lap_began = min(self._lap_began + now - start, now)
            self._caught_up_at = min(self._caught_up_at + now - start, now)
            self._paused += now - start
            self._pauses.append((since, time()))

    def timing_data(self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield the items, and count the time spent waiting for each as data loading."""
        clock, self._times_data = self._clock, True
        draw_began = clock()
        for item in items:
            self._data_seconds += clock() - max(draw_began, self._lap_began)
            yield item
            draw_began = clock()

    def begin_data_wait(self) -> None:
        """Start timing the wait for an item, for a trainer that draws the items itself."""
        self._draw_began, self._times_data = self._clock(), True

    def end_data_wait(self) -> None:
        self._data_seconds += self._clock() - max(self._draw_began, self._lap_began)

    def close(self, window: ClosedWindow, recorded: int) -> None:
        """Note what the host measured of a window that has just closed, and start the next lap."""
        now = self._clock()
        host, tail = now - self._lap_began, time() - window.last_time
        pauses, self._pauses = self._pauses, []
        tail -= sum(end - start for start, end in pauses if start >= window.last_time)
        self._laps[window] = _Lap(
            steps=recorded - self._last_step,
            host=host,
            drawing=self._data_seconds if self._times_data else None,
            tail=tail if _NOTABLE_SHARE * host < tail < host else 0.0,
            last_step=recorded,
            unfinished_at=now,
        )
        self._last_step, self._lap_began, self._data_seconds = recorded, now, 0.0

    def _has_tail(self) -> bool:
        """Return whether notable time has passed after the last step of the newest closed window.

        With overlap, that window may have closed before an evaluation, so the time since its
        closing counts too.
        """
        if not self._laps:
            return False
        since = self._clock() - self._lap_began
        return any(
            lap.tail or since > _NOTABLE_SHARE * lap.host for lap in [*self._laps.values()][-1:]
        )

    def fetch(self, window: ClosedWindow, is_on_schedule: bool) -> Exception | None:
        """Fetch a window, set its timing if that can be known, and return the device's error."""
        has_tail = not is_on_schedule and self._has_tail()
        lap, is_on_device, start = (
            self._laps.pop(window, None),
            window.is_on_device,
            self._clock(),
        )
        fault, now = window.fetch(), self._clock()
        if lap is None:
            return fault
        wait = now - start
        self._lap_began += wait
        self._steps_behind += lap.steps
        has_waited = is_on_device and wait > _NOTABLE_SHARE * (lap.host + wait)
        # An upper bound: these steps' share of the time since the device last caught up.
        at_most = (now - self._caught_up_at) * lap.steps / self._steps_behind
        self._count_tail(has_tail and is_on_device and not has_waited)
        is_watched = window.is_closed_by_clock and is_on_device and not has_waited
        # The device keeps up if it finishes each window before the host's next step ends.
        had_kept_up = self._has_kept_up
        self._has_kept_up = is_watched and not lap.is_behind
        doubt = (now - lap.unfinished_at) / 2 if is_watched else 0.0
        mean = self._share_of_time(lap, now - doubt, doubt)
        is_paused = is_on_device and self._paused > _NOTABLE_SHARE * (now - self._caught_up_at)
        if is_paused:
            seconds = 0.0  # the device may have spent any part of the pause on these steps
        elif has_waited:
            seconds = mean
        elif has_tail and is_on_device:
            seconds = 0.0  # the device may have spent any part of the tail on them
        elif is_watched:
            seconds = lap.host if had_kept_up and self._has_kept_up else mean
        elif is_on_device and self._laps and at_most > (1 + _NOTABLE_SHARE) * lap.host:
            # With overlap, the device finished this window at some unknown time before the fetch.
            # Only the speed of an earlier window can tell when.
            seconds = (
                max(lap.host, min(self._step_seconds * lap.steps, at_most))
                if self._step_seconds
                else 0.0
            )
        else:
            seconds = lap.host + wait - (lap.tail if has_tail else 0.0)
        if is_watched:
            if mean or is_paused or doubt < self._doubt / 2:
                self._catch_up(now - doubt, doubt)
        elif has_waited or not self._laps:
            self._catch_up(now, 0.0)
        if seconds > 0:
            self._step_seconds = seconds / lap.steps
            window.timing = Timing(lap.steps, seconds, lap.drawing)
        return fault

    def _share_of_time(self, lap: _Lap, finished_at: float, doubt: float) -> float:
        """Return a lap's share of the time since the device caught up, or 0 if that is in doubt."""
        span = finished_at - self._caught_up_at
        is_known = doubt + self._doubt <= _NOTABLE_SHARE * span
        return span * lap.steps / self._steps_behind if is_known else 0.0

    def _count_tail(self, hides_the_time: bool) -> None:
        """Warn when work after the last step has hidden the time of several windows in a row."""
        self._tails_in_a_row = self._tails_in_a_row + 1 if hides_the_time else 0
        if self._tails_in_a_row == _TAILS_BEFORE_WARNING:
            logger.warning(
                "Throughput cannot tell training from the work that follows it; "
                'put each evaluation inside `with tracker.run("eval"):`'
            )
