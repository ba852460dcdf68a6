"""Who hears each stage and which triggers are asked, worked out once, so that a step need not."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from stepsignal.core.callback import Callback
from stepsignal.core.protocols import (
    FiresOncePerWindow,
    KnowsNextStep,
    ScansColumn,
    Ticks,
    UsesControls,
    WantsRows,
    is_built_in,
)
from stepsignal.core.trigger import Trigger, as_trigger, parts_of
from stepsignal.support.checks import overrides

# Each stage of a callback, and the question that triggers are asked at the same moment.
QUESTIONS = {
    "on_begin": "start",
    "on_epoch_begin": None,
    "on_step_begin": None,
    "on_step_end": "after_step",
    "on_window": "after_row",
    "on_epoch_end": "after_epoch",
    "on_end": "at_end",
}
STAGES = tuple(QUESTIONS)


class Call(NamedTuple):
    place: int  # the callback's, in running order
    stage: str
    argument: Any = None  # the window, the row that fired, or the function that has waited


class Question(NamedTuple):
    trigger: Trigger
    name: str
    ask: Callable[..., object]
    places: set[int]  # of the callbacks that it serves


def find_triggers(callbacks: Sequence[Callback]) -> list[tuple[Trigger, list[int]]]:
    """Each trigger once, with the places of the callbacks that it serves."""
    found: dict[int, tuple[Trigger, list[int]]] = {}
    for place, callback in enumerate(callbacks):
        # A callback may have a `trigger` of its own that is none of our business.
        if overrides(callback, Callback, "on_trigger") and callback.trigger is not None:
            for part in parts_of(as_trigger(callback.trigger)):
                found.setdefault(id(part), (part, []))[1].append(place)
    return list(found.values())


class Listeners:
    def __init__(
        self, entered: dict[int, Callback], triggers: Sequence[tuple[Trigger, list[int]]]
    ) -> None:
        self.calls: dict[str, list[Call]] = {}
        for stage in STAGES:
            places = (place for place, one in entered.items() if overrides(one, Callback, stage))
            self.calls[stage] = [Call(place, stage) for place in places]
        for stage in ("on_controls", "on_first_step", "on_release", "on_late_safe_point"):
            places = (place for place, one in entered.items() if isinstance(one, UsesControls))
            self.calls[stage] = [Call(place, stage) for place in places]
        self.questions = {
            stage: [
                Question(
                    trigger,
                    question,
                    getattr(trigger, question),
                    {place for place in served if place in entered},
                )
                for trigger, served in triggers
                if question and overrides(trigger, Trigger, question)
            ]
            for stage, question in QUESTIONS.items()
        }
        self.foreseen = [
            trigger
            for trigger, *_ in self.questions["on_step_end"]
            if isinstance(trigger, KnowsNextStep) and is_built_in(trigger, "after_step")
        ]
        #: For the two stages of a step, the callbacks that must hear each one.
        self.eager = {
            stage: [call for call in self.calls[stage] if not _ticks(entered[call.place], stage)]
            for stage in ("on_step_begin", "on_step_end")
        }
        self.ticks = any(isinstance(one, Ticks) for one in (*entered.values(), *self.foreseen))
        self.scanners = {
            id(trigger): trigger
            for trigger, *_ in self.questions["on_window"]
            if isinstance(trigger, ScansColumn) and is_built_in(trigger, "after_row")
        }
        self.once_per_window = {
            place for place, one in entered.items() if isinstance(one, FiresOncePerWindow)
        }
        counters = (one for one in entered.values() if isinstance(one, WantsRows))
        self.row_counts = {one.rows_per_call() for one in counters} - {0}


def _ticks(callback: Callback, stage: str) -> bool:
    return isinstance(callback, Ticks) and is_built_in(callback, stage)
