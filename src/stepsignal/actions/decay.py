"""The action that multiplies an optimizer setting."""

from __future__ import annotations

from stepsignal.actions.action import Action
from stepsignal.core import checks
from stepsignal.core.controls import Controls
from stepsignal.core.failures import logger
from stepsignal.core.tracker import Tracker
from stepsignal.core.triggers import TriggerLike, as_trigger


class Decay(Action):
    """Multiplies ``"lr"``, ``"eps"`` or another setting by ``factor``, in every parameter group."""

    _operation = "scale"

    def __init__(self, name: str, factor: float, trigger: TriggerLike) -> None:
        checks.instance("name", name, str)
        self.name = name
        self.factor = checks.positive_number("factor", factor)
        self.trigger = as_trigger(trigger)

    def _prepare(self, tracker: Tracker, controls: Controls) -> None:
        controls.scale(self.name, 1.0)

    def _act(self, tracker: Tracker, controls: Controls) -> None:
        controls.scale(self.name, self.factor)
        logger.info("multiplied %s by %g at step %d", self.name, self.factor, tracker.step)
