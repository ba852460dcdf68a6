"""Works out once which callbacks hear each stage and which triggers are checked at it."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

from stepsignal.core.callback import Callback
from stepsignal.core.calls import Call
from stepsignal.core.protocols import (
    KnowsNextStep,
    ScansColumn,
    WantsRows,
    fires_once_per_window,
    is_built_in,
    only_watches_clock,
)
from stepsignal.core.trigger import Trigger, as_trigger, parts_of
from stepsignal.support.checks import overrides

#: Each stage of a callback, and the method of the triggers that is called at the same moment.
_TRIGGER_METHODS = {
    "on_begin": "start",
    "on_epoch_begin": None,
    "on_step_begin": None,
    "on_step_end": "after_step",
    "on_window": "after_row",
    "on_epoch_end": "after_epoch",
    "on_end": "at_end",
    "on_snapshot": None,
}
STAGES = tuple(_TRIGGER_METHODS)


class OwnedTrigger(NamedTuple):
    trigger: Trigger
    #: The indices of the callbacks that it fires.
    owners: list[int]


class TriggerCheck(NamedTuple):
    """One method of one trigger, which is called to learn whether it fires."""

    trigger: Trigger
    name: str
    method: Callable[..., object]
    owners: set[int]


def find_triggers(callbacks: Sequence[Callback]) -> list[OwnedTrigger]:
    """Return each trigger once, however many callbacks share it."""
    found: dict[int, OwnedTrigger] = {}
    for index, callback in enumerate(callbacks):
        # Without `on_trigger`, an attribute named `trigger` is the callback's own business.
        if overrides(callback, Callback, "on_trigger") and callback.trigger is not None:
            for part in parts_of(as_trigger(callback.trigger)):
                found.setdefault(id(part), OwnedTrigger(part, [])).owners.append(index)
    return list(found.values())


class Listeners:
    """Who must be called when, for the callbacks that are ``entered``, given by their indices."""

    def __init__(self, entered: dict[int, Callback], triggers: Sequence[OwnedTrigger]) -> None:
        #: By stage, a call for each callback that overrides it.
        self.calls = {
            stage: [
                Call(index, stage)
                for index, callback in entered.items()
                if overrides(callback, Callback, stage)
            ]
            for stage in STAGES
        }
        #: By stage, the checks of the triggers that may fire there.
        self.checks = {
            stage: [
                TriggerCheck(trigger, name, getattr(trigger, name), entered.keys() & owners)
                for trigger, owners in triggers
                if name and overrides(trigger, Trigger, name)
            ]
            for stage, name in _TRIGGER_METHODS.items()
        }
        #: The step triggers that can tell their next step, and are left alone until it comes.
        self.scheduled = [
            check.trigger
            for check in self.checks["on_step_end"]
            if isinstance(check.trigger, KnowsNextStep) and is_built_in(check.trigger, "after_step")
        ]
        #: Whether a callback must hear the beginning of every step.
        self.hears_step_begin = self._hears_every_step(entered, "on_step_begin")
        has_other_step_triggers = len(self.checks["on_step_end"]) > len(self.scheduled)
        #: Whether a callback or a trigger must hear the end of every step.
        self.hears_step_end = (
            self._hears_every_step(entered, "on_step_end") or has_other_step_triggers
        )
        #: Whether one of them must hear the end of a step from time to time, to read the clock.
        self.needs_timer = any(
            only_watches_clock(listener) for listener in (*entered.values(), *self.scheduled)
        )
        #: By their ids, the value triggers that can read a whole window in one call.
        self.scanners = {
            id(check.trigger): check.trigger
            for check in self.checks["on_window"]
            if isinstance(check.trigger, ScansColumn) and is_built_in(check.trigger, "after_row")
        }
        #: The indices of the callbacks that only the last firing row of a window fires.
        self.once_per_window = {
            index for index, callback in entered.items() if fires_once_per_window(callback)
        }
        #: A window closes at each multiple of these numbers of rows.
        self.row_counts = {
            callback.rows_per_call()
            for callback in entered.values()
            if isinstance(callback, WantsRows)
        } - {0}

    def _hears_every_step(self, entered: dict[int, Callback], stage: str) -> bool:
        callbacks = (entered[call.owner] for call in self.calls[stage])
        return any(
            not (only_watches_clock(callback) and is_built_in(callback, stage))
            for callback in callbacks
        )
