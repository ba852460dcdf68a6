"""Sees to it that the rows which a resumed run makes again count only once.

The loop's own evaluations and reports since the last safe point are *replayable*: a run that is
saved after them, for a score, resumes from before them and makes them again. The saved triggers
have already counted such a report, so its names are saved, and its repeat is kept from them.
This is about rows alone. The package `replay` is about the data and the random state.
"""

from __future__ import annotations

from typing import Any, Iterable

from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.resumes import Resumes
from stepsignal.rows.closed import ClosedWindow


class Repeats(Layer):
    """A report is known by the list of its names."""

    def __init__(
        self, progress: Progress, resumes: Resumes, drivers: Drivers, epochs: EpochPlan
    ) -> None:
        self._progress = progress
        self._resumes = resumes
        self._drivers = drivers
        self._epochs = epochs
        #: The reports that the triggers have counted, and that will come again.
        self._expected: list[list[str]] = []
        #: ``training.recorded`` at the last safe point.
        self._safe_at = 0
        self.forget_replayable()

    def forget_replayable(self) -> None:
        """Note that a resumed run would make none of the rows so far again."""
        #: The time of the first replayable row, if there is one.
        self._replayable_since: float | None = None
        self._replayable_reports: list[list[str]] = []

    def note_safe_point(self) -> None:
        self._safe_at = self._progress.training.recorded
        if self._replayable_since is not None:
            self.forget_replayable()

    def note_work_done(self) -> None:
        """Note that a resumed run would land here, and not at the last safe point.

        An adapter says so if its own state tells a resume what the trainer has done since.
        """
        self._safe_at = -1

    def expect(self, names: Iterable[str]) -> None:
        """Keep the next report of these names from the triggers, here or after a resume."""
        self._expected.append(list(names))

    @property
    def replays_from(self) -> float | None:
        """The time of the first row that a run resumed from here would make again, if any."""
        # Once the loop has taken a step, a resume lands after what came before that step.
        has_not_stepped = self._safe_at == self._progress.training.recorded
        if has_not_stepped or self._drivers.records_are_safe or self._progress.is_ending_cleanly:
            return self._replayable_since
        return None

    def save(self) -> list[list[str]]:
        """Return the reports that a run resumed from here must expect."""
        return [*(self._replayable_reports if self.replays_from else ()), *self._expected]

    def load(self, expected: Iterable[list[str]]) -> None:
        self._expected = list(expected)
        self.forget_replayable()

    def _note_replayable(self, window: ClosedWindow) -> None:
        self._replayable_since = self._replayable_since or window.table.times[0]
        if window.steers:
            names = list(window.table.columns)
            self._replayable_reports.append(names)
            if names in self._expected:
                self._expected.remove(names)
                window.is_repeat = True

    # Hooks

    def screen_windows(self, tracker: Any, windows: list[ClosedWindow]) -> None:
        is_training = self._progress.is_training
        if self._epochs.is_in_spare_epoch if is_training else self._resumes.is_passing_through:
            windows.clear()  # a resumed script is running through work that was finished
        for window in windows:
            if window.phase == "train":
                self.load(())
            elif is_training and _is_the_loops_own(Dispatcher.of(tracker)):
                self._note_replayable(window)

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if phase.trains:
            self.note_safe_point()

    def position_set(self, is_other_epoch: bool) -> None:
        self._expected = []

    def epoch_counted(self, phase: Phase) -> None:
        if phase.trains:
            self.load(())


def _is_the_loops_own(dispatcher: Dispatcher) -> bool:
    """Return False inside a callback's call that a restarted script would not make again."""
    if not dispatcher.running:
        return True
    outermost = dispatcher.running[0]
    return outermost.stage.endswith("_begin") or outermost.phase != "train"
