"""A Chainer trainer's iterations, as the tracker's steps."""

from __future__ import annotations

import json
import sys
from typing import Any, Callable

import chainer
import numpy as np

from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.controls import TRACKER_KEY, ChainerControls
from stepsignal.adapters.chainer.trainer import (
    evaluator_names,
    fast_forward,
    split_observation,
    total_steps,
)
from stepsignal.adapters.hooking import replace
from stepsignal.support.errors import attempt, raise_first


class _WatchedTrigger:
    """Stands in for the stop trigger, which is the one thing that runs before each update."""

    def __init__(self, original: Any, decide: Callable[[Any], bool]) -> None:
        self.original = original
        self._decide = decide

    def __call__(self, trainer: Any) -> bool:
        return self._decide(trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class TrackerExtension(Adapter, chainer.training.Extension):
    """Records each iteration's observation. The tracker's state travels in Chainer's snapshots."""

    # After evaluators and reports have had their say, and before snapshots.
    priority = -50

    @staticmethod
    def trigger(trainer: Any) -> bool:
        """Unlike an interval trigger, this has no state for an older snapshot to lack."""
        return True

    def initialize(self, trainer: Any) -> None:
        internals.check(trainer)
        self._stop_trigger = _WatchedTrigger(trainer.stop_trigger, self._before_update)
        self._trainer, trainer.stop_trigger = trainer, self._stop_trigger
        self._evaluators = evaluator_names(trainer)
        self._in_epoch = False

    def _before_update(self, trainer: Any) -> bool:
        tracker, updater = self.tracker, trainer.updater
        finished = False
        if not self.is_running:  # not in initialize: an autoloaded snapshot comes after that
            finished = self._begin(trainer)
        elif tracker.step != updater.iteration:
            raise ValueError(
                f"TrackerExtension missed iteration {updater.iteration}; "
                "extend the trainer with it without a trigger"
            )
        else:
            tracker.safe_point()  # every extension has run
        if self._stop_trigger.original(trainer) or tracker.stop_requested or finished:
            self.end_phase()  # not in finalize, which another extension's failure would skip
            return True
        if not self._in_epoch:
            self._in_epoch = True
            tracker.begin_epoch()
        tracker.begin_step()
        return False

    def _begin(self, trainer: Any) -> bool:
        """Return whether the run has resumed at its end, which its stop trigger would miss."""
        updater, total = trainer.updater, total_steps(trainer)
        resumed = self.begin_training(
            trainer,
            step=updater.iteration,
            epoch=getattr(updater, "epoch", 0),
            total_steps=total,
            controls=ChainerControls(trainer),
        )
        replace(self.undo, self.tracker.internals, "ignores_additions", self._is_in_evaluator)
        if updater.iteration != self.tracker.step:
            fast_forward(trainer, self.tracker.step)
        self._end_epochs(trainer)
        return resumed and total is not None and self.tracker.step >= total

    def _is_in_evaluator(self) -> bool:
        return not chainer.config.train and self.tracker.phase == "train"

    def __call__(self, trainer: Any) -> None:
        if self.is_running:  # not under call_before_training
            self._record(trainer)
            self._end_epochs(trainer)

    def _end_epochs(self, trainer: Any) -> None:
        while self.tracker.epoch < getattr(trainer.updater, "epoch", 0):
            if not self._in_epoch:  # a batch larger than the data
                self.tracker.begin_epoch()
            self._in_epoch = False
            self.tracker.end_epoch()

    def _record(self, trainer: Any) -> None:
        values, metrics = split_observation(trainer.observation, self._evaluators)
        step = self.tracker.step
        try:
            record_steps(self.tracker, 1, values)
        except (TypeError, ValueError):
            if self.tracker.step != step:
                raise  # a callback's error, and no refusal of a value
            record_steps(self.tracker, 1, self.recordable(values))
        if metrics:
            self.report_evaluation(metrics)

    def on_error(self, trainer: Any, exc: BaseException, tb: object) -> None:
        self._close(exc)

    def finalize(self) -> None:
        if self._trainer.stop_trigger is self._stop_trigger:
            self._trainer.stop_trigger = self._stop_trigger.original
        self._close(sys.exc_info()[1])  # Ctrl-C comes here alone

    def _close(self, error: BaseException | None) -> None:
        errors: list[BaseException] = []
        if self.is_running and self._trainer.updater.iteration == self.tracker.step + 1:
            attempt(errors, self._record, self._trainer)  # an extension before this one failed
        attempt(errors, self.end_phases, error)
        raise_first(errors, unless=error)

    def serialize(self, serializer: Any) -> None:
        if isinstance(serializer, chainer.serializer.Serializer):
            text = json.dumps(self.tracker.state_dict())
            serializer(TRACKER_KEY, np.frombuffer(text.encode(), np.uint8))
            return
        try:
            saved = serializer(TRACKER_KEY, None)
        except KeyError:  # made without this extension; the position comes from the updater
            return
        if saved is not None:
            self.tracker.load_state_dict(json.loads(np.asarray(saved).tobytes()))
