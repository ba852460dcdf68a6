"""The action that multiplies an optimizer setting."""

from __future__ import annotations

from stepsignal.actions.action import Action
from stepsignal.actions.stored import Ledger
from stepsignal.core.controls import Controls
from stepsignal.core.protocols import LeavesWeights
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import TriggerLike, as_trigger
from stepsignal.support import checks
from stepsignal.support.errors import logger


class Decay(Action, LeavesWeights):
    """Multiplies ``"lr"``, ``"eps"`` or another setting by ``factor``, in every parameter group.

    ``"critic.lr"`` means only the optimizer that the controls know as ``critic``.
    """

    needs = ("scale",)

    def __init__(self, name: str, factor: float, trigger: TriggerLike) -> None:
        checks.instance("name", name, str)
        self.name = name
        self.factor = checks.positive_number("factor", factor)
        self.trigger = as_trigger(trigger)

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        controls.scale(self.name, 1.0)
        tracker.internals.shared.setdefault(Decay, set()).add(self.name)

    def on_trigger(self, tracker: Tracker) -> None:
        if tracker.internals.before_action is None:
            super().on_trigger(tracker)
        else:  # after the rollback that waits there
            tracker.at_safe_point(lambda: Action.on_trigger(self, tracker))

    def act(self, tracker: Tracker, controls: Controls) -> None:
        controls.scale(self.name, self.factor)
        if Ledger in tracker.internals.shared:
            tracker.internals.shared[Ledger].experiments.note_change(controls)
        logger.info("multiplied %s by %g at step %d", self.name, self.factor, tracker.step)
