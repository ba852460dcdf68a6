"""Tells the tracker when the Trainer is at rest, which no event does, for actions and signals."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import refuse_actions
from stepsignal.adapters.torch_trainers import before_final_weights
from stepsignal.adapters.torch_validation import Validation
from stepsignal.adapters.transformers import internals
from stepsignal.layers.weights import WeightHistory


class Steering:
    """Wraps the method that logs, evaluates and saves after the callbacks of a step or an epoch."""

    def __init__(
        self, adapter: Adapter, trainer: Any, loop: TrainerLoop, validation: Validation
    ) -> None:
        self._adapter, self._trainer = adapter, trainer
        self._loop, self._validation = loop, validation
        #: Whether the next log is the Trainer's own, which every rank makes.
        self.logs_on_all_ranks = False
        #: Whether the Trainer is in that method, and not in the callbacks before it.
        self.is_after_callbacks = False
        if trainer.args.load_best_model_at_end:
            refuse_actions(adapter.tracker, internals.lack_in(trainer, internals.LOAD_BEST), "save")

    def begin(self, epoch_size: int | None, end_epoch_if_due: Callable[[], None]) -> None:
        """Call this once training has begun. ``epoch_size`` is in steps."""
        adapter, trainer = self._adapter, self._trainer
        self._epoch_size, self._end_epoch_if_due = epoch_size, end_epoch_if_due
        wrap(adapter.undo, trainer, internals.AFTER_CALLBACKS, self._after_callbacks)
        if hasattr(trainer, internals.LOAD_BEST):
            wrap(adapter.undo, trainer, internals.LOAD_BEST, partial(before_final_weights, adapter))

    def _after_callbacks(self, original: Any, loss_sum: Any, *args: Any, **kwargs: Any) -> None:
        tracker, control = self._adapter.tracker, self._trainer.control
        if control.should_evaluate or control.should_save:
            # Weights that are NaN hide a swap, but transformers' own callbacks make none.
            callbacks = self._trainer.callback_handler.callbacks
            others = (type(one).__module__ for one in callbacks if one is not self._adapter)
            self.catch_up(any(not module.startswith("transformers.") for module in others))
        self.logs_on_all_ranks, self.is_after_callbacks = control.should_log, True
        if control.should_log:
            tracker.flush()  # the Trainer will wait for the device, and Throughput must see that
        original(loss_sum, *args, **kwargs)
        self.logs_on_all_ranks = self.is_after_callbacks = False
        self._validation.report_and_act(self._loop)
        self._end_epoch_if_due()
        # The callbacks of the epoch's end come next, and may swap weights in for an evaluation.
        is_last_step = tracker.batch == self._epoch_size
        if is_last_step:
            self._loop.flush_and_roll_back()
        self._loop.at_rest()
        if is_last_step:
            self._validation.note_trained_weights()
            self._loop.leave_rest()
        if WeightHistory.of(tracker).rolled_back_at == tracker.step:
            # The Trainer resets this sum by subtracting it from itself, which would keep a NaN.
            loss_sum.nan_to_num_(0, 0, 0)
        pass_on_stop(self._adapter, self._trainer)

    def catch_up(self, could_swap: bool = True) -> None:
        """Act before the Trainer evaluates or saves, unless other weights are in the model."""
        self.logs_on_all_ranks = False
        if not (could_swap and self._validation.is_swapped_on_any_rank(counting_nan=True)):
            self._validation.report_and_act(self._loop)
            self._loop.flush_and_roll_back()
            self._validation.note_trained_weights()
            self._loop.leave_rest()


def pass_on_stop(adapter: Adapter, trainer: Any) -> None:
    if adapter.tracker.stop_reason is not None:
        trainer.control.should_training_stop = True
