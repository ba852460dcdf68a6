"""MindSpore's stages, as the tracker's."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Mapping

from mindspore.train import Callback

from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.mindspore import internals
from stepsignal.adapters.mindspore.controls import NetworkControls
from stepsignal.adapters.mindspore.outputs import evaluation_values, training_values
from stepsignal.core.tracker import Tracker
from stepsignal.support import checks


class TrackerCallback(Adapter, Callback):
    """Records each step of a ``mindspore.Model``.

    Args:
        values: Turns an unusual network's outputs into a dict of named values.
    """

    def __init__(
        self, tracker: Tracker, values: Callable[[Any], Mapping[str, Any]] | None = None
    ) -> None:
        super().__init__(tracker)
        if values is not None:
            checks.function("values", values)
        self._training_values = values or training_values
        self._evaluation_values = values or evaluation_values
        self._idle = False  # resumed with no epoch left; MindSpore still runs an empty one

    def on_train_begin(self, run_context: Any) -> None:
        internals.check()
        params = run_context.original_args()
        # Where sinking falls back, as on a CPU, batch_num still claims to be the sink size.
        sinks = params.get("dataset_sink_mode")
        self._epoch_size = params.batch_num if sinks else params.train_dataset.get_dataset_size()
        self._has_begun = self._idle = False

    def on_train_epoch_begin(self, run_context: Any) -> None:
        params = run_context.original_args()
        self._steps_seen = params.cur_step_num
        if not self._has_begun:  # not earlier, because only now is initial_epoch known
            self._has_begun = True
            self._begin(run_context, params)
        if not self._idle:
            self.tracker.begin_epoch()

    def _begin(self, run_context: Any, params: Any) -> None:
        tracker, initial_epoch = self.tracker, params.cur_epoch_num - 1
        step = initial_epoch * self._epoch_size or tracker.step
        epoch = initial_epoch or tracker.epoch
        self._last_epoch = epoch + params.epoch_num
        resumed = self.begin_training(
            run_context,
            step=step,
            epoch=epoch,
            total_steps=step + params.epoch_num * self._epoch_size,
            controls=NetworkControls(network=params.train_network),
        )
        manager = internals.callback_manager()
        self._is_managed = manager is not None  # or else it is called by hand, and so is the last
        for hook in ("on_train_step_end", "on_train_epoch_end") if self._is_managed else ():
            wrap(self.undo, manager, hook, self._after_all_callbacks)
        done = self.batches_done(self._epoch_size)
        if resumed:
            self._last_epoch = initial_epoch + params.epoch_num
            tracker.total_steps = self._last_epoch * self._epoch_size
            self._catch_up(params, done)

    def _catch_up(self, params: Any, done: int) -> None:
        self._idle = self.tracker.epoch >= self._last_epoch or self.tracker.stop_requested
        data, done = params.train_dataset, self._epoch_size if self._idle else done
        if done and not params.get("dataset_sink_mode"):
            internals.skip_batches(data, done)
            params.setdefault("net_outputs", None)  # validation reads it, also after no step
        elif self._idle:
            raise RuntimeError("no epochs are left: the snapshot is of a run that has ended")
        elif done:
            warnings.warn("a data sink cannot skip batches: this epoch starts again", stacklevel=2)
        elif params.get("sink_size") and self.tracker.step % data.get_dataset_size():
            warnings.warn("a data sink cannot skip batches: the data starts again", stacklevel=2)
        if not self._idle and data.is_shuffled():
            warnings.warn("the order of a shuffled MindSpore dataset is not restored", stacklevel=2)

    def on_train_step_begin(self, run_context: Any) -> None:
        self.tracker.begin_step()

    def on_train_step_end(self, run_context: Any) -> None:
        params = run_context.original_args()
        count, self._steps_seen = params.cur_step_num - self._steps_seen, params.cur_step_num
        record_steps(self.tracker, count, self._training_values(params.net_outputs))
        self._pass_on_stop(run_context)
        if not self._is_managed:
            self._after_all_callbacks(lambda context: None, run_context)

    def _after_all_callbacks(self, original: Any, run_context: Any) -> None:
        original(run_context)
        # A sink cannot skip batches, so a resume from after its last would train the epoch again.
        sinks = run_context.original_args().get("dataset_sink_mode")
        if not (self._idle or (sinks and self.tracker.batch >= self._epoch_size)):
            self.safe_point()
            self._pass_on_stop(run_context)

    def on_train_epoch_end(self, run_context: Any) -> None:
        whole = self.tracker.batch >= self._epoch_size or not run_context.get_stop_requested()
        if whole and not self._idle:
            self.tracker.end_epoch()
        self._pass_on_stop(run_context)

    def _pass_on_stop(self, run_context: Any) -> None:
        if self.tracker.stop_requested or self.tracker.epoch >= self._last_epoch:
            run_context.request_stop()

    def on_train_end(self, run_context: Any) -> None:
        self._idle = False
        self.end_phase()

    def on_eval_begin(self, run_context: Any) -> None:
        if not self._idle:
            self.begin_phase("eval", run_context)

    def on_eval_step_begin(self, run_context: Any) -> None:
        if not self._idle:
            self.tracker.begin_step()

    def on_eval_step_end(self, run_context: Any) -> None:
        if not self._idle:
            outputs = run_context.original_args().net_outputs
            record_steps(self.tracker, 1, self._evaluation_values(outputs))

    def on_eval_end(self, run_context: Any) -> None:
        if not self._idle:
            # Not eval_results: its eval_loss is only the last batch's.
            self.report_evaluation(run_context.original_args().get("metrics") or {})
            self.end_phase()
