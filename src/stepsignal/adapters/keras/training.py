"""Keeps the position of one ``fit``, and moves it to where a resumed run had stopped."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.calls import Call
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.keras import data, internals
from stepsignal.adapters.keras.backups import Backups
from stepsignal.adapters.keras.controls import KerasControls
from stepsignal.adapters.keras.library import Library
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


class Training:
    """The state of one call of ``fit``.

    ``callback_list`` is Keras's ``CallbackList``, or None if our callback is called by hand.
    """

    def __init__(self, adapter: Adapter, model: Any, params: Any, callback_list: Any) -> None:
        self._adapter, self._tracker, self._callback_list = adapter, adapter.tracker, callback_list
        self.model, self._library = model, Library(model)
        self._epoch_size: int | None = params.get("steps")
        self._epochs: int = params["epochs"]
        self._first_epoch = internals.first_epoch_of_data()
        internals.check_model(self._library, model)
        self._callbacks = list(getattr(callback_list, "callbacks", ()))
        controls = KerasControls(self._library, model, self._callbacks)
        self.controls = remade_later(controls, _controls_of, model=model)
        self._rolls_back = any(
            rolls_back_training(callback) for callback in Dispatcher.of(self._tracker).callbacks
        )
        self._backups: Backups | None = None
        #: Whether the first epoch of this call has begun.
        self._has_begun = False
        #: Whether a step or an epoch has ended since the last safe point.
        self._needs_safe_point = False
        #: Whether the latest call of the training function was skipped.
        self._has_skipped = False
        #: Whether `skip` must build the metrics, because the resumed epoch has no step left.
        self._builds_metrics = False
        #: The batches of this epoch so far, and how many of its first ones a resume skips.
        self._batches = self._to_skip = 0
        self._logs_of_skipped: dict[str, Any] = {}

    def begin(self) -> None:
        """Begin the tracker's training, follow a resume, and wrap the hooks of Keras's list."""
        adapter, tracker, model = self._adapter, self._tracker, self.model
        self.controls.workers.join(adapter)
        for backup in self.controls.neighbours.named("BackupAndRestore")[:1]:
            index = self._callbacks.index
            has_begun = adapter in self._callbacks and index(backup) < index(adapter)
            self._backups = Backups(self._library, backup, tracker, self.controls)
            self._backups.restore(adapter.undo, has_begun)
        step = tracker.step or self.controls.optimizers.updates()
        arguments: dict[str, Any] = {"epochs": self._epochs, "steps_per_epoch": self._epoch_size}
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
        self._is_resumed = is_just_resumed and not call.is_new
        self._is_in_epoch = self._is_resumed and tracker.batch > 0
        self._to_skip = adapter.batches_done(self._epoch_size)
        if self.controls.micro_batches.per_step > 1 and self.controls.optimizers.may_skip():
            logger.warning(
                "a step is %d batches, but once the loss scaler has skipped one, the update falls "
                "inside the step; a fixed loss_scale_factor keeps them together",
                self.controls.micro_batches.per_step,
            )
        if self._is_resumed:
            steps_ahead, epochs_ahead = call.lead
            is_over = tracker.stop_requested or call.is_over
            first = self._epochs if is_over else tracker.epoch - epochs_ahead
            if steps_ahead and self._epoch_size is not None:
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
        if self._callback_list is not None and self._to_skip:
            wrap(adapter.undo, self._callback_list, "on_train_batch_begin", self._before_batch)

    def _drop_earlier_total(self) -> None:
        """Clear the previous ``fit``'s total, which data of unknown length would not replace."""
        tracker, earlier = self._tracker, _EarlierFit.of(self._tracker)
        if tracker.total_steps == earlier.total_steps:
            tracker.total_steps = None
        earlier.total_steps = None
        if self._epoch_size is not None:
            self._adapter.undo.callback(
                lambda: setattr(earlier, "total_steps", tracker.total_steps)
            )

    def _save_untimed(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        self._tracker.flush()  # so that the time of the save counts towards no step
        return save(*args, **kwargs)

    def _steps_in(self, epochs: int) -> int | None:
        per_step = self.controls.micro_batches.per_step
        return None if self._epoch_size is None else int(self._epoch_size * epochs // per_step)

    # Epochs

    def _around_epoch_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Call all ``on_epoch_begin`` hooks, restoring the loaded state first after a resume."""
        controls = self.controls
        if self._has_begun or not self._is_resumed:
            original(*args, **kwargs)
            return
        controls.neighbours.apply_loaded(self._adapter.undo)
        is_unbuilt = internals.has_unbuilt_metrics(self._library, self.model)
        self._builds_metrics = is_unbuilt and self._to_skip == self._epoch_size
        if not self._builds_metrics:
            self._restore_metrics()
        rates = controls.learning_rates()
        original(*args, **kwargs)
        if self._is_in_epoch and controls.neighbours.named("LearningRateScheduler"):
            controls.set_learning_rates(rates)  # the saved rates include this epoch's change

    def _restore_metrics(self) -> None:
        is_whole = self._to_skip == self._epoch_size
        self._logs_of_skipped = self.controls.restore_metrics(self._to_skip > 0, is_whole)

    def begin_epoch(self, epoch: int) -> None:
        if not self._has_begun and self._is_resumed:
            self._bring_data_to(epoch)
        elif not self._has_begun:  # only now is initial_epoch known
            self._move_to_epoch(epoch)
        self._has_begun = True
        self._batches = 0
        self.controls.is_validated = False
        self._tracker.begin_epoch()
        self._adapter.before_pass(skipping=self._to_skip > 0)

    def _bring_data_to(self, epoch: int) -> None:
        """Advance the data to a resumed epoch, and leave the random state as it was."""
        random_state = self.controls.rank_state()
        data.pass_over_epochs(self._library, max(0, epoch - self._first_epoch), self.model)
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
        self._to_skip = 0
        if not self.model.stop_training or (self._epoch_size and self._batches >= self._epoch_size):
            self._tracker.end_epoch()
            self._needs_safe_point = True
        self._pass_on_stop()

    # Batches. No callback is called for the batches that a resume skips.

    @property
    def is_skipping(self) -> bool:
        return self._batches < self._to_skip

    def skip(self, *args: Any) -> Any:
        """Use up one call's batches without training, and return what Keras expects."""
        size = data.batches_per_call(self.model)
        batch = data.draw_execution(self._library, args[-1], size)
        if self._builds_metrics:
            self._builds_metrics = False
            internals.build_metrics(self._library, self.model, batch)
            self._restore_metrics()
        self._batches += size
        self._has_skipped = True
        if self._to_skip < min(self._batches, self._epoch_size or 0):
            warnings.warn(
                f"the snapshot is of batch {self._to_skip}, and steps_per_execution={size} goes on "
                f"only from batch {self._batches}; resume with the earlier value to train on all",
                stacklevel=2,
            )
        if not self.is_skipping:
            self._adapter.after_skipping()
        logs = self._logs_of_skipped
        return (logs, args[0]) if self._library.backend == "jax" else logs

    def note_trained(self, count: int, losses: Any) -> tuple[int, Any]:
        """Count these batches. Return how many steps they complete, and those steps' losses."""
        self._batches += count
        if self.controls.micro_batches.per_step > 1:
            count, losses = self.controls.micro_batches.join(count, losses)
        self._adapter.set_batch(self._batches, with_next_record=count > 0)
        self._needs_safe_point |= count > 0
        return count, losses

    def after_record(self) -> None:
        if self._callback_list is None:
            self._after_all_callbacks(lambda: None)

    def _before_batch(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self.is_skipping:
            original(*args, **kwargs)

    def _after_batch(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._has_skipped:
            self._has_skipped = False
        else:
            self._after_all_callbacks(original, *args, **kwargs)

    def _after_all_callbacks(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Call the callbacks' hooks, then make a deferred backup and declare a safe point."""
        try:
            original(*args, **kwargs)
            if self._rolls_back and self._batches == self._epoch_size:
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

    def _pass_on_stop(self) -> None:
        if self._tracker.stop_reason is not None:
            self.model.stop_training = True
