"""Turns a trainer's batches into the tracker's steps and epochs."""

from __future__ import annotations

from typing import Any, Mapping

from stepsignal.adapters.base import Adapter, add_micro_batch, record_steps
from stepsignal.layers.rest import Rest
from stepsignal.layers.weights import WeightHistory


class TrainerLoop:
    """Follows one training of an `Adapter`, from batch to batch.

    Call `begin_batch` and `end_batch` for each batch. Call `at_rest` whenever the trainer's other
    callbacks have finished with a batch, a validation or an epoch. Between `end_batch` and
    `at_rest`, no action replaces the model's weights.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._tracker = adapter, adapter.tracker
        self._rest = Rest.of(adapter.tracker)
        #: Whether an epoch has begun and not ended.
        self.is_in_epoch = False
        #: Whether batches have come that are part of no step yet.
        self.is_accumulating = False

    def begin_epoch(self) -> None:
        """Begin an epoch, unless one is under way."""
        if not self.is_in_epoch:
            self.is_in_epoch = True
            self._tracker.begin_epoch()

    def begin_batch(self) -> None:
        """Begin a step and its epoch, unless they are under way."""
        if not self.is_in_epoch:
            self.begin_epoch()
        self._tracker.begin_step()

    def end_batch(self, values: Mapping[str, Any], steps: int = 1) -> None:
        """Record a batch's values, and the number of optimizer steps that it has completed.

        With no steps, it is a micro-batch, whose values are averaged into the coming step. With
        several, the values are the last one's. A value that cannot be recorded is left out.
        """
        tracker = self._tracker
        self._rest.is_awaited = True
        if self.is_accumulating or not steps:
            add_micro_batch(tracker, self._adapter.recordable(values))
            self.is_accumulating, values = not steps, {}
            if not steps:
                return
        step_before = tracker.step
        try:
            record_steps(tracker, steps, values)
        except (TypeError, ValueError):
            if tracker.step != step_before:
                raise  # the step was recorded, so this is a callback's error and not a bad value
            record_steps(tracker, steps, self._adapter.recordable(values))

    def end_epoch(self, is_whole: bool = True) -> None:
        """End the epoch, which is counted only if it ``is_whole`` and not cut short by a stop."""
        if is_whole:
            self.begin_epoch()  # one large batch may complete several epochs
        self.is_in_epoch = False
        if is_whole:
            self._tracker.end_epoch()

    def leave_rest(self) -> None:
        """Note that the trainer's callbacks are at work again, as for a validation."""
        self._rest.is_awaited = True

    def at_rest(self, is_safe_point: bool = True) -> None:
        """Note that the model has its trained weights, and is left alone until the next step.

        The actions that have waited are carried out. This is also a safe point, unless gradients
        are pending or ``is_safe_point`` is false.
        """
        self._rest.reach(self._tracker)
        if is_safe_point and not self.is_accumulating:
            self._adapter.safe_point()

    def flush_and_roll_back(self) -> None:
        """Deliver all rows, and undo a spike among them before the trainer scores or saves it.

        While the trainer is not at rest, the rollback waits.
        """
        self._tracker.flush()
        if not self._rest.is_awaited:
            WeightHistory.of(self._tracker).hasten_rollback(self._tracker)
