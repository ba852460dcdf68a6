"""Knows whether this process has resumed a run, and what the resumed run had already done."""

from __future__ import annotations

from enum import Enum
from typing import Any

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress


class Resumed(Enum):
    """What the snapshot that was resumed says of the training that is now beginning."""

    UNFINISHED = "it has steps left to take"
    FINISHED = "it had ended, and its `AtEnd` callbacks had run"
    EARLIER_STAGE = "it is over, and the script must pass through it to the stage that saved"


class Resumes(Layer):
    """Loading a state only moves the counters. A resume, as by `Resume`, loads the model too."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        #: The step that the tracker was made with.
        self.start_step = progress.step
        #: The step of the last state that was loaded, or None if none was.
        self.loaded_step: int | None = None
        #: The snapshot templates that a restarted script will read.
        self.templates: set[str] = set()
        #: ``training.recorded`` at the last resume, unless the tracker has been moved since.
        self._resumed_at: int | None = None
        self._resumed = Resumed.UNFINISHED
        self._has_started = False

    def note_template(self, template: str) -> None:
        """Note that a `Resume` reads the snapshots of this template."""
        self.templates.add(template)

    def note_load(self) -> None:
        self.loaded_step = self._progress.step

    def note_resume(self, resumed: Resumed = Resumed.UNFINISHED) -> None:
        """Note that the model and the tracker's state have both been loaded."""
        self._resumed_at, self._resumed = self._progress.training.recorded, resumed

    @property
    def has_resumed(self) -> bool:
        """Whether the latest training began with a resume."""
        return self._resumed_at == self._progress.training_began_at

    @property
    def is_just_resumed(self) -> bool:
        """Whether no step has come since a resume, so that a trainer may have yet to be moved."""
        return self._resumed_at == self._progress.training.recorded

    @property
    def is_rerunning_finished(self) -> bool:
        """Whether a training that had ended was resumed, and has taken no step since."""
        return self._resumed is not Resumed.UNFINISHED and not self._progress.steps_of_this_training

    @property
    def is_passing_through(self) -> bool:
        """Whether a resumed script is on its way to the stage that saved the snapshot."""
        return self._resumed is Resumed.EARLIER_STAGE and self.is_rerunning_finished

    def claim_first_start(self) -> bool:
        """Return True once, and only for a new run that is at step 0."""
        is_start = not (self._has_started or self._progress.step) and self.loaded_step is None
        self._has_started = True
        return is_start

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self.templates = set()

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        if phase.trains:
            self._resumed = Resumed.UNFINISHED

    def position_set(self, is_other_epoch: bool) -> None:
        self._resumed_at = None

    def mutes_end_triggers(self) -> bool:
        return self.is_rerunning_finished
