"""The MindSpore callback, which translates MindSpore's hooks into calls of the tracker."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from typing import Any, Callable, Mapping

from mindspore.train import Callback, ModelCheckpoint

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import (
    Adapter,
    add_micro_batch,
    leave_untimed,
    record_steps,
    saves_best,
)
from stepsignal.adapters.calls import Call
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.mindspore import internals
from stepsignal.adapters.mindspore.accumulation import Accumulation
from stepsignal.adapters.mindspore.controls import NetworkControls
from stepsignal.adapters.mindspore.joining import join_workers
from stepsignal.adapters.mindspore.neighbours import Neighbours
from stepsignal.adapters.mindspore.outputs import evaluation_values, is_loss_scaled, training_values
from stepsignal.adapters.nested import resumed_early, undo_after_training
from stepsignal.adapters.swapped import SwappedWeights
from stepsignal.layers.attached import remade_later
from stepsignal.support import checks
from stepsignal.tracker import Tracker

_NO_SKIPPING = "a data sink cannot skip batches: {} starts again; save where a sink ends the data"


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
        #: True if the run has resumed with no epoch left. MindSpore still runs an empty epoch.
        self._idle = False
        self._weights: SwappedWeights | None = None  # set only during training

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if not self.is_running:
            self.undo.close()  # training may have failed as it began

    def on_train_begin(self, run_context: Any) -> None:
        params = run_context.original_args()
        callbacks = params.get("list_callback") or []
        internals.check(callbacks)
        join_workers(self, params)
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint):
                leave_untimed(self, callback, "on_train_step_end")
        # Where MindSpore turns data sinking off, as on a CPU, batch_num still is the sink size.
        sinks = params.get("dataset_sink_mode")
        self._epoch_size = params.batch_num if sinks else params.train_dataset.get_dataset_size()
        self._has_begun = self._idle = False
        if params.get("valid_dataset") is not None:
            validation_data.remember(self.tracker, [params.valid_dataset])
        # Without a manager, this callback is being called by hand, and counts as the last one.
        manager = self._manager = internals.callback_manager()
        self.undo.callback(setattr, self, "_manager", None)
        if manager is not None:
            wrap(self.undo, manager, "on_train_epoch_begin", self._before_all_callbacks)
            wrap(self.undo, manager, "on_train_step_end", self._after_all_callbacks)
            wrap(self.undo, manager, "on_train_epoch_end", self._after_all_callbacks)

    def _before_all_callbacks(self, original: Any, run_context: Any) -> None:
        """Begin training if this is the first epoch, then call all the epoch-begin hooks."""
        params = run_context.original_args()
        begins_again = False
        if not self._has_begun:  # not earlier, because only now is initial_epoch known
            self._has_begun = True
            begins_again = self._begin(run_context, params) and self.tracker.batch > 0
        params.cur_epoch_num += self._epochs_skipped
        self._batches_seen = params.cur_step_num
        with self._neighbours.keeping_rate() if begins_again else nullcontext():
            original(run_context)

    def on_train_epoch_begin(self, run_context: Any) -> None:
        if self._manager is None:
            self._before_all_callbacks(lambda context: None, run_context)
        if not self._idle:
            self.tracker.begin_epoch()

    def _begin(self, run_context: Any, params: Any) -> bool:
        """Begin the tracker's training and follow a resume. Return whether the run has resumed."""
        tracker = self.tracker
        initial_epoch = params.cur_epoch_num - 1
        accumulation = self._accumulation = Accumulation(params.train_network)
        initial_step = initial_epoch * self._epoch_size // accumulation.size
        step = initial_step or tracker.step
        epoch = initial_epoch or tracker.epoch
        self._last_epoch = epoch + params.epoch_num
        self._epochs_skipped = 0
        self.offer_config(_arguments(params, self._last_epoch), may_have_drifted=step > 0)
        call = Call(tracker, initial_epoch + params.epoch_num)
        steps_left = (
            accumulation.pending + params.epoch_num * self._epoch_size
        ) // accumulation.size
        resumed = self.begin_training(
            run_context,
            step=step,
            epoch=epoch,
            total_steps=step + steps_left,
            controls=self._attach_controls(params),
        )
        if self._manager is not None and getattr(tracker.controls, "before_update", None):
            wrap(self.undo, self._manager, "on_train_step_begin", self._before_update)
        done = self.batches_done(self._epoch_size)
        resumed = resumed and not call.is_new
        if not resumed:
            call.note_lead(tracker.step - initial_step, tracker.epoch - initial_epoch)
        else:
            accumulation.read()
            steps_ahead, epochs_ahead = call.lead
            epochs = initial_epoch + params.epoch_num
            self._last_epoch = epochs_ahead + epochs
            tracker.total_steps = steps_ahead + epochs * self._epoch_size // accumulation.size
            self._idle = tracker.epoch >= self._last_epoch or tracker.stop_requested or call.is_over
            batches = (tracker.step - steps_ahead) * accumulation.size + accumulation.pending
            self._skip_data(params, self._epoch_size if self._idle else done, batches)
            if not self._idle:  # MindSpore counts its steps from initial_epoch on
                self._epochs_skipped = max(tracker.epoch - epochs_ahead - initial_epoch, 0)
                self._neighbours.skip_to(max(batches - initial_epoch * self._epoch_size, 0))
        return resumed

    def _attach_controls(self, params: Any) -> NetworkControls:
        """Return controls for the network, extended to cover the other callbacks' state.

        If the tracker has controls of its own, they are extended too, and are used instead.
        """
        controls = NetworkControls(network=params.train_network)
        own = self.tracker.controls
        self._neighbours = Neighbours(params)
        self._weights = controls.swapped_weights()
        self.undo.callback(setattr, self, "_weights", None)
        undos: list[tuple[Any, Any]] = [(controls, self.undo)]
        if own is not None and not isinstance(own, NetworkControls):
            undos.append((own, undo_after_training(self)))
            path = resumed_early(self.tracker)
            if path is not None:
                self._neighbours.load_patience(path)
                self._weights.load_trained(path)
        for target, undo in undos:
            self._neighbours.attach(target, undo)
            self._weights.attach(target, undo)
        return remade_later(controls, NetworkControls, network=params.train_network)

    def _before_update(self, original: Any, run_context: Any) -> None:
        """Call the step-begin hooks, then let the monitors read the settings of a coming update.

        After the step it would be too late, since another callback may set the next learning rate
        before ours records the step.
        """
        original(run_context)
        if self._accumulation.pending + 1 == self._accumulation.size:
            for function, names in getattr(self.tracker.controls, "before_update", {}).items():
                for name in names:
                    function(name)

    def _skip_data(self, params: Any, done: int, total_batches: int) -> None:
        """Skip the ``done`` batches of a resumed epoch, or say why the data cannot be restored."""
        data = params.train_dataset
        if done and not params.get("dataset_sink_mode"):
            internals.skip_batches(data, done)
            params.setdefault("net_outputs", None)  # validation reads it even if no step has run
        elif self._idle:
            raise RuntimeError("no epochs are left: the snapshot is of a run that has ended")
        elif done:
            warnings.warn(_NO_SKIPPING.format("this epoch"), stacklevel=2)
        elif params.get("sink_size") and total_batches % data.get_dataset_size():
            warnings.warn(_NO_SKIPPING.format("the data"), stacklevel=2)
        if not self._idle and data.is_shuffled():
            warnings.warn(
                "the order of a shuffled MindSpore dataset is not restored; "
                "draw it from the epoch's number",
                stacklevel=2,
            )

    def on_train_step_begin(self, run_context: Any) -> None:
        self.tracker.begin_step()

    def on_train_step_end(self, run_context: Any) -> None:
        params = run_context.original_args()
        count, self._batches_seen = params.cur_step_num - self._batches_seen, params.cur_step_num
        if self._weights and self._weights.restored:  # they were restored before this step
            self._weights.restored = {}
        if self._accumulation.size == 1:
            record_steps(self.tracker, count, self._training_values(params.net_outputs))
        else:
            self._accumulate(count, params.net_outputs)
        self._pass_on_stop(run_context)
        if self._manager is None:
            self._after_all_callbacks(lambda context: None, run_context)

    def _accumulate(self, batches: int, outputs: Any) -> None:
        values = self.recordable(self._training_values(outputs))
        overflow = outputs[1] if is_loss_scaled(outputs) else None
        steps, counted = self._accumulation.count(batches, values, overflow)
        for values in counted:
            add_micro_batch(self.tracker, values)
        self.set_batch(self.tracker.batch + batches, with_next_record=steps > 0)
        if steps:
            record_steps(self.tracker, steps, {})

    def _after_all_callbacks(self, original: Any, run_context: Any) -> None:
        """Call the callbacks' hooks, then declare a safe point if a run could resume from here."""
        original(run_context)
        weights, is_last = self._weights, self.tracker.batch >= self._epoch_size
        if weights is not None:
            if weights.restored:
                weights.restore_again()
            if is_last and saves_best(self.tracker):
                weights.note_trained()
            elif weights.trained:
                weights.trained = {}
        # A data sink cannot skip batches, so a run that resumed from just after the epoch's last
        # batch would train that epoch again.
        sinks = run_context.original_args().get("dataset_sink_mode")
        if not (self._idle or (sinks and is_last)):
            if not self._accumulation.pending:  # a snapshot would lack the pending batches' losses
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
            params = run_context.original_args()
            weights = params.network.get_parameters() if params.get("network") is not None else ()
            self.begin_evaluation(run_context, [params.get("valid_dataset")], weights)

    def on_eval_step_begin(self, run_context: Any) -> None:
        if not self._idle:
            self.tracker.begin_step()

    def on_eval_step_end(self, run_context: Any) -> None:
        if not self._idle:
            if self._weights and not self._weights.scored and saves_best(self.tracker):
                self._weights.note_scored()
            outputs = run_context.original_args().net_outputs
            record_steps(self.tracker, 1, self._evaluation_values(outputs))

    def on_eval_end(self, run_context: Any) -> None:
        if not self._idle:
            with self._weights.reporting() if self._weights else nullcontext():
                # We avoid eval_results, because its eval_loss is only the last batch's loss.
                metrics = run_context.original_args().get("metrics") if self.tracker.batch else {}
                self.report_evaluation(metrics or {})
                self.end_phase()


def _arguments(params: Any, epochs: int) -> dict[str, Any]:
    """Return the training's settings, which become the config if the user gave none."""
    arguments = {"epochs": epochs, "batch_size": params.train_dataset.get_batch_size()}
    optimizer = params.get("optimizer") or getattr(params.train_network, "optimizer", None)
    rate = getattr(optimizer, "learning_rate", None)
    if optimizer is not None:
        arguments["optimizer"] = type(optimizer).__name__
    if rate is not None and getattr(rate, "ndim", None) == 0:
        arguments["lr"] = float(str(rate.asnumpy()))  # gives 0.1, not the nearest float32
    return arguments
