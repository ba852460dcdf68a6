"""Where a run stands: its counters, its open phases and its stop."""

from __future__ import annotations

import warnings
from enum import Enum
from typing import Any, Callable

from stepsignal.rows.additions import Additions
from stepsignal.rows.rules import Rules
from stepsignal.support.part import Part
from stepsignal.support.stops import Stop


class Warner(Part):
    """Gives each kind of warning once in a tracker's life."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn_once(self, kind: str, message: str, stacklevel: int = 2) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warnings.warn(message, stacklevel=stacklevel + 1)


class Phase:
    """One open phase: "train", "eval", "test" or "predict".

    A step changes only ``recorded``. Whatever else moves with the steps is kept as the value that
    ``recorded`` had at some moment, so that a step has nothing more to update.
    """

    def __init__(self, name: str, added: Additions) -> None:
        self.name = name
        #: What a `record` adds to the tracker's step: 1 in training, and otherwise 0. So it also
        #: tells whether this is training.
        self.trains = int(name == "train")
        #: The values that `add` has given to the coming step.
        self.added = added
        #: Whether its reports are named as a test's results.
        self.is_test = name == "test"
        #: Whether triggers may read its reports.
        self.steers = not self.is_test
        #: The names that an adapter will report for this evaluation once the phase has ended.
        self.promised_names: set[str] = set()
        #: The steps, or outside training the batches, that were recorded. It never goes back.
        self.recorded = 0
        #: The calls of `begin_step`. A step of several micro-batches has one for each.
        self.batches_begun = 0
        #: ``recorded`` when the step in progress began, so that it begins only once.
        self.step_began_at: int | None = None
        #: ``recorded`` when this pass over the data began. An evaluation's windows count from it.
        self.pass_began_at = 0
        self.in_epoch = False
        #: True in training, from its beginning until its first step.
        self.awaits_first_step = False
        #: Functions that are called with the tracker, once, as training takes its first step.
        self.before_first_step: list[Callable[[Any], object]] = []

    @property
    def is_in_step(self) -> bool:
        """Whether `begin_step` has begun a step that is not recorded yet."""
        return self.step_began_at == self.recorded


class Ending(Enum):
    """How far the latest training is with its end."""

    NOT_BEGUN = "it is under way"
    BEGUN = "it is ending, perhaps with an error, or it has ended"
    CLEAN = "it is ending, and its last rows have been delivered without an error"


class Progress(Part):
    """The counters, the stack of open phases, and the stop."""

    def __init__(self, step: int, total_steps: int | None, rules: Rules, warner: Warner) -> None:
        self.step = step
        self.epoch = 0
        self.total_steps = total_steps
        self.rules = rules
        self._warner = warner
        #: The phase of each `begin` that is still to be ended, with the innermost last.
        self.open_phases: list[Phase] = []
        #: The last of those, or None outside a run.
        self.current: Phase | None = None
        #: All trainings of a tracker use this one phase, so that its counts continue.
        self.training = self._new_phase("train")
        #: ``training.recorded`` when the latest training began.
        self.training_began_at = 0
        self.ending = Ending.NOT_BEGUN
        self.stop_reason: str | None = None
        self.final_stop: Stop | None = None

    # Phases

    @property
    def depth(self) -> int:
        return len(self.open_phases)

    @property
    def is_training(self) -> bool:
        """Whether training is open. That is also so during an evaluation inside it."""
        return self.training in self.open_phases

    @property
    def is_reentered(self) -> bool:
        """Whether the current phase was begun inside itself, so that the next `end` ends none."""
        return self.depth > 1 and self.open_phases[-2] is self.current

    @property
    def is_closing(self) -> bool:
        """Whether training has begun to end, cleanly or not."""
        return self.ending is not Ending.NOT_BEGUN

    @property
    def is_ending_cleanly(self) -> bool:
        return self.ending is Ending.CLEAN

    @property
    def steps_of_this_training(self) -> int:
        return self.training.recorded - self.training_began_at

    def enter(self, name: str) -> Phase:
        """Make the phase of that name the current one, and return it."""
        outer = self.current
        if outer is not None and outer.name == name:
            phase = outer
        elif name == "train":
            phase = self.training
            phase.step_began_at, phase.awaits_first_step, phase.steers = None, True, True
            self.training_began_at, self.ending = phase.recorded, Ending.NOT_BEGUN
        else:
            phase = self._new_phase(name)
            if outer is not None and outer.is_test:
                phase.is_test, phase.steers = True, False
        self.open_phases.append(phase)
        self.current = phase
        return phase

    def leave(self) -> None:
        """Undo the last `enter`."""
        phase = self.open_phases.pop()
        self.current = self.open_phases[-1] if self.open_phases else None
        if phase.trains and self.is_ending_cleanly:
            self.ending = Ending.BEGUN
        if phase.trains and not self.is_training:
            phase.added.clear()

    def mute_evaluation(self, is_test: bool) -> None:
        """Keep the current evaluation's reports from the triggers, and perhaps make it a test."""
        phase = self.current
        if phase is not None and not phase.trains:
            phase.steers = False
            phase.is_test = phase.is_test or is_test

    def waive_first_step(self) -> None:
        """Let this training end without a step, and without the checks that come at the first."""
        self.training.awaits_first_step = False

    def _new_phase(self, name: str) -> Phase:
        return Phase(name, Additions(self.rules, self._warner.warn_once))

    # The stop

    @property
    def reached_total(self) -> bool:
        return self.total_steps is not None and self.step >= self.total_steps

    @property
    def must_end(self) -> bool:
        """Whether the loop should take no further step."""
        total = self.total_steps  # every step asks, so this does not call `reached_total`
        return self.stop_reason is not None or (total is not None and self.step >= total)

    def stop(self, stop: Stop) -> None:
        """Note a stop. The first reason stays, and so does the first final stop."""
        if self.stop_reason is None:
            self.stop_reason = stop.reason
        if stop.is_final and self.final_stop is None:
            self.final_stop = stop

    def replace_stop(self, reason: str | None) -> None:
        """Forget every stop so far. With a reason, a stop that is not final takes their place."""
        self.stop_reason, self.final_stop = reason, None
