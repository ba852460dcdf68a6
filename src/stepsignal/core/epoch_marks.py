"""Finds the moments at which training reaches given numbers of epochs, such as 1.5 and 3.

A whole number is reached when that epoch ends, which is after its validation. Any other is reached
by a step, once enough of the epoch's batches are done.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from fractions import Fraction
from typing import Any, Iterable

from stepsignal.core.layer import Layers
from stepsignal.core.progress import Progress
from stepsignal.core.protocols import Moments

#: A position counts as reached if it is missed by less than this, since 0.1 + 0.2 exceeds 0.3.
_ROUNDING = 1e-9


class EpochMarks:
    """The numbers of epochs at which a trigger fires. A subclass says which they are."""

    #: Whether any of them lies inside an epoch, so that every step has to be checked.
    has_fractions: bool
    _epochs_at_last_step = 0.0

    def includes(self, epoch: int) -> bool:
        """Return whether the end of this epoch is a mark."""
        raise NotImplementedError

    def _fractions_up_to(self, epochs: float) -> int:
        """Return how many of the marks inside epochs have been reached at this position."""
        raise NotImplementedError

    def start(self, tracker: Any) -> None:
        if self.has_fractions:  # by the first step, a resume or a trainer has set the position
            Progress.of(tracker).training.before_first_step.append(self._note_position)

    def after_step(self, tracker: Any) -> bool:
        """Return whether this step has reached a mark inside an epoch."""
        if not self.has_fractions:
            return False
        before = self._epochs_at_last_step
        self._note_position(tracker)
        return self._is_reached(before, self._epochs_at_last_step, tracker.epoch + 1)

    def moments_up_to(self, step: int, epoch: int, epochs_done: float | None) -> Moments:
        """Do the work of `FollowsSchedule.moments_up_to`. All epochs are taken to be as long."""
        steps = []
        if self.has_fractions and step:
            if epochs_done is None:
                raise ValueError(
                    "a trigger at a fraction of an epoch needs the epoch's length, which the "
                    "snapshot lacks; count in steps, or start from a snapshot at an epoch's end"
                )
            before = 0.0
            for done in range(1, step + 1):
                now = round(epochs_done * done / step, 10)  # so that an epoch's end is whole
                if self._is_reached(before, now, int(before) + 1):
                    steps.append(done)
                before = now
        return Moments(steps, filter(self.includes, range(1, epoch + 1)))

    def _is_reached(self, before: float, now: float, this_epoch: int) -> bool:
        if now >= this_epoch and self.includes(this_epoch):
            return False  # the epoch's end is about to fire, and once is enough
        return self._fractions_up_to(now + _ROUNDING) > self._fractions_up_to(before + _ROUNDING)

    def _note_position(self, tracker: Any) -> None:
        for hook in Layers.of(tracker).hooks["epochs_done"]:
            epochs = hook()
            if epochs is not None:
                self._epochs_at_last_step = epochs
                return
        raise ValueError(
            "a trigger at a fraction of an epoch needs the epoch's length; loop over "
            "tracker.steps(data) inside tracker.epochs(n), with data that has a len(), "
            "or count in steps"
        )


class Multiples(EpochMarks):
    def __init__(self, period: float) -> None:
        self._period = period
        #: Every so many epochs, a multiple falls on an epoch's end. For 1.5 that is 3.
        self._whole_period = Fraction(period).limit_denominator().numerator or math.inf
        self.has_fractions = period != self._whole_period

    def includes(self, epoch: int) -> bool:
        return epoch % self._whole_period == 0

    def _fractions_up_to(self, epochs: float) -> int:
        return int(epochs / self._period) - int(epochs / self._whole_period)


class Listed(EpochMarks):
    def __init__(self, marks: Iterable[float]) -> None:
        self._marks = set(marks)
        self._fractions = sorted(mark for mark in self._marks if mark % 1)
        self.has_fractions = bool(self._fractions)

    def includes(self, epoch: int) -> bool:
        return epoch in self._marks

    def _fractions_up_to(self, epochs: float) -> int:
        return bisect_right(self._fractions, epochs)
