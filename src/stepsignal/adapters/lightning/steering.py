"""Tells the tracker when Lightning is at rest, which no hook does, for actions and for signals.

A validation is reported once all hooks of its end have run, or just before a checkpoint that one of
them saves. So Lightning's checkpoints have counted it, and hold what its actions did.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.controls import LightningControls, callbacks_of
from stepsignal.adapters.lightning.packages import package_of
from stepsignal.adapters.lightning.resume import DataOrder
from stepsignal.adapters.lightning.signals import TrainerSignals, exit_on_sigterm
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import refuse_actions
from stepsignal.adapters.torch_trainers import (
    before_final_weights,
    can_reach_rest,
    has_only_sinks,
    warn_if,
)
from stepsignal.adapters.torch_validation import Validation
from stepsignal.core.progress import Progress
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.rows.timing import Stopwatch


def steering_for(adapter: Adapter, trainer: Any, setup: ExitStack) -> Steering | None:
    """Return the steering of a ``fit``, or None if it needs none or Lightning allows none."""
    signals = TrainerSignals(adapter.tracker, trainer)
    if has_only_sinks(adapter.tracker) and trainer.world_size == 1 and not signals.requeue_signal:
        return None
    paths = internals.FINISH_BATCH, internals.VALIDATE, internals.FINISH_EPOCH
    if not can_reach_rest(adapter.tracker, internals.lacking_in(trainer, *paths)):
        return None
    order = DataOrder(adapter, trainer, setup)
    signals.intercept(setup)
    return Steering(adapter, trainer, order, signals)


class Steering:
    """Wraps the ends of Lightning's batches, validations and epochs, and its checkpoints."""

    def __init__(
        self, adapter: Adapter, trainer: Any, order: DataOrder, signals: TrainerSignals
    ) -> None:
        self._adapter, self._trainer, self._order, self._signals = adapter, trainer, order, signals
        #: Whether a step has been recorded that has not had its safe point. The adapter sets it.
        self.has_stepped = False
        #: Whether a validation is under way whose report must go to `validation`.
        self.is_validating = False
        #: True if a run resumed from here would repeat the validation that is under way.
        self._can_repeat_validation = False
        self._random_before_validation: dict[str, Any] = {}

    def prepare(self, loop: TrainerLoop, controls: LightningControls) -> None:
        """Call this just before training begins."""
        refuse_actions(self._adapter.tracker, internals.lacking_to_move(self._trainer), "load")
        self._loop, self._controls = loop, controls
        self.validation = Validation(self._adapter, controls, self._trainer.lightning_module)

    def begin(self, is_resumed: bool, batches_done: int) -> None:
        """Call this once training has begun on every rank."""
        adapter, trainer, undo = self._adapter, self._trainer, self._adapter.undo
        self._signals.begin(undo)
        self._order.follow(is_resumed, batches_done)
        for averaging in callbacks_of(trainer, "WeightAveraging", "StochasticWeightAveraging"):
            wrap(undo, averaging, "on_train_end", partial(before_final_weights, adapter))
        wrap(undo, trainer, "save_checkpoint", self._save_checkpoint)
        wrap_at = partial(internals.wrap_at, undo, trainer)
        wrap_at(internals.FINISH_BATCH, self._finish_batch)
        wrap_at(internals.VALIDATE, self._validate)
        wrap_at(internals.FINISH_EPOCH, self._finish_epoch)
        watch: Any = Stopwatch.find(adapter.tracker)
        if watch is not None:
            lack = internals.lacking_in(trainer, internals.AFTER_FETCH)
            lack = lack or wrap_at(internals.BEFORE_FETCH, lambda f: (f(), watch.begin_data_wait()))
            lack = lack or wrap_at(internals.AFTER_FETCH, lambda f: (watch.end_data_wait(), f()))
            warn_if(adapter.tracker, lack, "the wait for data is not measured")

    def _finish_batch(self, original: Any, fetcher: Any) -> None:
        """Reach a safe point if the batch completed a step, and then let Lightning validate."""
        tracker = self._adapter.tracker
        has_stepped, self.has_stepped = self.has_stepped, False
        self._reach_rest(is_safe_point=has_stepped)
        self._can_repeat_validation = has_stepped and not Progress.of(tracker).must_end
        original(fetcher)
        self._can_repeat_validation = False
        if not has_stepped:  # only micro-batches have come since the last safe point
            Drivers.of(tracker).note_idle()

    def _finish_epoch(self, original: Any) -> None:
        original()
        self._reach_rest(is_safe_point=True)

    def _reach_rest(self, is_safe_point: bool) -> None:
        self._loop.at_rest(is_safe_point)
        pass_on_stop(self._adapter, self._trainer)
        if is_safe_point:
            exit_on_sigterm(self._trainer)

    def _validate(self, original: Any) -> Any:
        self._random_before_validation = self._order.random_state()
        self._loop.flush_and_roll_back()
        self.validation.note_trained_weights()
        self._controls.note_patience()
        self._loop.leave_rest()
        self.is_validating = True
        try:
            outputs = original()
        finally:
            self.is_validating = False
        self._report_and_act()
        return outputs

    def before_validation_batch(self) -> None:
        """Note the scored weights. Act on a signal, since a validation may outlast its grace."""
        self.validation.note_scored_weights()
        if SHUTDOWN.requested and self._can_repeat_validation:
            cause, tracker = self._signals.meet_in_validation(), self._adapter.tracker
            if cause == "SIGTERM" and not self.validation.is_swapped():
                sigterm = package_of(self._trainer).utilities.exceptions.SIGTERMException()
                self._adapter.end_phases(sigterm, keep=1)
                self._loop.at_rest(is_safe_point=False)
                self._order.set_random_state(self._random_before_validation)
                EmergencySaves.of(tracker).obey_signal(tracker, cause)
                raise sigterm

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Let the tracker catch up first, unless the module has yet to swap its weights back."""
        is_at_rest = self.has_stepped and not self.is_validating
        if self.validation.reports:
            is_at_rest = not self.validation.is_swapped_on_any_rank()
        if is_at_rest:
            self._report_and_act()
        return original(*args, **kwargs)

    def _report_and_act(self) -> None:
        """Report a validation that waits, and then carry out the actions that wait."""
        if self.validation.reports:
            self.validation.report()
            self._adapter.end_phase()
        self._controls.patience_before_validation = {}
        self.validation.report_and_act(self._loop)
        self._loop.flush_and_roll_back()  # this also restarts Throughput's clock after a save
        pass_on_stop(self._adapter, self._trainer)


def pass_on_stop(adapter: Adapter, trainer: Any) -> None:
    if adapter.tracker.stop_reason is not None:
        trainer.should_stop = True
