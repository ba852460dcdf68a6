"""The action that multiplies an optimizer setting."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

from stepsignal.actions.action import Action
from stepsignal.actions.stored import Ledger
from stepsignal.core.controls import Controls, read_setting
from stepsignal.core.protocols import KeepsRunState, LeavesWeights
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import TriggerLike, as_trigger
from stepsignal.support import checks
from stepsignal.support.errors import logger

#: A schedule may move the setting by this share of a decay, in the step that overwrites it.
_TOLERANCE = 0.25


class _Reading(NamedTuple):
    step: int
    value: float
    #: The part of ``value`` that is the decay's doing.
    factor: float


class Decay(Action, LeavesWeights, KeepsRunState):
    """Multiplies ``"lr"``, ``"eps"`` or another setting by ``factor``, in every parameter group.

    ``"critic.lr"`` means only the optimizer that the controls know as ``critic``. A loop that sets
    the rate by hand must multiply it by the attribute `factor`.
    """

    needs = ("scale",)

    def __init__(self, name: str, factor: float, trigger: TriggerLike) -> None:
        checks.instance("name", name, str)
        self.name = name
        self._each_time = checks.positive_number("factor", factor)
        self.trigger = as_trigger(trigger)
        self._product = 1.0
        self._reading: _Reading | None = None
        self._is_watching = True

    @property
    def factor(self) -> float:
        """The product of this callback's decays so far. It is 1 at first, and a resume keeps it."""
        self._is_watching = False  # the loop knows of the decay
        return self._product

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        controls.scale(self.name, 1.0)
        self._reading = None

    def on_trigger(self, tracker: Tracker) -> None:
        if tracker.internals.before_action is None:
            super().on_trigger(tracker)
        else:  # after the rollback that waits there
            tracker.at_safe_point(lambda: Action.on_trigger(self, tracker))

    def act(self, tracker: Tracker, controls: Controls) -> None:
        controls.scale(self.name, self._each_time)
        self._product *= self._each_time
        if Ledger in tracker.internals.shared:
            tracker.internals.shared[Ledger].experiments.note_change(controls)
        logger.info("multiplied %s by %g at step %d", self.name, self._each_time, tracker.step)
        self._watch(tracker, self._each_time)

    def on_epoch_begin(self, tracker: Tracker) -> None:
        """A loop may set the rate only as an epoch begins, long after the decay."""
        if tracker.phase == "train" and self._reading is None:
            self._watch(tracker, self._product)

    def _watch(self, tracker: Tracker, factor: float) -> None:
        """Read the setting, and look after the next step whether the loop has overwritten it."""
        if self._is_watching and factor != 1 and tracker.internals.state.is_training:
            value = read_setting(tracker.controls, self.name)
            if value:
                self._reading = _Reading(tracker.step, value, factor)
                tracker.at_safe_point(self._look)

    def _look(self, tracker: Tracker) -> None:
        reading = self._reading
        if reading is None or not self._is_watching:
            return
        if tracker.step == reading.step:
            tracker.at_safe_point(self._look)
            return
        self._reading, value = None, read_setting(tracker.controls, self.name)
        if value and value / reading.value > 0:
            left_of_decay = math.log(value / reading.value * reading.factor)
            if abs(left_of_decay) < _TOLERANCE * abs(math.log(reading.factor)):
                self._is_watching = False
                warnings.warn(
                    f"the loop has overwritten the decay of {self.name!r}; where it sets that, "
                    "multiply it by Decay.factor, as in `rate * decay.factor`",
                    stacklevel=2,
                )

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self._product}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._product = state.get("factor", 1.0)
