"""Callbacks that end training."""

from __future__ import annotations

import cmath
from contextlib import suppress
from typing import Any

import numpy as np

from stepsignal.core.callback import Callback
from stepsignal.core.protocols import Timed
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.core.watched import WatchedName
from stepsignal.process.rank import waits_for_workers
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.support import checks
from stepsignal.support.errors import logger


class StopOnNonFinite(Callback):
    """Stops training when ``name`` is NaN or infinite, and names the first such step."""

    def __init__(self, name: str = "loss") -> None:
        self._watched = WatchedName(name, type(self).__name__)
        self._has_fired = False

    def on_begin(self, tracker: Tracker) -> None:
        self._has_fired &= tracker.internals.state.diverged
        _warn_if_it_stops_alone(tracker)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        name = self._watched.name
        if window.phase not in STEERING_PHASES or self._has_fired:
            return
        if tracker.internals.state.is_undone(window.phase, window.table.steps[-1]):
            return
        if name not in window:
            if name == "loss" and window.phase == "train":  # any other name may be yet to come
                self._watched.warn_if_absent(tracker)
            return
        table = window.table
        with suppress(TypeError, OverflowError):  # the usual column is cleared by one call
            values = table.columns[name].values
            if np.ndarray not in map(type, values) and cmath.isfinite(sum(values)):
                return
        for value, row in zip(*table.columns[name]):
            if not is_finite(value):
                what = "not finite" if isinstance(value, np.ndarray) else value
                shown = name if name.isprintable() else repr(name)  # a terminal obeys control codes
                reason = f"{shown} is {what} at step {table.steps[row]}"
                self._has_fired = True
                tracker.request_stop(reason, final=True)
                tracker.internals.state.note_divergence()
                logger.warning("stopping: %s", reason)
                return

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._watched.warn_if_absent(tracker)


class StopWhen(Callback):
    """Stops training when ``trigger`` fires. The stop is final, unless the clock fired it."""

    def __init__(self, trigger: TriggerLike) -> None:
        self.trigger = as_trigger(trigger)

    def on_begin(self, tracker: Tracker) -> None:
        parts = parts_of(self.trigger) if isinstance(self.trigger, Trigger) else ()
        if any(checks.overrides(part, Trigger, "after_row") for part in parts):
            _warn_if_it_stops_alone(tracker)

    def on_trigger(self, tracker: Tracker) -> None:
        clocks = (part for part in parts_of(as_trigger(self.trigger)) if isinstance(part, Timed))
        is_time_limit = tracker.trigger_row is None and any(
            clock.has_fired_by_clock(tracker.step) for clock in clocks
        )
        reason = f"{self.trigger!r} fired at step {tracker.step}"
        tracker.request_stop(reason, final=not is_time_limit)


def _warn_if_it_stops_alone(tracker: Tracker) -> None:
    if tracker.phase == "train" and tracker.group.size == 1 and waits_for_workers():
        tracker.internals.state.warn_once(
            "stops alone",
            "TF_CONFIG names several workers, and this tracker has no group, so a stop may end "
            "one worker and leave the others waiting for it; on every worker, pass "
            "Tracker(group=DistributedGroup(strategy)), from stepsignal.adapters.tensorflow",
        )


def is_finite(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "fc" or bool(np.isfinite(value).all())
    return not isinstance(value, (float, complex)) or cmath.isfinite(value)
