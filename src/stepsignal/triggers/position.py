"""The triggers that fire at one position of training."""

from __future__ import annotations

import math

from stepsignal.core.progress import Progress
from stepsignal.core.protocols import FiresByClock, KnowsNextStep
from stepsignal.core.trigger import Trigger
from stepsignal.layers.ranks import Ranks
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class At(Trigger, KnowsNextStep, FiresByClock):
    """Fires when training reaches or crosses a step, or a fraction of ``total_steps``.

    With ``seconds``, it fires once when this process has trained for that long.
    """

    def __init__(
        self,
        step: int | None = None,
        *,
        fraction: float | None = None,
        seconds: float | None = None,
    ) -> None:
        if [step, fraction, seconds].count(None) != 2:
            raise ValueError(
                f"At takes a step or a fraction or seconds, got {(step, fraction, seconds)}"
            )
        self.seconds = None if seconds is None else checks.positive_number("seconds", seconds)
        #: The `Progress` of the tracker that is being timed. Another tracker starts from zero.
        self._timed_progress: object = None
        self._last_time = self._elapsed = 0.0
        if fraction is not None and checks.positive_number("fraction", fraction) > 1:
            raise ValueError(f"fraction must be at most 1, got {fraction!r}")
        self.step = checks.optional_whole_number("step", step, 1)
        self.fraction = fraction

    def __repr__(self) -> str:
        if self.seconds:
            return f"At(seconds={self.seconds:g})"
        return f"At({self.step})" if self.step else f"At(fraction={self.fraction})"

    def start(self, tracker: Tracker) -> None:
        now = Ranks.of(tracker).clock()
        progress = Progress.of(tracker)
        if self._timed_progress is not progress:
            self._timed_progress = progress
            self._last_time, self._elapsed = now, 0.0
        self._last_time = min(self._last_time, now)  # a group's clock restarts at each training

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        if self.seconds:
            before, now = self._elapsed, Ranks.of(tracker).clock()
            self._elapsed, self._last_time = before + now - self._last_time, now
            return self.note_firing(tracker.step, before < self.seconds <= self._elapsed)
        return previous_step < (self.step or self._step_of_fraction(tracker)) <= tracker.step

    def next_step(self, tracker: Tracker) -> float:
        if self.seconds:
            return tracker.step + 1 if self._elapsed < self.seconds else math.inf
        step = self.step or self._step_of_fraction(tracker)
        return step if step > tracker.step else math.inf

    def _step_of_fraction(self, tracker: Tracker) -> int:
        if tracker.total_steps is None or self.fraction is None:
            raise ValueError(
                f"At(fraction={self.fraction}) needs a total; pass Tracker(total_steps=...)"
            )
        # Rounded first, because 0.07 * 100 is 7.000000000000001.
        return max(1, math.ceil(round(self.fraction * tracker.total_steps, 6)))


class AtEnd(Trigger):
    """Fires when training finishes or stops, and before a signal takes effect; not on an error."""

    def at_end(self, tracker: Tracker) -> bool:
        return True
