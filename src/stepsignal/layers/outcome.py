"""Tells how a run has ended."""

from __future__ import annotations

from typing import Any

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Progress
from stepsignal.layers.cursor import Cursor
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.interruptions import Interruptions
from stepsignal.support.stops import (
    DIVERGED,
    FAILED,
    FINISHED,
    INTERRUPTED,
    Outcome,
    Stop,
    StopKind,
)


class RunOutcome(Layer):
    def __init__(
        self, progress: Progress, interruptions: Interruptions, cursor: Cursor, epochs: EpochPlan
    ) -> None:
        self._progress = progress
        self._interruptions = interruptions
        self._cursor = cursor
        self._epochs = epochs
        #: Whether a callback has refused to begin, so that the run must leave nothing on disk.
        self.is_refused = False
        #: The kinds of stop that this process has asked for. A group may not have agreed yet.
        self._requested: set[StopKind] = set()

    def note_request(self, stop: Stop) -> None:
        self._requested.add(stop.kind)

    @property
    def has_diverged(self) -> bool:
        return StopKind.DIVERGED in self._requested

    def note_refusal(self) -> None:
        """Note that a callback is about to raise an error because it cannot work in this run."""
        self.is_refused = self._progress.steps_of_this_training == 0

    def given(self, error: BaseException | None) -> Outcome:
        """Return how the run has ended, given the error that closes it."""
        signal, handled = self._interruptions.signal, self._interruptions.last_handled
        stop_reason = self._progress.stop_reason or ""
        if self.has_diverged:
            return Outcome(DIVERGED, stop_reason)
        if signal is not None:
            return Outcome(INTERRUPTED, signal)
        if error is not None:
            state = FAILED if isinstance(error, Exception) else INTERRUPTED
            return Outcome(state, type(error).__name__)
        if handled is not None and not self._has_run_out():
            return Outcome(INTERRUPTED, handled.name)  # its handler has ended the loop early
        return Outcome(FINISHED, stop_reason)

    def _has_run_out(self) -> bool:
        """Return whether training has gone as far as it was ever meant to."""
        progress = self._progress
        if progress.reached_total or progress.final_stop is not None:
            return True
        if self._epochs.planned is not None:
            return progress.epoch >= self._epochs.planned
        return progress.total_steps is None and self._cursor.last_item_drawn

    @property
    def has_finished_its_work(self) -> bool:
        """Whether this training took steps and ended by itself, not by a signal or a time limit."""
        progress = self._progress
        is_cut_short = progress.stop_reason is not None and progress.final_stop is None
        has_finished = self.given(None).state == FINISHED and not is_cut_short
        return has_finished and progress.steps_of_this_training > 0

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self.is_refused, self._requested = False, set()

    def was_interrupted(self) -> bool:
        return self.given(None).state == INTERRUPTED
