"""Turns the events of a ``Trainer`` into the tracker's stages."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any, Mapping

import torch
from transformers import Trainer, TrainerCallback

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import Adapter, add_micro_batch, report_late, without_prefix
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.torch_trainers import (
    can_reach_rest,
    has_only_sinks,
    remade_from_trainer,
    report_saved,
)
from stepsignal.adapters.torch_validation import Validation
from stepsignal.adapters.transformers import internals
from stepsignal.adapters.transformers.controls import TransformersControls
from stepsignal.adapters.transformers.errors import end_phases_on_error
from stepsignal.adapters.transformers.evaluations import Evaluations, data_of, join_process_group
from stepsignal.adapters.transformers.old_resume import OldEpochs
from stepsignal.adapters.transformers.resume import Epochs
from stepsignal.adapters.transformers.steering import Steering, pass_on_stop
from stepsignal.core.filters import AdditionFilter
from stepsignal.rows.timing import Stopwatch
from stepsignal.support.callers import find_caller
from stepsignal.support.checks import length_or_none
from stepsignal.tracker import Tracker

_STATE_KEY = "stepsignal"
_NOT_A_METRIC = re.compile(r"^epoch$|_(runtime|per_second|model_preparation_time)$")


class TrackerCallback(Adapter, TrainerCallback):
    """Records each step of a ``Trainer``. The tracker's state is in its checkpoints.

    Under accumulation, the micro-batches' losses are weighted as the Trainer weights them.
    ``evaluate(metric_key_prefix="test")``, and ``predict`` on data with labels, are reported as
    ``test/<name>``. With several ranks, steer by a value from ``trainer.log`` only if all of them
    log it.

    An evaluation is reported when ``evaluate`` returns, so the Trainer's other callbacks should
    read the score from their ``metrics``. If one swaps other weights in for it, it must swap back
    by ``on_save``. A snapshot has the Trainer's best metric and the patience of
    ``EarlyStoppingCallback``. A branch starts those afresh, and needs its own ``output_dir``.

    Once the weights are NaN, a swap cannot be detected. So if the Trainer has callbacks of your
    own, the rollback waits until after that step's evaluation and checkpoint. That checkpoint holds
    the NaN, so resume from the tracker's snapshots.

    With ``load_best_model_at_end``, an action with `AtEnd` sees the best model. The Trainer's
    "grad_norm" is from before clipping, and the "grad/norm" of `GradientNorms` from after it.

    The Trainer tells its callbacks of no error, and a few errors leave the run open until this
    callback's next use. ``with TrackerCallback(tracker) as callback:`` closes it at once.
    """

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tracker)
        self._evaluations = Evaluations(self)
        self._logged_eval_metrics: dict[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Callbacks are given neither the Trainer nor the loss, so find it on the call stack.
        trainer = self._trainer = find_caller(Trainer)
        tracker, loader = self.tracker, parts["train_dataloader"]
        self.end_stale_phases()
        join_process_group(self)
        self._loss: Any = None
        self._epoch_end_is_due = self._in_step = False
        batches, factor = length_or_none(loader), args.gradient_accumulation_steps
        size = self._epoch_size = None if batches is None else max(1, math.ceil(batches / factor))
        self._loop, self._steering = TrainerLoop(self), None
        controls = remade_from_trainer(TransformersControls, trainer, trainer.model)
        validation = self._validation = Validation(self, controls, trainer.model)
        lack = internals.lack_in(trainer, internals.AFTER_CALLBACKS)
        if not (has_only_sinks(tracker) and args.world_size == 1) and can_reach_rest(tracker, lack):
            self._steering = Steering(self, trainer, self._loop, validation)
        kind = Epochs if internals.HAS_EPOCH_METHOD else OldEpochs
        self._epochs = kind(self, trainer, self._loop, loader, size)
        saved = state.stateful_callbacks.get(_STATE_KEY, {})
        if saved:
            tracker.load_state_dict(saved)
        self.undo.callback(validation_data.remember, tracker, data_of(trainer))
        self.offer_config({**args.to_dict(), "logging_dir": None})  # its name has the time in it
        is_resumed = self.begin_training(
            trainer,
            trainer_states=validation.trainer_states,
            step=state.global_step,
            epoch=state.global_step // size if size else None,
            total_steps=state.max_steps,
            controls=controls,
        )
        self.batches_done(size)
        if not is_resumed:
            if size:
                self.set_batch(state.global_step % size, with_next_record=False)
            report_saved(tracker, saved)
        self._attach(trainer)
        self._epochs.follow(is_resumed)
        end_phases_on_error(self, trainer, *internals.methods_of_loop(trainer))

    def _attach(self, trainer: Any) -> None:
        wrap(self.undo, trainer, "training_step", self._training_step)
        wrap(self.undo, trainer, "save_model", self._save_model)
        AdditionFilter.of(self.tracker).ignore_while(self._is_predicting, self.undo)
        self._evaluations.attach(trainer, self._validation, self._rest_unless_steered)
        if self._steering is not None:
            self._steering.begin(self._epoch_size, self._end_epoch_if_due)
        stopwatch = Stopwatch.find(self.tracker)
        if stopwatch is not None:
            wrap(self.undo, trainer, "get_batch_samples", partial(_timed, stopwatch))

    def _is_predicting(self) -> bool:
        """Return True if the model runs for inference while the tracker's phase is training."""
        is_inference = not (self._trainer.model.training or torch.is_grad_enabled())
        return is_inference and self.tracker.phase == "train"

    def _training_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a micro-batch, and add its result to the step's loss.

        The Trainer has already weighted that result, by the number of micro-batches or of tokens.
        """
        share = original(*args, **kwargs)
        exact = share.detach().to(torch.promote_types(share.dtype, torch.float32), copy=True)
        self._loss = exact if self._loss is None else self._loss + exact
        return share

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._end_epoch_if_due()
        if not self._epochs.is_resuming:
            self._loop.begin_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._in_step = True
        self._loop.begin_batch()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._steering is not None:  # a swap may come before any later event of ours
            self._validation.note_trained_weights()
            self._loop.leave_rest()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        loss, self._loss, self._in_step = self._loss, None, False
        self._loop.end_batch({} if loss is None else {"loss": loss.reshape(())})
        self._rest_unless_steered()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        is_whole = self.tracker.batch >= (self._epoch_size or math.inf)
        self._epoch_end_is_due = is_whole or not control.should_training_stop
        self._loop.leave_rest()
        self._rest_unless_steered()

    def _rest_unless_steered(self) -> None:
        """Without `Steering`, take the Trainer to be at rest once it has logged and evaluated."""
        control = self._trainer.control
        is_busy = control.should_evaluate or control.should_log or self.tracker.phase != "train"
        if self._steering is None and not is_busy:
            self._end_epoch_if_due()
            self._loop.at_rest()
        pass_on_stop(self, self._trainer)

    def _end_epoch_if_due(self) -> None:
        if self._epoch_end_is_due:
            self._epoch_end_is_due = False
            self._loop.end_epoch()

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if any(name.endswith("_runtime") and name != "train_runtime" for name in logs):
            self._logged_eval_metrics = {key: logs[key] for key in logs if key.startswith("eval_")}
            return  # a subclass's `log` may have added to the metrics, which are reported next
        if not self.is_running or self._evaluations.is_under_way or "total_flos" in logs:
            return
        values, is_on_all_ranks = _metrics_in(logs), False
        if self._steering is not None and self._steering.logs_on_all_ranks:
            is_on_all_ranks, self._steering.logs_on_all_ranks = self.tracker.phase == "train", False
        values.pop("loss", None)  # it is only a mean of the losses that the rows already have
        if self._in_step:
            add_micro_batch(self.tracker, self.recordable(values))
        elif is_on_all_ranks or args.world_size == 1:
            self._evaluations.report(values)
            self._rest_unless_steered()
        elif values:  # the other ranks may log nothing
            report_late(self.tracker, self.recordable(values))

    def on_prediction_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if not self.is_running:
            self._evaluations.begin_standalone()

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logged, self._logged_eval_metrics = self._logged_eval_metrics, {}
        metrics = _metrics_in({**logged, **parts["metrics"]})
        self._evaluations.finish({re.sub("^eval_", "", name): metrics[name] for name in metrics})

    def on_predict(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metrics = without_prefix("test|predict|eval", _metrics_in(parts["metrics"]))
        if self.is_running:
            self._evaluations.finish(metrics, is_test=True)

    def _save_model(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Put the tracker's state into the Trainer's, if this begins one of its checkpoints.

        A callback may save the model too, in an evaluation or on only one rank.
        """
        is_trainers_turn = self._steering is None or self._steering.is_after_callbacks
        if self._trainer.control.should_save and self.tracker.phase == "train" and is_trainers_turn:
            if self._steering is not None:
                self._steering.catch_up()
            self._end_epoch_if_due()
            self.tracker.flush()
            saved = {**self.tracker.state_dict(), **self._validation.state_dict()}
            self._trainer.state.stateful_callbacks[_STATE_KEY] = saved
            pass_on_stop(self, self._trainer)
        return original(*args, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._end_epoch_if_due()
        self.end_phases()


def _timed(stopwatch: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    stopwatch.begin_data_wait()
    batches = original(*args, **kwargs)
    stopwatch.end_data_wait()
    return batches


def _metrics_in(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not _NOT_A_METRIC.search(name)}
