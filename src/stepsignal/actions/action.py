"""The base class of callbacks that reach the model through `Controls`.

An action's `prepare` is called once training has both begun and got its controls. From then on its
`act` is called whenever its trigger fires. A firing between two trainings waits for the next one.
"""

from __future__ import annotations

import warnings
from typing import Sequence

from stepsignal.controls import OPERATIONS, Controls
from stepsignal.core.callback import Callback
from stepsignal.core.protocols import label_of
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import UsesControls, lets_rollback_wait
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.weights import WeightHistory
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class Action(Callback, UsesControls):
    """A callback that works on the model. Set ``trigger`` and ``needs``, and write `act`.

    It fails before the first step if training has no controls that can do what it needs.
    A subclass that has its own ``on_begin`` or ``on_trigger`` must call this one's.
    """

    #: The methods of `Controls` that the action calls.
    needs: Sequence[str] = ()

    # These names are mangled, so that they cannot clash with those of a subclass.
    __awaits_controls = __is_prepared = False
    __pending_firings = 0

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        """Get ready once training has its controls. Raise here if `act` would fail later."""

    def act(self, tracker: Tracker, controls: Controls) -> None:
        """Do the action's work. This is called when ``self.trigger`` has fired."""
        raise NotImplementedError(f"write {type(self).__name__}.act(self, tracker, controls)")

    def on_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self.__awaits_controls = True
            self.on_controls(tracker)  # an adapter inside `with tracker:` brings them only later

    def on_controls(self, tracker: Tracker) -> None:
        controls = tracker.controls
        if controls is None:
            return
        self.__awaits_controls = False
        outcome = RunOutcome.of(tracker)
        if outcome.is_refused:
            return  # an earlier action has refused the run, and preparing may write to the disk
        try:
            obstacle = self.__why_unable(controls)
            if obstacle is not None:
                raise ValueError(f"{label_of(self)} cannot work: {obstacle}")
            self.prepare(tracker, controls)
        except Exception:
            outcome.note_refusal()
            raise
        self.__is_prepared = True
        if Resumes.of(tracker).is_just_resumed:
            self.__pending_firings = 0  # they were for the model that the resume replaced
        while self.__pending_firings:
            self.__pending_firings -= 1
            self.act(tracker, controls)

    def on_first_step(self, tracker: Tracker) -> None:
        if self.__awaits_controls:
            self.__awaits_controls = False
            raise ValueError(
                f"{label_of(self)} needs Controls to reach the model; "
                "train through an adapter, or pass Tracker(controls=...); "
                "defaults(folder, snapshot=None) needs none"
            )

    def on_trigger(self, tracker: Tracker) -> None:
        if not lets_rollback_wait(self):
            WeightHistory.of(tracker).hasten_rollback(tracker)
        controls = tracker.controls
        # Before training has begun, a `Resume` may still be about to replace the model.
        if self.__is_prepared and controls is not None and self.__why_unable(controls) is None:
            self.act(tracker, controls)
        elif not self.__awaits_controls:
            self.__pending_firings += 1
            warnings.warn(
                f"{label_of(self)} fired while no model is in training; "
                "it will act when training next begins, so evaluate in training instead",
                stacklevel=2,
            )

    def __why_unable(self, controls: Controls) -> str | None:
        """Return why the controls cannot do all that the action needs, or None if they can."""
        needs = [self.needs] if isinstance(self.needs, str) else self.needs
        operations = (checks.one_of("what an action needs", name, OPERATIONS) for name in needs)
        return next(filter(None, map(controls.why_unable, operations)), None)
