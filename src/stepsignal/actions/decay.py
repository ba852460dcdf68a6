"""The action that multiplies an optimizer setting."""

from __future__ import annotations

import math
import warnings
from typing import Any, NamedTuple

from stepsignal.actions.action import Action
from stepsignal.actions.experiment import is_same
from stepsignal.actions.stored import SnapshotManager
from stepsignal.controls import Controls, read_setting
from stepsignal.core.progress import Progress
from stepsignal.core.trigger import TriggerLike, as_trigger
from stepsignal.layers.attached import Attached
from stepsignal.layers.weights import WeightHistory
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker

#: How closely a change must cancel a decay to count as an overwrite, as a share of that decay.
_TOLERANCE = 0.25


class _Watch(NamedTuple):
    """Readings of a setting, which show whether the loop overwrites its decay."""

    #: The factor by which the setting has been decayed.
    factor: float
    #: The setting by step: right after the decay, and after each of the next two steps.
    values: dict[int, float]

    def shows_overwrite(self) -> bool:
        """Return whether the first step has undone the decay.

        The second step tells how much a schedule alone moves the setting, and that is subtracted.
        """
        first, second, third = self.values.values()
        unscheduled_change = math.log(second / first) - math.log(third / second)
        change_if_overwritten = -math.log(self.factor)
        margin = _TOLERANCE * abs(change_if_overwritten)
        return abs(unscheduled_change - change_if_overwritten) < margin


class Decay(Action):
    """Multiplies ``"lr"``, ``"eps"`` or another setting by ``factor``, in every parameter group.

    ``"critic.lr"`` means only the optimizer that the controls know as ``critic``. A loop that sets
    the rate by hand must multiply it by the attribute `factor`. A branch begins with the decays
    that `Every` and `At` would have brought by its step.

    Under PyTorch, "lr" also scales the scheduler's curve, so the scheduler must be among the
    controls. Under TensorFlow, the setting must come from a variable that is not trainable. Under
    Keras, MindSpore and Chainer, a setting that the framework's own schedule sets is refused. A
    `Decay` that goes by a score or by the clock starts anew in a branch.
    """

    needs = ("scale",)
    _keeps_run_state = True
    _lets_rollback_wait = True

    def __init__(self, name: str, factor: float, trigger: TriggerLike) -> None:
        checks.instance("name", name, str)
        self.name = name
        self._factor_per_firing = checks.positive_number("factor", factor)
        self.trigger = as_trigger(trigger)
        self._product = 1.0
        self._watching: _Watch | None = None
        self._has_warned = False
        #: The setting without any decay, once a decay has come between two trainings.
        self._undecayed: float | None = None
        #: How many firings came before a branch began, and how many of those have been applied.
        self._missed = self._made_up = 0

    @property
    def factor(self) -> float:
        """The product of this callback's decays so far. It is 1 at first, and a resume keeps it."""
        return self._product

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        for state in Attached.of(tracker).trainer_states:
            state.check_decay(self.name)
        controls.scale(self.name, 1.0)  # raises before training if the setting cannot be scaled
        self._watching = None
        # A trainer may make its optimizer anew for each training, as Lightning does.
        if self._undecayed is not None and is_same(
            read_setting(controls, self.name), self._undecayed
        ):
            controls.scale(self.name, self._product)
        if self._missed > self._made_up:
            self._multiply(controls, self._factor_per_firing ** (self._missed - self._made_up))
            self._made_up = self._missed

    def make_up_for(self, firings: int) -> None:
        """Have `prepare` apply the firings that came before a branch, counted from step 0."""
        self._missed = firings

    def _multiply(self, controls: Controls, factor: float) -> None:
        controls.scale(self.name, factor)
        self._product *= factor

    def on_trigger(self, tracker: Tracker) -> None:
        if not WeightHistory.of(tracker).is_rollback_waiting:
            super().on_trigger(tracker)
        else:  # decay after the rollback, which waits for the same safe point
            tracker.at_safe_point(lambda: Action.on_trigger(self, tracker))

    def act(self, tracker: Tracker, controls: Controls) -> None:
        self._multiply(controls, self._factor_per_firing)
        if not Progress.of(tracker).is_training:
            value = read_setting(controls, self.name)
            self._undecayed = value / self._product if value else value
        manager = SnapshotManager.find(tracker)
        if manager is not None:
            manager.experiments.note_change(controls)
        logger.info(
            "multiplied %s by %g at step %d", self.name, self._factor_per_firing, tracker.step
        )
        self._begin_watch(tracker, self._factor_per_firing)

    def on_epoch_begin(self, tracker: Tracker) -> None:
        """Watch the setting again, since a loop may overwrite it only as an epoch begins."""
        if tracker.phase == "train" and self._watching is None:
            self._begin_watch(tracker, self._product)

    def _begin_watch(self, tracker: Tracker, factor: float) -> None:
        """Follow the setting for two steps, to see whether the loop overwrites it."""
        if factor != 1 and Progress.of(tracker).is_training and not self._has_warned:
            self._watching = _Watch(factor, {})
            self._sample_setting(tracker)

    def _sample_setting(self, tracker: Tracker) -> None:
        """Read the setting at each safe point, and with three readings warn of an overwrite."""
        watch = self._watching
        if watch is None:
            return
        if tracker.step not in watch.values:
            watch.values[tracker.step] = read_setting(tracker.controls, self.name) or 0.0
        if min(watch.values.values()) <= 0:
            self._watching = None
        elif len(watch.values) < 3:
            tracker.at_safe_point(self._sample_setting)
        else:
            self._has_warned = watch.shows_overwrite()
            self._watching = None
            if self._has_warned:
                warnings.warn(
                    f"the loop has overwritten the decay of {self.name!r}; where it sets that, "
                    "multiply it by Decay.factor, as in `rate * decay.factor`",
                    stacklevel=2,
                )

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self._product, "undecayed": self._undecayed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._product = state.get("factor", 1.0)
        self._undecayed = state.get("undecayed")
