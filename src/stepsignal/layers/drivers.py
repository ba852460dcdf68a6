"""Knows what drives the training loop, since that decides where its safe points are.

Drivers nest, as `Tracker.steps` does inside `Tracker.epochs`. Each driver has safe points of its
own. Only if none of the open drivers objects is the end of `record` taken for one. The classes
below are the three kinds of driver; safe_points.py explains the idea.
"""

from __future__ import annotations

from typing import Any

from stepsignal.core.layer import Layer, Opener
from stepsignal.core.progress import Phase, Progress
from stepsignal.layers.resumes import Resumes

#: In an epoch that offers no safe point for so many steps, each further `record` is taken as one.
LONG_EPOCH_STEPS = 100


class Driver:
    def allows_safe_record(self, recorded: int) -> bool:
        """Return whether the end of a `record` may serve as a safe point under this driver."""
        return False


class Steps(Driver):
    """`Tracker.steps`. The end of its body is a safe point, each time that has taken a step."""


class EpochBody(Driver):
    """`Tracker.epochs`. The end of its body is a safe point, and in a long wait each `record`."""

    def __init__(self, since: int) -> None:
        #: ``training.recorded`` when the body began, or when its last `Steps` ended.
        self.since = since

    def allows_safe_record(self, recorded: int) -> bool:
        return recorded - self.since > LONG_EPOCH_STEPS


class SafePointCalls(Driver):
    """A loop or an adapter that calls `Tracker.safe_point`. Each call is a safe point."""

    def __init__(self, depth: int) -> None:
        #: How many phases were open at the first call. The driver ends with the innermost of them.
        self.depth = depth


_STEPS = Steps()


class Drivers(Layer):
    def __init__(self, progress: Progress, resumes: Resumes) -> None:
        self._progress = progress
        self._resumes = resumes
        #: The stack of open drivers, by class. It has at most one of each. A generator may be
        #: closed late, so a driver is taken off by its class, and not from the top.
        self.stack: dict[type[Driver], Any] = {}
        #: Whether the loop that saved the loaded state called `Tracker.safe_point`.
        self._saved_loop_made_calls = False
        #: The training's counts of steps and of begun batches when the loop was last idle.
        self._idle_at: tuple[int, int] | None = None

    # Drivers come and go

    def enter_steps(self) -> None:
        self.stack[Steps] = _STEPS

    def leave_steps(self) -> None:
        self.stack.pop(Steps, None)
        self._idle_at = None
        if EpochBody in self.stack:
            self.stack[EpochBody] = EpochBody(self._progress.training.recorded)

    def enter_epoch_body(self) -> None:
        self.stack.pop(Steps, None)  # its loop may have been left without closing the generator
        self.stack[EpochBody] = EpochBody(self._progress.training.recorded)

    def leave_epochs(self) -> None:
        self.stack.pop(EpochBody, None)

    def declare_safe_points(self) -> None:
        """Note that the loop, or its adapter, calls `Tracker.safe_point` from here on."""
        if SafePointCalls not in self.stack:
            self.stack[SafePointCalls] = SafePointCalls(self._progress.depth)

    def load(self, made_safe_point_calls: bool) -> None:
        self._saved_loop_made_calls = made_safe_point_calls

    # What follows from them

    def has(self, kind: type[Driver]) -> bool:
        """Return whether a driver of that class is open."""
        return kind in self.stack

    @property
    def expects_safe_point_calls(self) -> bool:
        """Whether the loop, or its adapter, is known to call `Tracker.safe_point`.

        The call may come after `record`. So in the first step after a resume, the state tells.
        """
        if SafePointCalls in self.stack:
            return True
        is_first_step = self._progress.steps_of_this_training <= 1
        return self._saved_loop_made_calls and self._resumes.has_resumed and is_first_step

    @property
    def records_are_safe(self) -> bool:
        """Whether the loop offers no better safe point than the end of `record`."""
        if self.expects_safe_point_calls:
            return False
        recorded = self._progress.training.recorded
        for driver in self.stack.values():  # noqa: SIM110, since a step may ask, and this is quicker
            if not driver.allows_safe_record(recorded):
                return False
        return True

    # Between two batches

    def note_idle(self) -> None:
        """Note that the loop has finished with a batch, and will next only draw another."""
        training = self._progress.training
        self._idle_at = training.recorded, training.batches_begun

    @property
    def is_idle(self) -> bool:
        """Whether this training has taken a step, and has begun nothing since `note_idle`."""
        training = self._progress.training
        is_unmoved = self._idle_at == (training.recorded, training.batches_begun)
        return is_unmoved and self._progress.steps_of_this_training > 0

    # Hooks

    def phase_entered(self, tracker: Any, phase: Phase, opener: Opener) -> None:
        self._idle_at = None
        if phase.trains:
            self.stack.clear()

    def epoch_counted(self, phase: Phase) -> None:
        if phase.trains:
            self._idle_at = None

    def phase_leaving(self, phase: Phase) -> None:
        calls = self.stack.get(SafePointCalls)
        if calls is not None and calls.depth >= self._progress.depth:
            del self.stack[SafePointCalls]
