"""Knows whether the run is being interrupted just now, and in what way.

This layer only remembers. emergency.py and forced.py do the interrupting, and callbacks ask here
what they may do meanwhile.
"""

from __future__ import annotations

from contextlib import contextmanager
from enum import Enum
from typing import Any, Iterator, NamedTuple

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Progress
from stepsignal.layers.resumes import Resumes


class Unscheduled(Enum):
    """Why rows are delivered at a moment that an uninterrupted run would not have chosen."""

    MID_STEP = "the loop is in the middle of a step, so the model must not be touched"
    SAVE = "the run is being saved though no trigger asked for it, as after a sink's failure"


class HandledSignal(NamedTuple):
    """A signal that went on to a handler, after which the run stayed open."""

    name: str
    #: ``training.recorded`` at that time.
    recorded: int


class Interruptions(Layer):
    def __init__(self, progress: Progress, resumes: Resumes) -> None:
        self._progress = progress
        self._resumes = resumes
        self._reset()

    def _reset(self) -> None:
        #: The name of the signal that the run is being saved or closed for.
        self.signal: str | None = None
        #: Whether that signal will go on to a handler, which may let the script continue.
        self._may_continue = False
        self._unscheduled: Unscheduled | None = None
        self.last_handled: HandledSignal | None = None

    def begin(self, signal: str, may_continue: bool = False) -> None:
        """Note that the run is now being saved or closed for a signal."""
        self.signal, self._may_continue = signal, may_continue

    def end(self) -> None:
        """Note that the save for the signal is over. Unless the signal kills, the run continues."""
        if self.signal is not None:
            self.last_handled = HandledSignal(self.signal, self._progress.training.recorded)
        self.signal, self._may_continue = None, False

    @contextmanager
    def unscheduled(self, reason: Unscheduled) -> Iterator[None]:
        """Mark a block that delivers rows before their time."""
        outer, self._unscheduled = self._unscheduled, reason
        try:
            yield
        finally:
            self._unscheduled = outer

    @property
    def is_mid_step(self) -> bool:
        """Whether rows are being delivered from outside the loop, so that nothing may be saved."""
        return self._unscheduled is Unscheduled.MID_STEP

    @property
    def is_emergency(self) -> bool:
        """Whether the run is being saved for a signal or for a sink's trouble."""
        return self.signal is not None or self._unscheduled is not None

    @property
    def is_paused(self) -> bool:
        """Whether a signal interrupts a training that will continue, here or after a restart."""
        return self.signal is not None and (self._may_continue or bool(self._resumes.templates))

    @property
    def delivers_early(self) -> bool:
        """Whether rows arrive before their time, so that what they fire must wait until then."""
        return self._unscheduled is not None or self.is_paused

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        self._reset()

    def training_closing(self, error: BaseException | None) -> None:
        """An error that comes before any further step is taken to be the last handler's doing."""
        handled = self.last_handled
        if error is not None and handled and handled.recorded == self._progress.training.recorded:
            self.begin(handled.name)
