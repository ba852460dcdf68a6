"""Lightning's hooks, as the tracker's stages."""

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
    WATCHERS,
    callbacks_of,
    controls_for,
    keep_averagings_rates,
)
from stepsignal.adapters.lightning.order import Order
from stepsignal.adapters.lightning.packages import Callback, package_of
from stepsignal.adapters.lightning.signals import TrainersSignals
from stepsignal.adapters.torch.group import DistributedGroup, is_distributed
from stepsignal.adapters.torch_trainers import (
    before_final_weights,
    catch_up,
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

    # Lightning spends microseconds on calling even an empty hook, and passes over these.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tracker)
        self._loaded: dict[str, Any] | None = None
        self._sanity_check, self._setup = ExitStack(), ExitStack()
        self._epoch_end = ExitStack()
        #: Whether a resume from here would run the validation that is under way again.
        self._can_repeat_validation = False
        self._order, self._signals = Order(self), TrainersSignals(tracker)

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
        self._loaded = state_dict  # for training alone: testing the best model winds nothing back

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._loaded = None
        self._setup.close()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        internals.check(trainer)
        if stage == "fit":
            internals.wrap_first_order(self._setup, trainer, self._order.note_first)
            self._signals.intercept(self._setup, trainer)

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        AdditionFilter.of(self.tracker).ignore_while(lambda: True, self._sanity_check)

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        self._sanity_check.close()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._setup.close()
        self._join(trainer)
        if self._loaded is not None:
            self.tracker.load_state_dict(self._loaded)
        self._step_values = logged.StepValues()
        self._in_epoch = self._has_stepped = False
        self._random_before_validation: dict[str, Any] | None = None
        self._first_pass: tuple[Any, dict[str, Any]] | None = None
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
        for averaging in callbacks_of(trainer, "StochasticWeightAveraging") if resumed else ():
            wrap(self.undo, averaging, "on_train_epoch_start", keep_averagings_rates)
        if logged.may_pass_twice(trainer):
            internals.wrap_pass(self.undo, trainer, self._note_first_pass)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None:
            wrap(self.undo, scaler, "step", self._controls.note_settings)
        stopwatch = Stopwatch.find(self.tracker)
        if stopwatch is not None:
            internals.around_fetch(
                self.undo, trainer, stopwatch.begin_drawing, stopwatch.end_drawing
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

    def _join(self, trainer: Any) -> None:
        if trainer.world_size > 1 and is_distributed():
            self.join(DistributedGroup())

    def _finish_batch(self, original: Any, fetcher: Any) -> None:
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
            catch_up(self.tracker)
        return original(*args, **kwargs)

    def _validate(self, original: Any) -> Any:
        self._random_before_validation = (
            self._random_before_validation or self._order.random_state()
        )
        catch_up(self.tracker)
        is_watched = uses_snapshots(self.tracker)
        outputs = self._controls.minding_swaps(original) if is_watched else original()
        self.tracker.flush()  # it restarts Throughput's clock, after a checkpoint for the score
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
        if not self._in_epoch:  # a restart inside an epoch has no such hook
            self.on_train_epoch_start(trainer, module)
        self.tracker.begin_step()

    def _note_first_pass(self, original: Any, *arguments: Any) -> Any:
        """Later passes are at trial weights, and callbacks are shown only the last."""
        result = original(*arguments)
        if self._first_pass is None:
            self._first_pass = result.loss, self._step_values.fresh(self.tracker.native)
        return result

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        fresh, factor = self._step_values.fresh(trainer), trainer.accumulate_grad_batches
        if self._first_pass is not None:
            (outputs, first), self._first_pass = self._first_pass, None
            fresh.update(first)
        loss, logged_loss = logged.loss_in(outputs), fresh.pop("loss", None)
        if loss is not None and factor > 1:
            loss = loss.detach().float() * factor  # Lightning has divided it
        loss = logged_loss if loss is None else loss
        if loss is not None:
            coming_step(self.tracker).add_fallback_loss(hold_value(loss))
        if fresh:
            add_micro_batch(self.tracker, self.recordable(fresh))
        steps = trainer.global_step - self.tracker.step
        if steps > 0:
            self.set_batch(index + 1)
            record_steps(self.tracker, steps, {})
            self._controls.as_stepped.clear()
            self._has_stepped = True
            self._pass_on_stop(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        """The module's own hook comes next, and may log; checkpoints come after both."""

        def end_first(original: Any, *arguments: Any) -> None:
            self._epoch_end.close()
            self._end_epoch(trainer)
            original(*arguments)

        monitors = callbacks_of(trainer, *WATCHERS)
        if monitors:
            wrap(self._epoch_end, monitors[0], "on_train_epoch_end", end_first)
        else:
            internals.wrap_logged_epoch(self._epoch_end, trainer, end_first)

    def _end_epoch(self, trainer: Any) -> None:
        self._in_epoch, self._random_before_validation = False, None
        catch_up(self.tracker)
        metrics = logged.epoch_values(trainer)
        if metrics or trainer.world_size > 1:
            self.tracker.report(self.recordable({f"epoch/{k}": v for k, v in metrics.items()}))
        cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        whole = internals.has_seen_all_batches(trainer) or not cut_short
        if whole and self.tracker.epoch <= trainer.current_epoch:
            self.tracker.end_epoch()
        self._pass_on_stop(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.end_phases()
        _exit_on_sigterm(trainer)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._loaded = None  # no teardown follows
        self._sanity_check.close()
        self._setup.close()
        self._can_repeat_validation = False
        self.end_phases(exception)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._join(trainer)
            self.tracker.flush()  # on every rank, so that no evaluation row waits for an exchange
            if trainer.testing:
                self.begin_phase("test", trainer)
            else:
                data = internals.validation_source(trainer)
                self.begin_evaluation(trainer, data, module.parameters())

    def _obey_in_validation(self, trainer: Any) -> None:
        """A validation may take longer than a signal's notice, so SIGTERM gives it up."""
        cause, interruptions = (
            self._signals.cause_in_validation(),
            EmergencySaves.of(self.tracker),
        )
        if cause == "SIGTERM" and self._controls.swap_back():
            sigterm = package_of(trainer).utilities.exceptions.SIGTERMException()
            self.end_phases(sigterm, keep=1)
            assert self._random_before_validation is not None
            self._order.set_random_state(self._random_before_validation)
            interruptions.obey_signal(self.tracker, cause)
            raise sigterm
        if cause is not None and cause == self._signals.requeue_signal:
            Signals.of(self.tracker).pass_on_unsaved(cause)

    def on_validation_batch_start(self, trainer: Any, *details: Any) -> None:
        if SHUTDOWN.requested and self._can_repeat_validation:
            self._obey_in_validation(trainer)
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
        self._join(trainer)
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
    """Lightning's handler has run, after the save. Nothing that is trained now would be kept."""
    if trainer.received_sigterm:
        raise package_of(trainer).utilities.exceptions.SIGTERMException
