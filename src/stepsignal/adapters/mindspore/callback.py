"""The MindSpore callback, which translates MindSpore's hooks into calls of the tracker.

MindSpore's *manager* calls each callback in turn. The ``_around`` methods wrap it, to find the
moments before and after all callbacks. Without a manager, they wrap our own hooks.
"""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from typing import Any, Callable, Mapping

from mindspore.train import Callback, ModelCheckpoint

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import Adapter, leave_untimed
from stepsignal.adapters.calls import Call
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.mindspore import group, internals, optimizers, outputs, resume
from stepsignal.adapters.mindspore.accumulation import Accumulation
from stepsignal.adapters.mindspore.controls import NetworkControls
from stepsignal.adapters.mindspore.evaluations import Evaluations
from stepsignal.adapters.mindspore.neighbours import Neighbours
from stepsignal.adapters.private import actions_needing
from stepsignal.controls import OPERATIONS
from stepsignal.layers.attached import remade_later
from stepsignal.layers.data import DataPosition
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class TrackerCallback(Adapter, Callback):
    """Records each step of a ``mindspore.Model``.

    With a loss-scale manager, rows also have "overflow" and "loss_scale". Under the gradient
    accumulation of ``boost``, a step is an update. Under accumulation that you wrote yourself, it
    is a batch. ``Model.predict`` takes no callbacks, so record in your own loop inside
    ``tracker.run("predict")``.

    A validation is reported after all of MindSpore's callbacks have had the epoch's end, so those
    should read the metrics from their ``run_context``. A snapshot has the best value and the
    patience of ``EarlyStopping`` and ``ReduceLROnPlateau``, but not the weights of
    ``restore_best_weights``. Other callbacks start afresh after a restart. mindcv's
    ``StateMonitor`` may then replace its best checkpoint by a worse one, so keep the best model
    with `defaults`.

    Args:
        values: Turns an unusual network's outputs into a dict of named values.
    """

    def __init__(
        self, tracker: Tracker, values: Callable[[Any], Mapping[str, Any]] | None = None
    ) -> None:
        super().__init__(tracker)
        if values is not None:
            checks.function("values", values)
        self._training_values = values or outputs.training_values
        self._evaluation_values = values or outputs.evaluation_values
        self._evaluations = Evaluations.of(tracker)
        #: Lets go of a training. Unlike ``undo``, it outlasts an evaluation before the first epoch.
        self._release = ExitStack()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with ExitStack() if len(self._open_on_entry) > 1 else self._release as afterwards:
            afterwards.callback(super().__exit__, kind, error, traceback)
            if error is not None:
                self._evaluations.abandon(error)
            elif self._evaluations.open_in is self:
                self._open_on_entry[-1] += 1  # the validation's phase stays open until its report

    def on_train_begin(self, run_context: Any) -> None:
        group.check_workers(self.tracker)
        self._manager = internals.callback_manager(self.tracker)
        self._loop, self._has_begun = TrainerLoop(self), False
        self._release.callback(self.__dict__.update, _manager=None, _loop=None, _neighbours=None)
        caller = self._manager or self
        wrap(self._release, caller, "on_train_epoch_begin", self._around_epoch_begin)
        wrap(self._release, caller, "on_train_step_end", self._around_step_end)
        wrap(self._release, caller, "on_train_epoch_end", self._around_epoch_end)
        if actions_needing(self.tracker, *OPERATIONS):
            wrap(self._release, caller, "on_train_step_begin", self._around_step_begin)

    def _begin(self, run_context: Any, params: Any) -> bool:
        """Begin the tracker's training, and return whether it has resumed inside an epoch."""
        tracker, self._has_begun = self.tracker, True
        internals.refuse_unable_actions(tracker, params, self._manager)
        for callback in params.get("list_callback") or []:
            if isinstance(callback, ModelCheckpoint):
                leave_untimed(self, callback, "on_train_step_end")
        if params.get("valid_dataset") is not None:
            validation_data.remember(tracker, [params.valid_dataset])
        # Where MindSpore turns data sinking off, as on a CPU, batch_num still is the sink size.
        sinks = params.get("dataset_sink_mode")
        size = params.batch_num if sinks else params.train_dataset.get_dataset_size()
        accumulation = self._accumulation = Accumulation(tracker, params.train_network)
        neighbours = self._neighbours = Neighbours(run_context, self._manager, size)
        initial_epoch = params.cur_epoch_num - 1
        initial_step = initial_epoch * size // accumulation.size
        step, epoch = initial_step or tracker.step, initial_epoch or tracker.epoch
        arguments = optimizers.arguments_of(params, epoch + params.epoch_num)
        self.offer_config(arguments, may_have_drifted=step > 0)
        call = Call(tracker, initial_epoch + params.epoch_num)
        controls = NetworkControls(network=params.train_network)
        scored = controls.scored_weights()
        self._evaluations.follow_training(params, scored, self._release)
        resumed = self.begin_training(
            run_context,
            step=step,
            epoch=epoch,
            total_steps=step + accumulation.updates_after(params.epoch_num * size),
            controls=remade_later(controls, NetworkControls, network=params.train_network),
            trainer_states=[neighbours, scored],
        )
        self.batches_done(size)
        resumed = resumed and not call.is_new
        if not resumed:
            call.note_lead(tracker.step - initial_step, tracker.epoch - initial_epoch)
        self._last_epoch = call.lead[1] + initial_epoch + params.epoch_num
        if resumed:
            resume.move_model(self, self._loop, neighbours, accumulation, call)
        return resumed and tracker.batch > 0

    def on_train_epoch_begin(self, run_context: Any) -> None:
        self._evaluations.end_phase()
        self._loop.begin_epoch()

    def _around_epoch_begin(self, call_all: Any, run_context: Any) -> None:
        params = run_context.original_args()
        # Training cannot begin earlier, because only the first epoch's number shows initial_epoch.
        begins_again = not self._has_begun and self._begin(run_context, params)
        params.cur_epoch_num += self._neighbours.epochs_skipped
        self._batches_seen = params.cur_step_num
        is_rate_current = begins_again and not self._neighbours.is_branch
        with resume.keeping_rate(params) if is_rate_current else nullcontext():
            self._loop.leave_rest()
            call_all(run_context)
        self._rest(run_context, is_safe_point=False)

    def on_train_step_begin(self, run_context: Any) -> None:
        self._evaluations.end_phase()
        self._loop.begin_batch()

    def _around_step_begin(self, call_all: Any, run_context: Any) -> None:
        """Call the hooks, and then let the monitors read the settings of a coming update."""
        self._loop.leave_rest()
        call_all(run_context)
        self._rest(run_context, is_safe_point=False)
        if self._accumulation.updates_after(1):
            for function, names in getattr(self.tracker.controls, "before_update", {}).items():
                for name in names:
                    function(name)

    def on_train_step_end(self, run_context: Any) -> None:
        self._evaluations.end_phase()
        params = run_context.original_args()
        count, self._batches_seen = params.cur_step_num - self._batches_seen, params.cur_step_num
        values, steps = self._training_values(params.net_outputs), count
        if self._accumulation.size > 1:
            held = self.recordable(values)
            steps, counted = self._accumulation.count(count, held, params.net_outputs)
            *earlier, values = counted or [{}]
            for held in earlier:
                self._loop.end_batch(held, steps=0)
            self.set_batch(self.tracker.batch + count, with_next_record=steps > 0)
        self._loop.end_batch(values, steps)

    def _around_step_end(self, call_all: Any, run_context: Any) -> None:
        self._loop.leave_rest()
        call_all(run_context)
        # A data sink can begin only at an epoch's start, so only there can its run be saved.
        self._rest(run_context, not run_context.original_args().get("dataset_sink_mode"))

    def _around_epoch_end(self, call_all: Any, run_context: Any) -> None:
        self._loop.leave_rest()
        call_all(run_context)
        batches = DataPosition.of(self.tracker).cursor.batch  # a validation may still be open
        is_whole = batches >= self._neighbours.epoch_size or not run_context.get_stop_requested()
        # After a resume from the validation's best snapshot, only the tracker has to end the epoch.
        self._neighbours.have_ended_epoch = is_whole
        self._rest(run_context, is_safe_point=False)
        self._loop.end_epoch(is_whole)
        self._neighbours.have_ended_epoch = False
        self._rest(run_context, is_safe_point=is_whole)

    def _rest(self, run_context: Any, is_safe_point: bool) -> None:
        """Report the validations, carry out the actions that have waited, and pass on a stop."""
        if self._evaluations.waiting:
            self._evaluations.report(self)
        # A snapshot would lack the losses of the batches that await an update.
        self._loop.at_rest(is_safe_point and not self._accumulation.pending)
        if self.tracker.stop_requested or self.tracker.epoch >= self._last_epoch:
            run_context.request_stop()

    def on_train_end(self, run_context: Any) -> None:
        with self._release:
            self.end_phase()

    def on_eval_begin(self, run_context: Any) -> None:
        self._evaluations.begin(self, run_context)

    def on_eval_step_begin(self, run_context: Any) -> None:
        self.tracker.begin_step()

    def on_eval_step_end(self, run_context: Any) -> None:
        values = self._evaluation_values(run_context.original_args().net_outputs)
        self._evaluations.end_batch(self, values)

    def on_eval_end(self, run_context: Any) -> None:
        # We avoid eval_results, because its eval_loss is only the last batch's loss.
        metrics = run_context.original_args().get("metrics") if self.tracker.batch else None
        self._evaluations.end(self, dict(metrics or {}))
