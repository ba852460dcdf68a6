"""Keeps the position of one ``fit``, and moves it to where a resumed run had stopped."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.calls import Call
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.keras import data, internals
from stepsignal.adapters.keras.backups import Backups
from stepsignal.adapters.keras.controls import KerasControls
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.skipping import EpochBatches
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.monitor import Monitor
from stepsignal.layers.attached import remade_later
from stepsignal.layers.protocols import rolls_back_training
from stepsignal.support.errors import logger
from stepsignal.support.part import LazyPart


def _controls_of(model: Any) -> KerasControls:
    return KerasControls(Library(model), model, ())


class _EarlierFit(LazyPart):
    """What a tracker remembers of its previous call of ``fit``."""

    #: The total that the adapter worked out for that call, if the length of its data was known.
    total_steps: int | None = None


class _Start(Enum):
    """What the next epoch to begin has to do about where this call of ``fit`` starts."""

    FRESH = "it is the first, and nothing was resumed"
    RESUMED = "it is the first, and follows a resume between two epochs"
    RESUMED_IN_EPOCH = "it is the first, and continues one that was under way before the resume"
    DONE = "an earlier epoch has seen to that"


class Training:
    """The state of one call of ``fit``.

    ``callback_list`` is Keras's ``CallbackList``, or None if our callback is called by hand.
    """

    def __init__(self, adapter: Adapter, model: Any, params: Any, callback_list: Any) -> None:
        self._adapter, self._tracker, self._callback_list = adapter, adapter.tracker, callback_list
        self.model, self._library = model, Library(model)
        self._first_epoch_of_data = internals.first_epoch_of_data()
        self._epochs: int = params["epochs"]
        internals.check_model(self._library, model)
        controls = KerasControls(self._library, model, self._keras_callbacks())
        self.controls = remade_later(controls, _controls_of, model=model)
        self.batches = EpochBatches(adapter, model, self.controls, params.get("steps"))
        self._backups: Backups | None = None
        self._start = _Start.FRESH
        #: Whether a step or an epoch has ended since the last safe point.
        self._needs_safe_point = False

    def _keras_callbacks(self) -> list[Any]:
        return list(getattr(self._callback_list, "callbacks", ()))

    def begin(self) -> None:
        """Begin the tracker's training, follow a resume, and wrap the hooks of Keras's list."""
        adapter, tracker, model = self._adapter, self._tracker, self.model
        self.controls.workers.join(adapter)
        for backup in self.controls.neighbours.named("BackupAndRestore")[:1]:
            listed = self._keras_callbacks()
            has_begun = adapter in listed and listed.index(backup) < listed.index(adapter)
            self._backups = Backups(self._library, backup, tracker, self.controls)
            self._backups.restore(adapter.undo, has_begun)
        step = tracker.step or self.controls.optimizers.updates()
        arguments: dict[str, Any] = {"epochs": self._epochs, "steps_per_epoch": self.batches.size}
        with suppress(Exception):  # a schedule of the user's need not have a config
            arguments["optimizer"] = model.optimizer.get_config()
            arguments["optimizer"]["name"] = type(model.optimizer).__name__  # not "adam_1"
        adapter.offer_config(arguments, may_have_drifted=step > 0)
        self._drop_earlier_total()
        self._call = call = Call(tracker, self._epochs)
        is_just_resumed = adapter.begin_training(
            model,
            step=step,
            total_steps=self._steps_in(self._epochs),
            controls=self.controls,
        )
        if is_just_resumed and not call.is_new:
            self._start = _Start.RESUMED_IN_EPOCH if tracker.batch > 0 else _Start.RESUMED
        self.batches.to_skip = adapter.batches_done(self.batches.size)
        if self.controls.micro_batches.per_step > 1 and self.controls.optimizers.may_skip():
            logger.warning(
                "a step is %d batches, but once the loss scaler has skipped one, the update falls "
                "inside the step; a fixed loss_scale_factor keeps them together",
                self.controls.micro_batches.per_step,
            )
        if self._start is not _Start.FRESH:
            steps_ahead, epochs_ahead = call.lead
            is_over = tracker.stop_requested or call.is_over
            first = self._epochs if is_over else tracker.epoch - epochs_ahead
            if steps_ahead and self.batches.size is not None:
                tracker.total_steps = steps_ahead + (self._steps_in(self._epochs) or 0)
            internals.start_at_epoch(self._library, adapter.undo, model, first)
        if self._callback_list is not None:
            wrap(adapter.undo, self._callback_list, "on_epoch_begin", self._around_epoch_begin)
            wrap(adapter.undo, self._callback_list, "on_train_batch_end", self._after_batch)
            wrap(adapter.undo, self._callback_list, "on_epoch_end", self._after_all_callbacks)
        is_timed = any(
            isinstance(callback, Monitor) and callback.clock
            for callback in Dispatcher.of(tracker).callbacks
        )
        if is_timed:
            for saver in self.controls.neighbours.named("ModelCheckpoint"):
                internals.intercept_saves(self._library, adapter.undo, saver, self._save_untimed)
        if self._callback_list is not None and self.batches.to_skip:
            wrap(adapter.undo, self._callback_list, "on_train_batch_begin", self._before_batch)

    def _drop_earlier_total(self) -> None:
        """Clear the previous ``fit``'s total, which data of unknown length would not replace."""
        tracker, earlier = self._tracker, _EarlierFit.of(self._tracker)
        if tracker.total_steps == earlier.total_steps:
            tracker.total_steps = None
        earlier.total_steps = None
        if self.batches.size is not None:
            self._adapter.undo.callback(
                lambda: setattr(earlier, "total_steps", tracker.total_steps)
            )

    def _save_untimed(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        self._tracker.flush()  # so that the time of the save counts towards no step
        return save(*args, **kwargs)

    def _steps_in(self, epochs: int) -> int | None:
        per_step = self.controls.micro_batches.per_step
        return None if self.batches.size is None else int(self.batches.size * epochs // per_step)

    # Epochs

    def _around_epoch_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Call all ``on_epoch_begin`` hooks, restoring the loaded state first after a resume."""
        controls = self.controls
        if self._start in (_Start.FRESH, _Start.DONE):
            original(*args, **kwargs)
            return
        controls.neighbours.apply_loaded(self._adapter.undo)
        self.batches.restore_metrics()
        is_in_epoch = self._start is _Start.RESUMED_IN_EPOCH
        rates = controls.learning_rates()
        original(*args, **kwargs)
        if is_in_epoch and controls.neighbours.named("LearningRateScheduler"):
            controls.set_learning_rates(rates)  # the saved rates include this epoch's change

    def begin_epoch(self, epoch: int) -> None:
        if self._start is _Start.FRESH:  # only now is initial_epoch known
            self._move_to_epoch(epoch)
        elif self._start is not _Start.DONE:
            self._bring_data_to(epoch)
        self._start = _Start.DONE
        self.batches.done = 0
        self.controls.is_validated = False
        self._tracker.begin_epoch()
        self._adapter.before_pass(skipping=self.batches.to_skip > 0)

    def _bring_data_to(self, epoch: int) -> None:
        """Advance the data to a resumed epoch, and leave the random state as it was."""
        random_state = self.controls.rank_state()
        data.pass_over_epochs(self._library, max(0, epoch - self._first_epoch_of_data), self.model)
        self.controls.load_rank_state(random_state)

    def _move_to_epoch(self, epoch: int) -> None:
        """Set the tracker's position for a ``fit`` that starts at ``epoch`` without a resume."""
        tracker = self._tracker
        step = tracker.step
        self.controls.micro_batches.follow_optimizer()
        if epoch and epoch != tracker.epoch:  # another callback may have restored the optimizer
            step = self._steps_in(epoch) or self.controls.optimizers.updates() or step
        left = self._steps_in(self._epochs - epoch)
        total_steps = step + left if left else left  # None if the data's length is unknown
        tracker.begin("train", step=step, epoch=epoch or None, total_steps=total_steps)
        tracker.end()
        self._call.note_lead(step - (self._steps_in(epoch) or 0), tracker.epoch - epoch)

    def end_epoch(self) -> None:
        self.batches.to_skip = 0
        is_whole = self.batches.size and self.batches.done >= self.batches.size
        if is_whole or not self.model.stop_training:
            self._tracker.end_epoch()
            self._needs_safe_point = True
        self._pass_on_stop()

    # Batches

    def note_trained(self, count: int, losses: Any) -> tuple[int, Any]:
        """Count these batches. Return how many steps they complete, and those steps' losses."""
        self.batches.done += count
        if self.controls.micro_batches.per_step > 1:
            count, losses = self.controls.micro_batches.join(count, losses)
        self._adapter.set_batch(self.batches.done, with_next_record=count > 0)
        self._needs_safe_point |= count > 0
        return count, losses

    def after_record(self) -> None:
        if self._callback_list is None:
            self._after_all_callbacks(lambda: None)

    def _before_batch(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self.batches.is_skipping:
            original(*args, **kwargs)

    def _after_batch(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self.batches.has_skipped:
            self.batches.has_skipped = False
        else:
            self._after_all_callbacks(original, *args, **kwargs)

    def _after_all_callbacks(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Call the callbacks' hooks, then make a deferred backup and declare a safe point."""
        try:
            original(*args, **kwargs)
            if self.batches.done == self.batches.size and self._may_roll_back():
                self._tracker.flush()  # so that Keras validates and saves the restored weights
            if self._backups is not None:
                self._backups.save_if_due()
            if self._needs_safe_point:
                self._needs_safe_point = False
                self._adapter.safe_point()
        except BaseException as error:
            self._adapter.end_phases(error)
            raise
        self._pass_on_stop()

    def _may_roll_back(self) -> bool:
        return any(map(rolls_back_training, Dispatcher.of(self._tracker).callbacks))

    def _pass_on_stop(self) -> None:
        if self._tracker.stop_reason is not None:
            self.model.stop_training = True
