"""Turns Lightning's hooks into the tracker's stages."""

from __future__ import annotations

import copy
import math
from contextlib import ExitStack
from functools import partial
from typing import Any

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import (
    Adapter,
    add_micro_batch,
    coming_step,
    record_steps,
    without_prefix,
)
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.lightning import internals, logged
from stepsignal.adapters.lightning.controls import (
    SCORE_CALLBACKS,
    callbacks_of,
    controls_for,
    keep_swa_rates,
)
from stepsignal.adapters.lightning.order import DataOrder
from stepsignal.adapters.lightning.packages import Callback, package_of
from stepsignal.adapters.lightning.signals import TrainerSignals
from stepsignal.adapters.torch.group import DistributedGroup, is_distributed
from stepsignal.adapters.torch_trainers import (
    before_final_weights,
    flush_and_roll_back,
    remade_from_trainer,
    uses_snapshots,
)
from stepsignal.core.filters import AdditionFilter
from stepsignal.core.progress import Progress
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.layers.signals import Signals
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.rows.timing import Stopwatch
from stepsignal.rows.values import hold_value
from stepsignal.tracker import Tracker

_ARGUMENTS = (
    "max_epochs",
    "max_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "precision",
)


class TrackerCallback(Adapter, Callback):
    """Records each optimizer step of a ``Trainer``. The tracker's state is in its checkpoints."""

    # Lightning spends microseconds on calling even an empty hook, but skips one that is None.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tracker)
        self._loaded_state: dict[str, Any] | None = None
        # Each of these undoes the patches that last for one part of the run.
        self._sanity_check = ExitStack()
        self._setup = ExitStack()
        self._epoch_end = ExitStack()
        #: True if a run resumed from here would repeat the validation that is under way.
        self._can_repeat_validation = False
        self._order = DataOrder(self)
        self._signals = TrainerSignals(tracker)

    def __reduce__(self) -> Any:
        raise TypeError("a tracker cannot be sent to a spawned process; use strategy='ddp'")

    def __deepcopy__(self, memo: dict[int, Any]) -> TrackerCallback:
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__dict__.update(copy.deepcopy(vars(self), memo))
        return clone

    def state_dict(self) -> dict[str, Any]:
        self.tracker.flush()
        return self.tracker.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Only training applies it, so that testing the best checkpoint does not rewind the tracker.
        self._loaded_state = state_dict

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._loaded_state = None
        self._setup.close()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        internals.check(trainer)
        if stage == "fit":
            internals.wrap_before_loaders(self._setup, trainer, self._order.note_first_random_state)
            self._signals.intercept(self._setup, trainer)

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        AdditionFilter.of(self.tracker).ignore_while(lambda: True, self._sanity_check)

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        self._sanity_check.close()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._setup.close()
        self._join_process_group(trainer)
        if self._loaded_state is not None:
            self.tracker.load_state_dict(self._loaded_state)
        self._step_values = logged.StepValues()
        self._in_epoch = self._has_stepped = False
        self._random_before_validation: dict[str, Any] | None = None
        self._first_forward: tuple[Any, dict[str, Any]] | None = None
        self._controls = remade_from_trainer(controls_for, trainer, module)
        validation_data.remember(self.tracker, internals.validation_source(trainer))
        total = trainer.estimated_stepping_batches if module.automatic_optimization else -1
        arguments = {name: getattr(trainer, name) for name in _ARGUMENTS}
        for owner in (trainer.datamodule, module):
            arguments.update(internals.logged_hyperparameters(owner))
        self.offer_config(arguments)
        resumed = self.begin_training(
            trainer,
            step=trainer.global_step,
            epoch=trainer.current_epoch,
            total_steps=int(total) if 0 <= total < math.inf else None,
            controls=self._controls,
        )
        self._signals.begin(self.undo)
        self._order.follow(trainer, resumed)
        for averaging in callbacks_of(trainer, "WeightAveraging", "StochasticWeightAveraging"):
            wrap(self.undo, averaging, "on_train_end", partial(before_final_weights, self))
        if resumed:
            for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
                wrap(self.undo, averaging, "on_train_epoch_start", keep_swa_rates)
        if logged.may_recompute_loss(trainer):
            internals.wrap_training_step(self.undo, trainer, self._note_first_forward)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None:
            wrap(self.undo, scaler, "step", self._controls.note_settings)
        stopwatch = Stopwatch.find(self.tracker)
        if stopwatch is not None:
            internals.around_fetch(
                self.undo, trainer, stopwatch.begin_data_wait, stopwatch.end_data_wait
            )
        wrap(self.undo, trainer, "save_checkpoint", self._save_checkpoint)
        self.undo.push(self._epoch_end)
        internals.wrap_loops(
            self.undo,
            trainer,
            start_pass=self._order.start_pass,
            finish_batch=self._finish_batch,
            validate=self._validate,
            finish_epoch=self._finish_epoch,
        )
        self._pass_on_stop(trainer)

    def _join_process_group(self, trainer: Any) -> None:
        if trainer.world_size > 1 and is_distributed():
            self.join(DistributedGroup())

    def _finish_batch(self, original: Any, fetcher: Any) -> None:
        """Reach a safe point if the batch completed a step, and then let Lightning validate."""
        has_stepped = self._has_stepped
        if has_stepped:
            self._reach_safe_point()
        self._can_repeat_validation = has_stepped and not Progress.of(self.tracker).must_end
        original(fetcher)
        self._can_repeat_validation = False
        if not has_stepped:
            # Only micro-batches have come since the last safe point.
            Drivers.of(self.tracker).note_idle()

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._has_stepped:
            flush_and_roll_back(self.tracker)
        return original(*args, **kwargs)

    def _validate(self, original: Any) -> Any:
        """Run a validation during training, keeping the random state from before it."""
        self._random_before_validation = (
            self._random_before_validation or self._order.random_state()
        )
        flush_and_roll_back(self.tracker)
        if uses_snapshots(self.tracker):
            outputs = self._controls.validate_watching_swaps(original)
        else:
            outputs = original()
        self.tracker.flush()  # restart Throughput's clock, since the score may have caused a save
        return outputs

    def _finish_epoch(self, original: Any) -> None:
        original()
        self._reach_safe_point()

    def _reach_safe_point(self) -> None:
        self._has_stepped, self._random_before_validation = False, None
        self.safe_point()
        self._pass_on_stop(self.tracker.native)
        _exit_on_sigterm(self.tracker.native)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._in_epoch = True
        self.tracker.begin_epoch()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if not self._in_epoch:  # Lightning skips the epoch's hook if it restarts in mid-epoch
            self.on_train_epoch_start(trainer, module)
        self.tracker.begin_step()

    def _note_first_forward(self, original: Any, *arguments: Any) -> Any:
        """Keep the loss and the logged values of the first forward pass on a batch.

        Later passes use trial weights, and Lightning shows callbacks only the last pass.
        """
        result = original(*arguments)
        if self._first_forward is None:
            self._first_forward = result.loss, self._step_values.fresh(self.tracker.native)
        return result

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        fresh, factor = self._step_values.fresh(trainer), trainer.accumulate_grad_batches
        if self._first_forward is not None:
            (outputs, first), self._first_forward = self._first_forward, None
            fresh.update(first)
        loss, logged_loss = logged.loss_in(outputs), fresh.pop("loss", None)
        if loss is not None and factor > 1:
            loss = loss.detach().float() * factor  # Lightning has divided it by this factor
        loss = logged_loss if loss is None else loss
        if loss is not None:
            coming_step(self.tracker).add_fallback_loss(hold_value(loss))
        if fresh:
            add_micro_batch(self.tracker, self.recordable(fresh))
        steps = trainer.global_step - self.tracker.step
        if steps > 0:
            self.set_batch(index + 1)
            record_steps(self.tracker, steps, {})
            self._controls.settings_at_step.clear()
            self._has_stepped = True
            self._pass_on_stop(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """Arrange to end the epoch after the module's own hook, and before any checkpoint.

        The module's hook runs after this one, and may log more values.
        """

        def end_epoch_first(original: Any, *arguments: Any) -> None:
            self._epoch_end.close()
            self._end_epoch(trainer)
            original(*arguments)

        score_callbacks = callbacks_of(trainer, *SCORE_CALLBACKS)
        if score_callbacks:
            wrap(self._epoch_end, score_callbacks[0], "on_train_epoch_end", end_epoch_first)
        else:
            internals.wrap_logged_epoch(self._epoch_end, trainer, end_epoch_first)

    def _end_epoch(self, trainer: Any) -> None:
        """Report the epoch's logged values, and count the epoch unless a stop cut it short."""
        self._in_epoch = False
        self._random_before_validation = None
        flush_and_roll_back(self.tracker)
        metrics = logged.epoch_values(trainer)
        if metrics or trainer.world_size > 1:
            self.tracker.report(self.recordable({f"epoch/{k}": v for k, v in metrics.items()}))
        is_cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        is_whole = internals.has_seen_all_batches(trainer) or not is_cut_short
        if is_whole and self.tracker.epoch <= trainer.current_epoch:
            self.tracker.end_epoch()
        self._pass_on_stop(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.end_phases()
        _exit_on_sigterm(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._loaded_state = None  # Lightning does not call `teardown` after an error
        self._sanity_check.close()
        self._setup.close()
        self._can_repeat_validation = False
        self.end_phases(exception)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._join_process_group(trainer)
            self.tracker.flush()  # all ranks flush here, so no evaluation row waits for them
            if trainer.testing:
                self.begin_phase("test", trainer)
            else:
                data = internals.validation_source(trainer)
                self.begin_evaluation(trainer, data, module.parameters())

    def _handle_signal_in_validation(self, trainer: Any) -> None:
        """Act on a pending signal at once, since a validation may outlast the grace period.

        SIGTERM abandons the validation and saves the run. The requeue signal is passed to
        Lightning's handler, which saves by itself.
        """
        cause = self._signals.cause_in_validation()
        if cause == "SIGTERM" and self._controls.swap_back():
            sigterm = package_of(trainer).utilities.exceptions.SIGTERMException()
            self.end_phases(sigterm, keep=1)
            assert self._random_before_validation is not None
            self._order.set_random_state(self._random_before_validation)
            EmergencySaves.of(self.tracker).obey_signal(self.tracker, cause)
            raise sigterm
        if cause is not None and cause == self._signals.requeue_signal:
            Signals.of(self.tracker).pass_on_unsaved(cause)

    def on_validation_batch_start(self, trainer: Any, *details: Any) -> None:
        if SHUTDOWN.requested and self._can_repeat_validation:
            self._handle_signal_in_validation(trainer)
        if not trainer.sanity_checking:
            self.tracker.begin_step()

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, *rest: Any) -> None:
        if not trainer.sanity_checking:
            loss = logged.loss_in(outputs)
            record_steps(self.tracker, 1, {} if loss is None else {"loss": loss})

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            metrics = without_prefix("val|valid|validation|eval", logged.epoch_values(trainer))
            self.report_evaluation(metrics)
            self.end_phase()
            if self.is_running:
                self._pass_on_stop(trainer)

    on_test_start, on_test_end = on_validation_start, on_validation_end
    on_test_batch_start, on_test_batch_end = on_validation_batch_start, on_validation_batch_end

    def on_predict_start(self, trainer: Any, module: Any) -> None:
        self._join_process_group(trainer)
        self.begin_phase("predict", trainer)

    def on_predict_batch_start(self, *details: Any) -> None:
        self.tracker.begin_step()

    def on_predict_batch_end(self, *details: Any) -> None:
        self.tracker.record()

    def on_predict_end(self, trainer: Any, module: Any) -> None:
        self.end_phase()

    def _pass_on_stop(self, trainer: Any) -> None:
        if self.tracker.stop_reason is not None:
            trainer.should_stop = True


def _exit_on_sigterm(trainer: Any) -> None:
    """Raise Lightning's exception if its SIGTERM handler has run.

    The handler runs after the run is saved, so any further training would be lost.
    """
    if trainer.received_sigterm:
        raise package_of(trainer).utilities.exceptions.SIGTERMException
