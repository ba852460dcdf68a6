"""Turns the events of a ``Trainer`` into the tracker's stages."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any, Mapping

import torch
from transformers import Trainer, TrainerCallback

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import (
    Adapter,
    add_micro_batch,
    record_steps,
    report_late,
    without_prefix,
)
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.torch.group import DistributedGroup, is_distributed
from stepsignal.adapters.torch_trainers import (
    TrainerControls,
    before_final_weights,
    flush_and_roll_back,
    remade_from_trainer,
    uses_snapshots,
)
from stepsignal.adapters.transformers import internals
from stepsignal.adapters.transformers.controls import TransformersControls
from stepsignal.adapters.transformers.epochs import Epochs
from stepsignal.adapters.transformers.evaluations import Evaluations, data_of
from stepsignal.adapters.transformers.old_epochs import OldEpochs
from stepsignal.core.filters import AdditionFilter
from stepsignal.layers.weights import WeightHistory
from stepsignal.rows.timing import Stopwatch
from stepsignal.support.callers import find_caller
from stepsignal.tracker import Tracker

_STATE_KEY = "stepsignal"
_NOT_A_METRIC = re.compile(r"^epoch$|_(runtime|per_second|model_preparation_time)$")


class TrackerCallback(Adapter, TrainerCallback):
    """Records each step of a ``Trainer``. The tracker's state is in its checkpoints."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tracker)
        self._evaluations = Evaluations(self)
        self._logged_eval_metrics: dict[str, Any] = {}
        self._logs_on_all_ranks = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Callbacks are given neither the Trainer nor the loss, so find it on the call stack.
        trainer = self._trainer = find_caller(Trainer)
        internals.check(trainer)
        self.end_stale_phases()
        self._join_process_group()
        self._loss: Any = None
        self._epoch_end_is_due = self._in_step = False
        kind = Epochs if internals.HAS_EPOCH_METHOD else OldEpochs
        self._epochs = epochs = kind(self, trainer, parts["train_dataloader"])
        if _STATE_KEY in state.stateful_callbacks:
            self.tracker.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        controls = remade_from_trainer(TransformersControls, trainer, trainer.model)
        self.undo.callback(validation_data.remember, self.tracker, data_of(trainer))
        self.offer_config({**args.to_dict(), "logging_dir": None})  # its name has the time in it
        resumed = self.begin_training(
            trainer,
            step=state.global_step,
            epoch=state.global_step // epochs.size if epochs.size else None,
            total_steps=state.max_steps,
            controls=controls,
        )
        self._swap_watcher: TrainerControls | None = (
            controls if uses_snapshots(self.tracker) else None
        )
        wrap(self.undo, trainer, "training_step", self._training_step)
        wrap(self.undo, trainer, internals.EVALUATE, self._evaluate)
        wrap(self.undo, trainer, internals.SAVE_CHECKPOINT, self._save_checkpoint)
        wrap(self.undo, trainer, internals.AFTER_CALLBACKS, self._after_callbacks)
        wrap(self.undo, trainer, internals.LOAD_BEST, partial(before_final_weights, self))
        stopwatch = Stopwatch.find(self.tracker)
        if stopwatch is not None:
            wrap(self.undo, trainer, "get_batch_samples", partial(_timed, stopwatch))
        AdditionFilter.of(self.tracker).ignore_while(self._is_predicting, self.undo)
        self._evaluations.attach(trainer, self._swap_watcher)
        epochs.follow(resumed)

    def _is_predicting(self) -> bool:
        """Return True if the model runs for inference while the tracker's phase is training."""
        is_inference = not (self._trainer.model.training or torch.is_grad_enabled())
        return is_inference and self.tracker.phase == "train"

    def _join_process_group(self) -> None:
        if is_distributed():
            self.join(DistributedGroup())

    def _training_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a micro-batch, and add its result to the step's loss.

        The Trainer has already weighted that result, by the number of micro-batches or of tokens.
        """
        share = original(*args, **kwargs)
        exact = share.detach().to(torch.promote_types(share.dtype, torch.float32), copy=True)
        self._loss = exact if self._loss is None else self._loss + exact
        return share

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._in_step = True
        self.tracker.begin_step()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._swap_watcher is not None:
            self._swap_watcher.note_trained_weights()  # a swap may come before any later hook

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._expect_swap()
        loss, self._loss, self._in_step = self._loss, None, False
        record_steps(self.tracker, 1, {} if loss is None else {"loss": loss.reshape(())})
        self._pass_on_stop()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._expect_swap()
        is_whole = self.tracker.batch >= (self._epochs.size or math.inf)
        self._epoch_end_is_due = is_whole or not control.should_training_stop
        if not (control.should_evaluate or control.should_log):
            self._end_epoch_if_due()

    def _expect_swap(self) -> None:
        """Note that another callback may swap in other weights for an evaluation from here on."""
        if self._swap_watcher is not None:
            self._swap_watcher.may_be_swapped = True

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._epochs.is_resuming:
            return {}  # skip `eval_on_start`, which the run did before it was saved
        self._logs_on_all_ranks = False
        flush_and_roll_back(self.tracker)
        metrics = original(*args, **kwargs)
        if self._swap_watcher is not None:
            self._swap_watcher.finish_validation()
        self._end_epoch_if_due()  # not in `on_evaluate`, which is called once for each data set
        return metrics

    def _end_epoch_if_due(self) -> None:
        if self._epoch_end_is_due:
            self._epoch_end_is_due = False
            self.tracker.end_epoch()
        self._pass_on_stop()

    def _after_callbacks(self, original: Any, loss_sum: Any, *args: Any, **kwargs: Any) -> None:
        """Let the Trainer log, evaluate and save after a step or epoch, then reach a safe point."""
        self._logs_on_all_ranks = self._trainer.control.should_log
        if self._logs_on_all_ranks:
            # The Trainer is about to wait for the device, and Throughput must see that wait.
            self.tracker.flush()
        original(loss_sum, *args, **kwargs)
        self._logs_on_all_ranks = False
        self._end_epoch_if_due()
        if self._swap_watcher is not None:
            self._swap_watcher.finish_validation()  # a callback may have run one itself
        self.safe_point()
        if WeightHistory.of(self.tracker).rolled_back_at == self.tracker.step:
            # The Trainer resets this sum by subtracting it from itself, which would keep a NaN.
            loss_sum.nan_to_num_(0, 0, 0)
        self._pass_on_stop()

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logs = parts["logs"]
        if any(name.endswith("_runtime") and name != "train_runtime" for name in logs):
            self._logged_eval_metrics = {
                name: logs[name] for name in logs if name.startswith("eval_")
            }
            return  # a subclass's `log` may have added to the metrics, which are reported next
        if not self.is_running or self._evaluations.is_under_way or "total_flos" in logs:
            return
        values = _metrics_in(logs)
        values.pop("loss", None)  # it is only a mean of the losses that the rows already have
        values = self.recordable(values)
        if self._in_step:
            add_micro_batch(self.tracker, values)
        elif self._logs_on_all_ranks or args.world_size == 1:
            self._logs_on_all_ranks = False
            self.tracker.report(values)
        elif values:  # the other ranks may log nothing
            report_late(self.tracker, values)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        running = None if self.is_running else internals.running_evaluation()
        if running is not None:
            self._join_process_group()
            self._evaluations.begin_standalone(running)

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logged, self._logged_eval_metrics = self._logged_eval_metrics, {}
        metrics = _metrics_in({**logged, **parts["metrics"]})
        self._finish_evaluation({re.sub("^eval_", "", name): metrics[name] for name in metrics})

    def on_predict(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metrics = without_prefix("test|predict|eval", _metrics_in(parts["metrics"]))
        if self.is_running:
            self._finish_evaluation(metrics, is_test=True)

    def _finish_evaluation(self, metrics: Mapping[str, Any], is_test: bool = False) -> None:
        """Report an evaluation's metrics.

        Outside training, also end the phase that its batches began. If they began none, open one
        just for the report.
        """
        if not self.is_running:
            self._join_process_group()
        try:
            with self:
                if not self.is_running:
                    self._evaluations.begin(find_caller(Trainer), internals.running_arguments())
                if is_test:
                    self.report_test(metrics)
                else:
                    self.report_evaluation(metrics)
        except BaseException as error:
            if self._evaluations.is_standalone:
                self.end_phases(error)
            raise
        if self._evaluations.is_standalone:
            self.end_phases()

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> None:
        flush_and_roll_back(self.tracker)
        self._end_epoch_if_due()
        self._trainer.state.stateful_callbacks[_STATE_KEY] = self.tracker.state_dict()
        original(*args, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.end_phases()

    def _pass_on_stop(self) -> None:
        if self.tracker.stop_reason is not None:
            self._trainer.control.should_training_stop = True


def _timed(stopwatch: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    stopwatch.begin_data_wait()
    batches = original(*args, **kwargs)
    stopwatch.end_data_wait()
    return batches


def _metrics_in(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if not _NOT_A_METRIC.search(name)}
