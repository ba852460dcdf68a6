"""Knows when the model's weights have been put back, or are about to be."""

from __future__ import annotations

from typing import Any

from stepsignal.core.callback import Sink
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Progress
from stepsignal.layers.protocols import VoidsTraining


class Recovery(Layer):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._reset()

    def _reset(self) -> None:
        self.has_spiked = False
        self.rolled_back_at: int | None = None

    def note_spike(self) -> None:
        self.has_spiked = True

    def note_rollback(self) -> None:
        self.has_spiked, self.rolled_back_at = False, self._progress.step

    def is_undone(self, phase: str, step: int) -> bool:
        """Return whether a row is of training that a rollback has taken back, or is about to."""
        is_before = self.rolled_back_at is not None and step <= self.rolled_back_at
        return self.has_spiked or (is_before and phase == "train")

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self._reset()

    def mutes_triggers(self) -> bool:
        return self.has_spiked

    def screen_firings(self, tracker: Any, fired: dict[int, set[int]]) -> None:
        """Once a row has fired a rollback, the later rows fire only sinks."""
        callbacks = Dispatcher.of(tracker).callbacks
        for row in sorted(fired):
            if self.has_spiked:
                fired[row] = {owner for owner in fired[row] if isinstance(callbacks[owner], Sink)}
            elif any(isinstance(callbacks[owner], VoidsTraining) for owner in fired[row]):
                self.has_spiked = True
