"""Knows whether a training had validations, since that decides what a later evaluation is.

An evaluation outside training steers only if the training before it had no validation of its own,
as when a script alternates training and evaluation. Otherwise it is likely to be of a test set.
"""

from __future__ import annotations

from typing import Any, Mapping

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress


class _Training:
    def __init__(self, depth: int, began_at: int) -> None:
        #: How many phases are open, counting its own.
        self.depth = depth
        #: ``training.recorded`` when it began.
        self.began_at = began_at
        self.has_validated = False


class Validations(Layer):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        #: The open trainings. That of a trainer may lie inside that of a ``with tracker:`` block.
        self._open: list[_Training] = []
        self._last_had_one = False
        #: ``training.recorded`` when the last training ended, unless a trainer has begun another.
        self._ended_at: int | None = None

    def note_validation(self) -> None:
        for training in self._open:
            training.has_validated = True

    @property
    def follows_training(self) -> bool:
        """Whether a training has ended, with no step since."""
        return self._ended_at == self._progress.training.recorded

    @property
    def follows_validated_training(self) -> bool:
        """Whether a training that had a validation of its own has ended, with no step since."""
        return self._last_had_one and self.follows_training

    def save(self) -> dict[str, bool]:
        """Return whether the latest training has had a validation, and whether its run has."""
        is_over = not self._open or self.follows_training
        latest = self._last_had_one if is_over else self._open[-1].has_validated
        return {"training": latest, "run": self._open[0].has_validated if self._open else latest}

    def load(self, saved: Mapping[str, bool] | None) -> None:
        """Take back what `save` returned. A run of release 0.2 counts as having validated."""
        self._last_had_one = saved is None or saved["training"]
        if saved is not None and self._open:
            self._open[-1].has_validated = saved["training"]
            self._open[0].has_validated = saved["run"]

    def _begin_training(self, opener: Opener) -> None:
        self._open.append(_Training(self._progress.depth, self._progress.training.recorded))
        # A bare `with tracker:` block, in contrast, may hold only a test of the last training.
        if opener is Opener.TRAINER:
            self._ended_at = None

    # Hooks

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if phase.trains:
            self._begin_training(opener)
        elif self.follows_validated_training and not self._progress.is_training:
            self._progress.mute_evaluation(is_test=False)

    def phase_reentered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if phase.trains and opener is Opener.TRAINER:
            self._begin_training(opener)

    def phase_leaving(self, phase: Phase) -> None:
        if not self._open or self._open[-1].depth != self._progress.depth:
            return
        training, self._ended_at = self._open.pop(), phase.recorded
        # A training without a step, as that of a finished run, leaves the earlier answer.
        if phase.recorded > training.began_at or training.has_validated:
            self._last_had_one = training.has_validated
