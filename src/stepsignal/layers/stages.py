"""Counts the trainings of a script that trains several times with one tracker.

Each of them is a *stage*, such as pretraining and then fine-tuning. A restarted script runs through
the earlier stages again without training, and needs to know how each of them ended. These
are not the stages of a callback, which are its methods.
"""

from __future__ import annotations

from typing import Any, Mapping

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress
from stepsignal.layers.interruptions import Interruptions
from stepsignal.support.stops import Stop, StopKind


class Stages(Layer):
    def __init__(self, progress: Progress, interruptions: Interruptions) -> None:
        self._progress = progress
        self._interruptions = interruptions
        #: How many times this tracker has begun to train.
        self.number = 0
        #: What a restart needs to know of each stage, as JSON-safe values. They are saved.
        self.notes: dict[str, Any] = {}
        #: Whether this stage has come to a clean end, and its `AtEnd` callbacks have all run.
        self.has_ended = False

    def saved_stop(self) -> Stop | None:
        """Return the final stop that ended this stage before the restart, if one did."""
        saved = self.notes.get(f"stop {self.number}")
        if saved is None:
            return None
        reason, _, owner = saved
        return Stop(reason, StopKind.FINAL, owner)

    def load(self, notes: Mapping[str, Any] | None) -> None:
        self.notes = dict(notes or {})

    # Hooks

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if phase.trains:
            self.number += 1
            self.has_ended = False

    def training_succeeded(self, tracker: Any) -> None:
        if self._progress.is_reentered:
            return
        self.has_ended, stop = self._interruptions.signal is None, self._progress.final_stop
        if self.has_ended and stop is not None:
            self.notes[f"stop {self.number}"] = [stop.reason, stop.is_final, stop.owner]
