"""MindSpore's stages, as the tracker's."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from mindspore.train import Callback

from stepsignal.adapters.mindspore.outputs import evaluation_values, training_values
from stepsignal.core import checks
from stepsignal.core.adapter import Adapter
from stepsignal.core.tracker import Tracker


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

    def on_train_begin(self, run_context: Any) -> None:
        params = run_context.original_args()
        # Where sinking falls back, as on a CPU, batch_num still claims to be the sink size.
        sinks = params.get("dataset_sink_mode")
        self._epoch_size = params.batch_num if sinks else params.train_dataset.get_dataset_size()
        self._has_begun = False

    def on_train_epoch_begin(self, run_context: Any) -> None:
        params = run_context.original_args()
        if not self._has_begun:  # not earlier, because only now is initial_epoch known
            self._has_begun = True
            self._begin_training(run_context, params.cur_epoch_num - 1, params.epoch_num)
        self._steps_seen = params.cur_step_num
        self.tracker.begin_epoch()

    def _begin_training(self, run_context: Any, initial_epoch: int, epochs_left: int) -> None:
        step = initial_epoch * self._epoch_size or self.tracker.step
        total = step + epochs_left * self._epoch_size
        epoch = initial_epoch or None
        self._begin_phase("train", run_context, step=step, epoch=epoch, total_steps=total)

    def on_train_step_begin(self, run_context: Any) -> None:
        self.tracker.begin_step()

    def on_train_step_end(self, run_context: Any) -> None:
        params = run_context.original_args()
        count, self._steps_seen = params.cur_step_num - self._steps_seen, params.cur_step_num
        values = self._training_values(params.net_outputs)
        if count == 1:
            self.tracker.record(values)
        else:  # a sink shows only its last step's outputs
            self.tracker.record_loop(count, last=values)
        self._pass_on_stop(run_context)

    def on_train_epoch_end(self, run_context: Any) -> None:
        if self.tracker.batch >= self._epoch_size or not run_context.get_stop_requested():
            self.tracker.end_epoch()
        self._pass_on_stop(run_context)

    def _pass_on_stop(self, run_context: Any) -> None:
        if self.tracker.stop_requested:
            run_context.request_stop()

    def on_train_end(self, run_context: Any) -> None:
        self._end_phase()

    def on_eval_begin(self, run_context: Any) -> None:
        self._begin_phase("eval", run_context)

    def on_eval_step_begin(self, run_context: Any) -> None:
        self.tracker.begin_step()

    def on_eval_step_end(self, run_context: Any) -> None:
        self.tracker.record(self._evaluation_values(run_context.original_args().net_outputs))

    def on_eval_end(self, run_context: Any) -> None:
        # Not eval_results: its eval_loss is only the last batch's.
        self._report_evaluation(run_context.original_args().get("metrics") or {})
        self._end_phase()
