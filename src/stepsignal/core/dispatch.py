"""Calls the callbacks: by priority, windows in row order, and nobody skipped after an error."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, Any, Callable, Collection, NamedTuple, Sequence

from stepsignal.core.callback import Callback, Sink
from stepsignal.core.failures import ErrorPolicy, raise_first
from stepsignal.core.triggers import Trigger, as_trigger
from stepsignal.core.window import STEERING_PHASES, Window

if TYPE_CHECKING:
    from stepsignal.core.tracker import Tracker

# Each stage of a callback, and the question that triggers are asked at the same moment.
_QUESTIONS = {
    "on_begin": "start",
    "_on_controls": None,
    "on_epoch_begin": None,
    "on_step_begin": None,
    "on_step_end": "after_step",
    "on_window": "after_row",
    "on_epoch_end": "after_epoch",
    "on_end": "at_end",
}
STAGES = tuple(_QUESTIONS)


class _Listener(NamedTuple):
    callback: Callback
    method: Callable[..., None] | None
    triggers: frozenset[int]  # ids of the parts of its trigger that can fire at this stage


class _Call(NamedTuple):
    callback: Callback
    stage: str
    arguments: tuple[Any, ...]


class Dispatcher:
    def __init__(self, callbacks: Sequence[Callback], policy: ErrorPolicy) -> None:
        self.callbacks = callbacks
        self._parts = {
            id(callback): as_trigger(callback.trigger)._parts()
            for callback in callbacks
            # A callback may have a `trigger` of its own that is none of our business.
            if overrides(callback, Callback, "on_trigger") and callback.trigger is not None
        }
        unique = {id(part): part for parts in self._parts.values() for part in parts}
        self.triggers = list(unique.values())
        self._policy = policy
        self._entered: list[Callback] = []
        self._undelivered: deque[_Call] = deque()
        self._receiving: set[int] = set()
        self._find_listeners()

    def enter(self, with_sinks: bool) -> None:
        for callback in self.callbacks:
            if isinstance(callback, Sink) and not with_sinks:
                continue
            try:
                callback.__enter__()
            except BaseException as error:
                raise_first(self._policy.handle(callback, "__enter__", error))
            else:
                self._entered.append(callback)
        self._find_listeners()

    def exit(self, error: BaseException | None) -> None:
        details = (type(error), error, error.__traceback__) if error else (None, None, None)
        errors: list[BaseException] = []
        while self._entered:
            errors += self._call(self._entered.pop(), "__exit__", details)
        self._find_listeners()
        raise_first(errors)

    def stage(self, name: str, tracker: Tracker, ask: tuple[Any, ...] | None = None) -> None:
        """Run one stage. Triggers are asked too, with the arguments ``ask``, if given."""
        errors: list[BaseException] = []
        fired = self._ask(name, tracker, ask, errors) if ask is not None else ()
        for callback, method, triggers in self.listeners[name]:
            if method is not None:
                try:
                    method(tracker)
                except BaseException as error:
                    errors += self._policy.handle(callback, name, error)
            if fired and not triggers.isdisjoint(fired):
                errors += self._call(callback, "on_trigger", (tracker,))
        if errors:
            raise_first(errors)

    def post(self, tracker: Tracker, window: Window) -> list[BaseException]:
        """Queue a window for `deliver`, and return the errors of the triggers that read it."""
        errors: list[BaseException] = []
        firings = []
        if self._askable["on_window"] and window.phase in STEERING_PHASES:
            firings = [self._ask("on_window", tracker, (row,), errors) for row in window.rows()]
        calls = []
        for callback, method, triggers in self.listeners["on_window"]:
            if method is not None:
                calls.append(_Call(callback, "on_window", (tracker, window)))
            if triggers:
                count = sum(not triggers.isdisjoint(fired) for fired in firings)
                count = min(count, 1) if callback._once_per_window else count
                calls += [_Call(callback, "on_trigger", (tracker,))] * count
        self._undelivered.extend(calls)
        return errors

    def deliver(self) -> list[BaseException]:
        """Work off the queue. A callback that flushes gets its next window once it returns."""
        errors: list[BaseException] = []
        index = 0
        while index < len(self._undelivered):
            call = self._undelivered[index]
            if id(call.callback) in self._receiving:
                index += 1
                continue
            try:
                self._receiving.add(id(call.callback))
                del self._undelivered[index]
                errors += self._call(*call)
            finally:
                self._receiving.discard(id(call.callback))
            index = 0
        return errors

    def rows_wanted(self, phase: str) -> float:
        wanted = math.inf
        for callback in self._row_counters:
            wanted = min(wanted, callback._rows_wanted(phase))
        return wanted

    def _call(
        self, callback: Callback, stage: str, arguments: tuple[Any, ...]
    ) -> list[BaseException]:
        try:
            getattr(callback, stage)(*arguments)
        except BaseException as error:
            return self._policy.handle(callback, stage, error)
        return []

    def _ask(
        self, stage: str, tracker: Tracker, arguments: tuple[Any, ...], errors: list[BaseException]
    ) -> Collection[int]:
        fired = []
        for trigger, question in self._askable[stage]:
            try:
                if question(tracker, *arguments):
                    fired.append(id(trigger))
            except BaseException as error:
                errors += self._policy.handle(trigger, str(_QUESTIONS[stage]), error)
        return fired

    def _find_listeners(self) -> None:
        self.listeners: dict[str, list[_Listener]] = {}
        self._askable: dict[str, list[tuple[Trigger, Callable[..., Any]]]] = {}
        for stage, question in _QUESTIONS.items():
            self._askable[stage] = [
                (trigger, getattr(trigger, question))
                for trigger in self.triggers
                if question and overrides(trigger, Trigger, question)
            ]
            asked = frozenset(id(trigger) for trigger, _ in self._askable[stage])
            candidates = [
                _Listener(
                    callback,
                    getattr(callback, stage) if overrides(callback, Callback, stage) else None,
                    asked.intersection(map(id, self._parts.get(id(callback), ()))),
                )
                for callback in self._entered
            ]
            self.listeners[stage] = [one for one in candidates if one.method or one.triggers]
        self.hears_step_begin = bool(self.listeners["on_step_begin"])
        self.hears_step_end = bool(self.listeners["on_step_end"])
        self._row_counters = [
            callback for callback in self._entered if overrides(callback, Callback, "_rows_wanted")
        ]


def overrides(instance: object, base: type, name: str) -> bool:
    return getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)
