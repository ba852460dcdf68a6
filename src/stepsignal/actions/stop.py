"""Callbacks that end training."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from stepsignal.core.callback import Callback
from stepsignal.core.protocols import FiresByClock, label_of
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.core.watched import WatchedName
from stepsignal.layers.health import MOST_SKIPS_IN_A_ROW, Skips
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.stopping import StopRequests
from stepsignal.layers.weights import WeightHistory
from stepsignal.process.rank import waits_for_workers
from stepsignal.rows.finite import are_finite, is_finite
from stepsignal.rows.names import names_of_losses
from stepsignal.rows.window import Window
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.stops import StopKind
from stepsignal.tracker import Tracker


class StopOnNonFinite(Callback):
    """Stops training when ``name`` is NaN or infinite, and names the first such step.

    If the controls find the weights still finite, the update was skipped, as by a loss scaler,
    and training continues until 20 values in a row are not finite. Where no value is called
    "loss", that name stands for every name that ends in "/loss".

    Without controls that can check the weights, one such value stops the run.
    """

    def __init__(self, name: str = "loss") -> None:
        self._watched = WatchedName(name, type(self).__name__)
        self._has_fired = self._has_seen_name = self._steps_have_loss = False
        self._skips: dict[str, Skips] = defaultdict(Skips)

    def on_begin(self, tracker: Tracker) -> None:
        if not RunOutcome.of(tracker).has_diverged:
            self._has_fired = False
        _refuse_ungrouped_workers(self, tracker)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        columns, wanted = window.table.columns, self._watched.name
        if not window.steers or self._has_fired:
            return
        if WeightHistory.of(tracker).is_undone(window.phase, window.table.steps[-1]):
            self._skips.clear()
            return
        if window.phase == "train":
            self._steps_have_loss = "loss" in columns
        means_any_loss = wanted == "loss" and not self._steps_have_loss
        names = names_of_losses(columns) if means_any_loss else [wanted]
        for name in filter(columns.__contains__, names):
            self._has_seen_name = True
            self._check(tracker, window, name)
        # Only "loss" is expected in the first window. Any other name may come later.
        if wanted == "loss" and window.phase == "train" and not self._has_seen_name:
            self._watched.warn_if_absent(tracker)

    def _check(self, tracker: Tracker, window: Window, name: str) -> None:
        """Request a stop at the name's first value that shows divergence, if the window has one."""
        values, rows = window.table.columns[name]
        may_be_skipped = window.phase == "train" or name != self._watched.name
        skipped = self._skips[name].harmless(tracker, values) if may_be_skipped else ()
        if self._has_fired or are_finite(values):
            return
        for index, value in enumerate(values):
            if not (is_finite(value) or index in skipped):
                what = "not finite" if isinstance(value, np.ndarray) else value
                shown = name if name.isprintable() else repr(name)  # a terminal obeys control codes
                reason = f"{shown} is {what} at step {window.table.steps[rows[index]]}"
                if may_be_skipped and self._skips[name].had_finite_weights:
                    reason += f", the {MOST_SKIPS_IN_A_ROW}th such value in a row"
                self._has_fired = True
                StopRequests.of(tracker).request(reason, StopKind.DIVERGED)
                logger.warning("stopping: %s", reason)
                return

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train" and not self._has_seen_name:
            self._watched.warn_if_absent(tracker)


class StopWhen(Callback):
    """Stops training when ``trigger`` fires. The stop is final, unless the clock fired it."""

    def __init__(self, trigger: TriggerLike) -> None:
        self.trigger = as_trigger(trigger)

    def on_begin(self, tracker: Tracker) -> None:
        parts = parts_of(self.trigger) if isinstance(self.trigger, Trigger) else ()
        if any(checks.overrides(part, Trigger, "after_row") for part in parts):
            _refuse_ungrouped_workers(self, tracker)

    def on_trigger(self, tracker: Tracker) -> None:
        parts = parts_of(as_trigger(self.trigger))
        clocks = (part for part in parts if isinstance(part, FiresByClock))
        is_time_limit = tracker.trigger_row is None and any(
            clock.has_fired_by_clock(tracker.step) for clock in clocks
        )
        reason = f"{self.trigger!r} fired at step {tracker.step}"
        tracker.request_stop(reason, final=not is_time_limit)


def _refuse_ungrouped_workers(callback: Callback, tracker: Tracker) -> None:
    """Raise if this worker could stop by itself, while TensorFlow's other workers wait for it."""
    if tracker.phase == "train" and tracker.group.size == 1 and waits_for_workers():
        RunOutcome.of(tracker).note_refusal()
        raise ValueError(
            "TF_CONFIG names several workers, and this tracker has no group, so "
            f"{label_of(callback)} could leave the others waiting; on every worker, pass "
            "Tracker(group=DistributedGroup(strategy)), from stepsignal.adapters.tensorflow"
        )
