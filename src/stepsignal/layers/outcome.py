"""Takes requests to stop, and tells how a run has ended."""

from __future__ import annotations

from typing import Any

from stepsignal.core.callback import Callback
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Progress
from stepsignal.core.protocols import label_of
from stepsignal.core.trigger import Trigger
from stepsignal.layers.cursor import Cursor
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.ranks import Ranks
from stepsignal.support.config import without_addresses
from stepsignal.support.stops import DIVERGED, FAILED, FINISHED, INTERRUPTED, Outcome, Stop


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
        self.has_diverged = False

    def request_stop(self, tracker: Any, reason: str, is_final: bool) -> None:
        """Ask for a stop in the name of the callback that is running, if one is."""
        callback = Dispatcher.of(tracker).running_callback() if is_final else None
        owner = None if callback is None else identity_of(callback)
        Ranks.of(tracker).request_stop(Stop(reason, is_final, owner))

    def note_divergence(self) -> None:
        self.has_diverged = True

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
        self.is_refused = self.has_diverged = False

    def was_interrupted(self) -> bool:
        return self.given(None).state == INTERRUPTED


def identity_of(callback: Callback) -> str:
    """Return a name that is the same after a restart, unless the callback's trigger has changed."""
    trigger = callback.trigger if isinstance(callback.trigger, (Trigger, tuple)) else ""
    return f"{label_of(callback)}({without_addresses(str(trigger))})"
