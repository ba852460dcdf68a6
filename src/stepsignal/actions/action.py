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
from stepsignal.layers.rest import Rest
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.weights import WeightHistory
from stepsignal.support import checks
from stepsignal.tracker import Tracker

_REPLACING_WEIGHTS = {"load", "load_weights", "roll_back"}


class Action(Callback, UsesControls):
    """A callback that works on the model. Set ``trigger`` and ``needs``, and write `act`.

    It fails before the first step if training has no controls that can do what it needs.
    A subclass that has its own ``on_begin`` or ``on_trigger`` must call this one's.

    ``needs`` lists methods of `Controls`. An action that fires before training has begun warns, and
    acts when training next begins.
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
        rest = Rest.of(tracker)
        if rest.is_awaited and self.__must_wait_for_rest(tracker) and rest.postpone(self):
            return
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

    def __must_wait_for_rest(self, tracker: Tracker) -> bool:
        """Return whether acting now would replace weights among a trainer's other callbacks."""
        if checks.overrides(self, Action, "on_trigger"):
            return False  # that method chooses the moment, and must not be called twice
        follows_rollback = WeightHistory.of(tracker).is_rollback_waiting
        return follows_rollback or not _REPLACING_WEIGHTS.isdisjoint(needs_of(self))

    def __why_unable(self, controls: Controls) -> str | None:
        """Return why the controls cannot do all that the action needs, or None if they can."""
        return next(filter(None, map(controls.why_unable, needs_of(self))), None)


def needs_of(action: Action) -> list[str]:
    """Return the names of the operations that an action needs."""
    needs = [action.needs] if isinstance(action.needs, str) else action.needs
    return [checks.one_of("what an action needs", name, OPERATIONS) for name in needs]
