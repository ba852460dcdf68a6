"""The triggers that fire at one position of training."""

from __future__ import annotations

import math

from stepsignal.core.protocols import KnowsNextStep
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import Trigger
from stepsignal.support import checks


class At(Trigger, KnowsNextStep):
    """Fires when training reaches or crosses a step, or a fraction of ``total_steps``."""

    def __init__(self, step: int | None = None, *, fraction: float | None = None) -> None:
        if (step is None) == (fraction is None):
            raise ValueError(f"At takes a step or a fraction, got {step!r} and {fraction!r}")
        if fraction is not None and checks.positive_number("fraction", fraction) > 1:
            raise ValueError(f"fraction must be at most 1, got {fraction!r}")
        self.step = checks.optional_whole_number("step", step, 1)
        self.fraction = fraction

    def __repr__(self) -> str:
        return f"At({self.step})" if self.step else f"At(fraction={self.fraction})"

    def after_step(self, tracker: Tracker, previous_step: int) -> bool:
        return previous_step < (self.step or self._step_of_fraction(tracker)) <= tracker.step

    def next_step(self, tracker: Tracker) -> float:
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
    """Fires when training finishes, stops, or is closed by a signal; not on an error."""

    def at_end(self, tracker: Tracker) -> bool:
        return True
