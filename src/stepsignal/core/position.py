"""Moves a tracker to where a framework or a saved state says it is, and remembers which did."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from stepsignal.core.callback import Callback
from stepsignal.core.delivery import Delivery
from stepsignal.core.lifecycle import Lifecycle

if TYPE_CHECKING:
    from stepsignal.core.tracker import Tracker


class Position:
    def __init__(
        self,
        tracker: Tracker,
        lifecycle: Lifecycle,
        delivery: Delivery,
        callbacks: Sequence[Callback],
    ) -> None:
        self.loaded_step: int | None = None
        self._resumed_at: int | None = None
        self._tracker = tracker
        self._lifecycle = lifecycle
        self._delivery = delivery
        self._callbacks = callbacks

    def move(self, step: int | None, epoch: int | None) -> None:
        tracker, current = self._tracker, self._lifecycle.current
        step = tracker.step if step is None else step
        epoch = tracker.epoch if epoch is None else epoch
        if (step, epoch) != (tracker.step, tracker.epoch):
            if current is not None:
                self._delivery.flush(current, shared=False)
            if epoch != tracker.epoch:
                self._lifecycle.training.start_pass(0)
            tracker.step, tracker.epoch, self._resumed_at = step, epoch, None
            if current is not None:
                self._delivery.reschedule(current)
        for callback in self._callbacks:
            callback._on_position(tracker)

    def load(self, step: int, epoch: int, batch: int) -> None:
        self.move(step, epoch)
        self._lifecycle.training.start_pass(batch)
        self.loaded_step = step

    def note_resume(self) -> None:
        self._resumed_at = self._lifecycle.training.recorded

    @property
    def is_just_resumed(self) -> bool:
        """From a `Resume` until the next step: the framework has yet to follow."""
        return self._resumed_at == self._lifecycle.training.recorded

    def expected_steps(self) -> int | None:
        """The total, or else an estimate from ``epochs(n)`` and the length of the data."""
        tracker = self._tracker
        left = self._lifecycle.training.steps_left(tracker.epoch)
        if tracker.total_steps is not None or left is None:
            return tracker.total_steps
        return tracker.step + left
