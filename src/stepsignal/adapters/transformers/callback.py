"""The Trainer's events, as the tracker's stages."""

from __future__ import annotations

import math
import re
from contextlib import ExitStack
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.torch.controls import TorchControls
from stepsignal.adapters.torch.group import DistributedGroup
from stepsignal.adapters.transformers import internals
from stepsignal.support.callers import find_caller

_STATE_KEY = "stepsignal"
_NO_METRIC = re.compile(r"^epoch$|_(runtime|per_second|model_preparation_time)$")


class TrackerCallback(Adapter, TrainerCallback):
    """Records each step of a ``Trainer``. The tracker's state is in its checkpoints."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        trainer = self._trainer = find_caller(Trainer)  # callbacks are shown neither it nor a loss
        internals.check(trainer)
        self.end_stale_phases()
        self._join()
        self._loss: Any = None
        self._epoch_is_due = False
        self._epoch_size = _steps_per_epoch(args, parts["train_dataloader"])
        if _STATE_KEY in state.stateful_callbacks:
            self.tracker.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        self._resumed = self.begin_training(
            trainer,
            step=state.global_step,
            epoch=self._epoch_size and state.global_step // self._epoch_size,
            total_steps=state.max_steps,
            controls=_controls_for(trainer),
        )
        wrap(self.undo, trainer, "training_step", self._training_step)
        wrap(self.undo, trainer, internals.RUN_EPOCH, self._run_epoch)
        wrap(self.undo, trainer, internals.EVALUATE, self._evaluate)
        wrap(self.undo, trainer, internals.SAVE_CHECKPOINT, self._save_checkpoint)
        wrap(self.undo, trainer, internals.AFTER_CALLBACKS, self._after_callbacks)
        replace(self.undo, self.tracker.internals, "ignores_additions", self._is_predicting)
        self.batches_done(self._epoch_size)
        if self._epoch_size and not self._resumed:
            self.set_batch(state.global_step % self._epoch_size, with_next_record=False)
        if self._resumed:
            state.global_step, state.epoch = self.tracker.step, float(self.tracker.epoch)
            internals.move_counters(trainer, state.global_step)

    def _is_predicting(self) -> bool:
        is_off = not (self._trainer.model.training or torch.is_grad_enabled())
        return is_off and self.tracker.phase == "train"

    def _join(self) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.join(DistributedGroup())

    def _run_epoch(self, original: Any, **arguments: Any) -> None:
        tracker, trainer = self.tracker, self._trainer
        size, done = self._epoch_size, tracker.batch
        is_over = tracker.stop_requested or (
            tracker.step >= trainer.state.max_steps and done != size
        )
        if self._resumed and is_over:
            trainer.control.should_training_stop = True
            return
        if self._resumed and arguments["epoch"] < tracker.epoch:
            return
        try:
            if self._resumed and arguments["epoch"] > tracker.epoch:
                raise ValueError("resume_from_checkpoint is ahead of Resume's snapshot; use one")
            with ExitStack() as undo:
                if self._resumed:
                    self._resumed = False
                    arguments.update(self._resume_inside_epoch(undo, done))
                tracker.begin_epoch()
                original(**arguments)
        except BaseException as error:  # the Trainer tells its callbacks nothing of one
            self.end_phases(error)
            raise

    def _resume_inside_epoch(self, undo: ExitStack, steps_done: int) -> dict[str, Any]:
        """Have the Trainer skip batches as after a checkpoint, whose random state we bring."""
        args = self._trainer.args
        replace(
            undo, self._trainer, internals.LOAD_RANDOM_STATE, lambda path: self.after_skipping()
        )
        batches = steps_done * args.gradient_accumulation_steps
        return internals.inside_epoch(args.output_dir, self.tracker.epoch, batches)

    def _training_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Its result is the micro-batch's share of the step's loss, by count or by tokens."""
        share = original(*args, **kwargs)
        exact = share.detach().to(torch.promote_types(share.dtype, torch.float32), copy=True)
        self._loss = exact if self._loss is None else self._loss + exact
        return share

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.tracker.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        loss, self._loss = self._loss, None
        record_steps(self.tracker, 1, {} if loss is None else {"loss": loss.reshape(())})
        self._pass_on_stop()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        whole = self.tracker.batch >= (self._epoch_size or math.inf)
        self._epoch_is_due = whole or not control.should_training_stop
        if not control.should_evaluate:
            self._end_epoch_if_due()

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._resumed:
            return {}  # that of eval_on_start, which the run has had
        metrics = original(*args, **kwargs)
        self._end_epoch_if_due()  # only now: with several datasets, on_evaluate comes for each
        return metrics

    def _end_epoch_if_due(self) -> None:
        if self._epoch_is_due:
            self._epoch_is_due = False
            self.tracker.end_epoch()
        self._pass_on_stop()

    def _after_callbacks(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer logs, evaluates and saves after each step and epoch."""
        original(*args, **kwargs)
        self.safe_point()
        self._pass_on_stop()

    def on_evaluate(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        metrics = {
            re.sub("^eval_", "", name): value
            for name, value in parts["metrics"].items()
            if not _NO_METRIC.search(name)
        }
        if self.is_running:
            self.report_evaluation(metrics)
            return
        self._join()
        with self.tracker.run("eval"):
            self.report_evaluation(metrics)

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self.tracker.flush()
        self._trainer.state.stateful_callbacks[_STATE_KEY] = self.tracker.state_dict()
        original(*args, **kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.end_phases(None)

    def _pass_on_stop(self) -> None:
        if self.tracker.stop_reason is not None:
            self._trainer.control.should_training_stop = True


def _steps_per_epoch(args: Any, loader: Any) -> int | None:
    try:
        return max(1, math.ceil(len(loader) / args.gradient_accumulation_steps))
    except TypeError:  # a stream
        return None


def _controls_for(trainer: Any) -> TorchControls | None:
    """None for a sharded model, of which no one rank holds the whole."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return None
    return TorchControls(
        model=trainer.model,
        optimizer=getattr(trainer.optimizer, "optimizer", trainer.optimizer),
        scheduler=getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler),
        scaler=trainer.accelerator.scaler,
    )
