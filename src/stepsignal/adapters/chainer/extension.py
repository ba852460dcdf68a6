"""Turns a Chainer trainer's iterations into the tracker's steps."""

from __future__ import annotations

import json
import sys
import warnings
from typing import Any, Callable

import chainer
import numpy as np

from stepsignal.adapters.base import Adapter, add_micro_batch, leave_untimed, record_steps
from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.controls import ChainerControls
from stepsignal.adapters.chainer.evaluations import Evaluations
from stepsignal.adapters.chainer.observations import OverwrittenReports, split_observation
from stepsignal.adapters.chainer.saving import TRACKER_KEY, TrainerFile
from stepsignal.adapters.chainer.trainer import (
    arguments_of,
    fast_forward,
    has_finished,
    run_later_extensions,
    total_steps,
    update_counter,
)
from stepsignal.adapters.chainer.weights import swapped_weights
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.nested import resumed_early, undo_after_training
from stepsignal.adapters.ranks import check_ungrouped
from stepsignal.core.filters import AdditionFilter
from stepsignal.layers.attached import remade_later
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

    # It runs after evaluators and reports, and before snapshots.
    priority = -50

    @staticmethod
    def trigger(trainer: Any) -> bool:
        """Fire at every iteration. An interval trigger has state that a snapshot might lack."""
        return True

    def initialize(self, trainer: Any) -> None:
        internals.check(trainer)
        self.undo.close()  # Chainer finalizes nothing if it fails before its loop
        self._trainer, self._file = trainer, TrainerFile(trainer)
        self._stop_trigger = trainer.stop_trigger
        watched = _WatchedTrigger(trainer.stop_trigger, self._before_update)
        replace(self.undo, trainer, "stop_trigger", watched)
        self._weights = swapped_weights(trainer, self.tracker.controls)
        self._evaluations = Evaluations(self, trainer, self._weights)
        for entry in internals.extension_entries(trainer).values():
            if hasattr(entry.extension, internals.SNAPSHOT_METHOD):
                leave_untimed(self, entry.extension, internals.SNAPSHOT_METHOD)
        self._overwritten: OverwrittenReports | None = None
        self._in_epoch = self._is_accumulating = False
        self._updates = 0
        self._discarded_observation: object = None

    def _before_update(self, trainer: Any) -> bool:
        """Finish the previous iteration and begin the next. Return True if training must stop."""
        tracker, finished = self.tracker, False
        if not self.is_running:  # `initialize` is too early: a snapshot may autoload after it
            finished = self._begin(trainer)
        elif (
            self._file.is_mid_iteration
        ):  # every extension has run since the iteration was recorded
            self._file.is_mid_iteration = False
            if self._weights.restored:
                self._weights.restore_again()
            updates = self._count_updates()
            # There is no safe point while accumulated gradients are pending.
            if updates != self._updates and not self._is_accumulating:
                self._updates = updates
                tracker.safe_point()
        else:
            raise ValueError(
                f"TrackerExtension missed iteration {trainer.updater.iteration}; "
                "extend the trainer with it without a trigger"
            )
        if finished or self._stop_trigger(trainer) or tracker.stop_requested:
            self.end_phase()  # another extension's failure could keep `finalize` from running
            return True
        if not self._in_epoch:
            self._in_epoch = True
            tracker.begin_epoch()
        tracker.begin_step()
        return False

    def _begin(self, trainer: Any) -> bool:
        """Begin training. Return True if the run resumed at its end.

        The stop trigger would not notice that.
        """
        tracker, updater = self.tracker, trainer.updater
        controls = remade_later(ChainerControls(trainer, self._file), _controls_of, trainer=trainer)
        self._weights.attach(controls, self.undo)
        position = {"step": updater.iteration, "epoch": getattr(updater, "epoch", 0)}
        if not isinstance(tracker.controls, (ChainerControls, type(None))):
            undo = undo_after_training(self)
            path = resumed_early(tracker)
            self._file.save_beside(tracker.controls, undo)
            self._weights.attach(tracker.controls, undo)
            if path is not None:
                self._file.load_beside(path)
                self._weights.load_trained(path)
                position = {}
        for optimizer in internals.multi_node_optimizers(updater)[:1]:
            if optimizer.communicator.size > 1:
                check_ungrouped(tracker, optimizer.communicator.rank, "mpi")
        self._given_total = tracker.total_steps
        self.offer_config(arguments_of(updater), may_have_drifted=updater.iteration > 0)
        resumed = self.begin_training(
            trainer, total_steps=total_steps(trainer), controls=controls, **position
        )
        AdditionFilter.of(tracker).ignore_while(self._is_in_evaluator, self.undo)
        wrap(self.undo, tracker, "discard", self._discard)
        if resumed:
            self._follow_resume(trainer)
        else:
            if not updater.iteration:  # evaluators with call_before_training may have run
                metrics = split_observation(trainer.observation, self._evaluations.names)[1]
                self._evaluations.record(metrics)
            self._end_epochs(trainer)
        self._overwritten = OverwrittenReports(self, trainer, self._evaluations.names)
        self._count_updates = update_counter(updater)
        self._updates = self._count_updates()
        return resumed and has_finished(trainer)

    def _follow_resume(self, trainer: Any) -> None:
        """Move the trainer to where a `Resume` has put the tracker."""
        # An evaluation before training scored the weights that the resume has replaced.
        self._evaluations.pending.clear()
        if trainer.updater.iteration != self.tracker.step:
            fast_forward(trainer, self.tracker.step)
        if self.tracker.step and self.tracker.group.size > 1:  # all have loaded the same weights
            internals.skip_first_broadcast(trainer.updater)
        if getattr(trainer.updater, "epoch", self.tracker.epoch) < self.tracker.epoch:
            message = "the trainer's data starts again; give its iterator a serialize method"
            warnings.warn(message, stacklevel=2)
        self._set_total(trainer, self._given_total)
        self._end_epochs(trainer)
        if self._file.is_mid_iteration:  # a snapshot for a score is saved in mid-iteration
            run_later_extensions(trainer, self)
            self._file.is_mid_iteration = False
            self._weights.restore_again()
            self.tracker.safe_point()

    def _is_in_evaluator(self) -> bool:
        return not chainer.config.train and self.tracker.phase == "train"

    def _discard(self, original: Callable[[], None]) -> None:
        """Wrap ``tracker.discard``, so that this iteration's observation can be dropped as well."""
        original()
        if chainer.config.train:
            self._discarded_observation = self._trainer.observation

    def __call__(self, trainer: Any) -> None:
        if self.is_running:  # it is not yet running under call_before_training
            self._record(trainer)
            self._end_epochs(trainer)

    def _end_epochs(self, trainer: Any) -> None:
        """End each epoch that the updater has completed and the tracker has not."""
        while self.tracker.epoch < getattr(trainer.updater, "epoch", 0):
            if not self._in_epoch:  # a batch larger than the data completes several epochs
                self.tracker.begin_epoch()
            self._in_epoch = False
            if not self._is_accumulating:
                self._set_total(trainer, self.tracker.total_steps)
            self.tracker.end_epoch()

    def _set_total(self, trainer: Any, if_unknown: int | None) -> None:
        total = total_steps(trainer)
        self.tracker.total_steps = if_unknown if total is None else total

    def _record(self, trainer: Any) -> None:
        """Record this iteration's observation, and then any evaluation that ran in it."""
        tracker, step = self.tracker, self.tracker.step
        self._file.is_mid_iteration = True
        if self._weights.restored:  # the model has trained since they were restored
            self._weights.restored = {}
        values, metrics = split_observation(trainer.observation, self._evaluations.names)
        count = trainer.updater.iteration - step
        if count != 1 or self._is_accumulating or self._overwritten is not None:
            values = self._accumulate(trainer, count, values)
        try:
            if count:
                record_steps(tracker, count, values)
        except (TypeError, ValueError):
            if tracker.step != step:
                raise  # the step was recorded, so this is a callback's error and not a bad value
            record_steps(tracker, count, self.recordable(values))
        if metrics or self._evaluations.pending:
            self._evaluations.record(metrics)

    def _accumulate(self, trainer: Any, count: int, values: dict[str, Any]) -> dict[str, Any]:
        """Add micro-batches' values to the coming step, and return the values left to record."""
        if count < 0:
            raise RuntimeError(
                f"the updater went back from iteration {self.tracker.step} to "
                f"{trainer.updater.iteration}; load only the model during training"
            )
        earlier = []
        if self._overwritten is not None:
            if not self._overwritten.is_watching:  # the first update shows whether it is one batch
                self._set_total(trainer, self._given_total)
            earlier = self._overwritten.take_micro_batches()
            if not self._overwritten.is_watching:
                self._overwritten = None
        if not count and trainer.observation is self._discarded_observation:
            self._is_accumulating = False
            return {}
        is_part, self._is_accumulating = self._is_accumulating or earlier or not count, not count
        if not is_part:
            return values
        for part in (*earlier, values):
            add_micro_batch(self.tracker, self.recordable(part))
        return {}

    def on_error(self, trainer: Any, exc: BaseException, tb: object) -> None:
        self._close(exc)

    def finalize(self) -> None:
        with self.undo:
            self._close(sys.exc_info()[1])  # after Ctrl-C, Chainer calls this but not `on_error`

    def _close(self, error: BaseException | None) -> None:
        """Record an iteration that an error kept from being recorded, and end all phases."""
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


def _controls_of(trainer: Any) -> ChainerControls:
    return ChainerControls(trainer, TrainerFile(trainer))
