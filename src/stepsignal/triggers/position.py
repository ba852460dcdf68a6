"""The triggers that fire at one position of training."""

from __future__ import annotations

import math
from bisect import bisect_right
from functools import partial
from typing import Any, Callable, Iterable

from stepsignal.core.epoch_marks import Listed
from stepsignal.core.progress import Progress
from stepsignal.core.protocols import FiresByClock, FollowsSchedule, KnowsNextStep, Moments
from stepsignal.core.trigger import Trigger
from stepsignal.layers.ranks import Ranks
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class At(Trigger, KnowsNextStep, FollowsSchedule, FiresByClock):
    """Fires when training reaches or crosses a step, an epoch, or a fraction of ``total_steps``.

    Each of those may be a list. ``At(epoch=30)`` fires when 30 epochs have ended, and
    ``At(epoch=0.5)`` halfway through the first. With ``seconds``, it fires once when this process
    has trained for that long.
    """

    def __init__(
        self,
        step: int | Iterable[int] | None = None,
        *,
        fraction: float | Iterable[float] | None = None,
        seconds: float | None = None,
        epoch: float | Iterable[float] | None = None,
    ) -> None:
        given = {"step": step, "fraction": fraction, "seconds": seconds, "epoch": epoch}
        given = {name: value for name, value in given.items() if value is not None}
        if len(given) != 1:
            raise ValueError(f"At takes a step or a fraction or seconds or an epoch, got {given}")
        self.seconds = None if seconds is None else checks.positive_number("seconds", seconds)
        self.step = _checked("step", step, partial(checks.whole_number, minimum=1))
        self.fraction = _checked("fraction", fraction, _checked_fraction)
        self.epoch = _checked("epoch", epoch, checks.positive_number)
        #: The `Progress` of the tracker that is being timed. Another tracker starts from zero.
        self._timed_progress: object = None
        self._last_time = self._elapsed = 0.0
        self._epochs = Listed(_as_list(self.epoch))

    def __repr__(self) -> str:
        if self.seconds:
            return f"At(seconds={self.seconds:g})"
        if self.epoch:
            epochs = ", ".join(f"{epoch:g}" for epoch in _as_list(self.epoch))
            return f"At(epoch=[{epochs}])" if "," in epochs else f"At(epoch={epochs})"
        return f"At({self.step})" if self.step else f"At(fraction={self.fraction})"

    def start(self, tracker: Tracker) -> None:
        now = Ranks.of(tracker).clock()
        progress = Progress.of(tracker)
        if self._timed_progress is not progress:
            self._timed_progress = progress
            self._last_time, self._elapsed = now, 0.0
        self._last_time = min(self._last_time, now)  # a group's clock restarts at each training
        self._epochs.start(tracker)

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        if self.seconds:
            before, now = self._elapsed, Ranks.of(tracker).clock()
            self._elapsed, self._last_time = before + now - self._last_time, now
            return self.note_firing(tracker.step, before < self.seconds <= self._elapsed)
        if self.epoch:
            return self._epochs.after_step(tracker)
        return self._first_step_after(previous_step, tracker) <= tracker.step

    def after_epoch(self, tracker: Tracker) -> bool:
        return self._epochs.includes(tracker.epoch)

    def next_step(self, tracker: Tracker) -> float:
        if self.seconds:
            return tracker.step + 1 if self._elapsed < self.seconds else math.inf
        if self._epochs.has_fractions:
            return tracker.step + 1
        return self._first_step_after(tracker.step, tracker)

    def moments_up_to(
        self, tracker: Tracker, step: int, epoch: int, epochs_done: float | None
    ) -> Moments:
        if self.epoch:
            return self._epochs.moments_up_to(step, epoch, epochs_done)
        return Moments(steps=[listed for listed in self._steps(tracker) if listed <= step])

    def _steps(self, tracker: Tracker) -> list[int]:
        if self.fraction:
            return [_step_of(fraction, tracker) for fraction in _as_list(self.fraction)]
        return _as_list(self.step)

    def _first_step_after(self, step: int, tracker: Tracker) -> float:
        """Return the first later step that is listed, or infinity if there is none."""
        steps = self._steps(tracker)
        index = bisect_right(steps, step)
        return steps[index] if index < len(steps) else math.inf


def _checked(name: str, given: Any, check: Callable[[str, Any], Any]) -> Any:
    """Return None, one checked number, or a sorted list of them, as ``given`` is."""
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        return check(name, given)
    numbers = sorted(check(name, number) for number in given)
    if not numbers:
        raise ValueError(f"At would never fire, because its list for {name} is empty")
    return numbers


def _checked_fraction(name: str, given: Any) -> float:
    if checks.positive_number(name, given) > 1:
        raise ValueError(f"{name} must be at most 1, got {given!r}")
    return given  # type: ignore[no-any-return]


def _as_list(numbers: Any) -> list[Any]:
    if numbers is None:
        return []
    return numbers if isinstance(numbers, list) else [numbers]


def _step_of(fraction: float, tracker: Tracker) -> int:
    if tracker.total_steps is None:
        raise ValueError(f"At(fraction={fraction}) needs a total; pass Tracker(total_steps=...)")
    # Rounded first, because 0.07 * 100 is 7.000000000000001.
    return max(1, math.ceil(round(fraction * tracker.total_steps, 6)))


class AtEnd(Trigger):
    """Fires when training finishes or stops, and before a signal takes effect; not on an error."""

    def at_end(self, tracker: Tracker) -> bool:
        return True
