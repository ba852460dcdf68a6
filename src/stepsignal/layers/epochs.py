"""Knows how many epochs `Tracker.epochs` has planned, and how the current one stands."""

from __future__ import annotations

from typing import Any

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress
from stepsignal.layers.cursor import Cursor
from stepsignal.layers.drivers import Drivers, EpochBody
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.resumes import Resumes


class EpochPlan(Layer):
    def __init__(
        self,
        progress: Progress,
        resumes: Resumes,
        interruptions: Interruptions,
        drivers: Drivers,
        cursor: Cursor,
    ) -> None:
        self._progress = progress
        self._resumes = resumes
        self._interruptions = interruptions
        self._drivers = drivers
        self._cursor = cursor
        #: The ``n`` of `Tracker.epochs`, or None if this training has not called it.
        self.planned: int | None = None
        #: Whether the loop has yet to reach the end of an epoch's body. It is saved, so that a
        #: resumed run finishes that body, even if only a validation is left in it.
        self.body_is_unfinished = False

    def plan(self, epochs: int) -> None:
        self.planned = epochs

    def enter_body(self) -> None:
        self.body_is_unfinished = True
        self._drivers.enter_epoch_body()

    def abandon_body(self) -> None:
        self.body_is_unfinished = False

    def load(self, body_is_unfinished: bool) -> None:
        self.body_is_unfinished = body_is_unfinished

    @property
    def has_no_epoch_left(self) -> bool:
        """Whether a state that was loaded inside an epoch's body has all epochs behind it."""
        is_in_body = self._drivers.has(EpochBody)
        return is_in_body and self.planned is not None and self._progress.epoch >= self.planned

    @property
    def is_in_spare_epoch(self) -> bool:
        """Whether the loop is in an epoch's body although the resumed run had already finished.

        A TensorFlow session brings its controls only inside that body, so `Resume` acts that late.
        """
        is_in_repeat = self._drivers.has(EpochBody) and self._resumes.is_rerunning_finished
        return is_in_repeat and (self._progress.must_end or self.has_no_epoch_left)

    @property
    def is_cut_short(self) -> bool:
        """Whether the current epoch will not be completed, and so must not be counted."""
        if self.has_no_epoch_left or self.is_in_spare_epoch:
            return True
        is_in_mid_pass = self._cursor.is_iterated and not self._cursor.last_item_drawn
        return is_in_mid_pass and self._progress.must_end

    @property
    def expected_steps(self) -> int | None:
        """The total, or else an estimate from the planned epochs and this pass's steps per item."""
        progress, cursor, phase = self._progress, self._cursor, self._progress.training
        items, steps = cursor.batch - cursor.first_item, phase.recorded - phase.pass_began_at
        if progress.total_steps is not None:
            return progress.total_steps
        if self.planned is None or cursor.size is None or not (items and steps):
            return None
        items_left = (self.planned - progress.epoch) * cursor.size - cursor.batch
        return progress.step + max(0, round(items_left * steps / items))

    # Hooks

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if phase.trains:
            self.planned = None

    def position_set(self, is_other_epoch: bool) -> None:
        self.body_is_unfinished = False

    def epoch_counted(self, phase: Phase) -> None:
        if phase.trains:
            self.body_is_unfinished = False

    def training_finishing(self, tracker: Any) -> None:
        if self._interruptions.signal is None:
            self.body_is_unfinished = False
