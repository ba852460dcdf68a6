"""Where one ``fit`` stands, and how it follows a resume."""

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
    """What a tracker's last call of ``fit`` has left behind."""

    #: The total that the adapter worked out for it, if the length of its data was known.
    total_steps: int | None = None


class Training:
    """``listed`` is Keras's list of callbacks, or None if ours is called by hand."""

    def __init__(self, adapter: Adapter, model: Any, params: Any, listed: Any) -> None:
        self._adapter, self._tracker, self._listed = adapter, adapter.tracker, listed
        self.model, self._library = model, Library(model)
        self._size: int | None = params.get("steps")
        self._epochs: int = params["epochs"]
        self._first_epoch = internals.first_epoch_of_data()
        internals.check_model(self._library, model)
        self._callbacks = list(getattr(listed, "callbacks", ()))
        controls = KerasControls(self._library, model, self._callbacks)
        self.controls = remade_later(controls, _controls_of, model=model)
        self._rolls_back = any(
            rolls_back_training(one) for one in Dispatcher.of(self._tracker).callbacks
        )
        self._backups: Backups | None = None
        self._has_begun = self._has_moved = self._has_skipped = self._builds_metrics = False
        self._batches = self._to_skip = 0
        self._logs_of_skipped: dict[str, Any] = {}

    def begin(self) -> None:
        adapter, tracker, model = self._adapter, self._tracker, self.model
        self.controls.workers.join(adapter)
        for backup in self.controls.neighbours.named("BackupAndRestore")[:1]:
            place = self._callbacks.index
            has_begun = adapter in self._callbacks and place(backup) < place(adapter)
            self._backups = Backups(self._library, backup, tracker, self.controls)
            self._backups.restore(adapter.undo, has_begun)
        step = tracker.step or self.controls.optimizers.updates()
        arguments: dict[str, Any] = {"epochs": self._epochs, "steps_per_epoch": self._size}
        with suppress(Exception):  # a schedule of the user's need not have a config
            arguments["optimizer"] = model.optimizer.get_config()
            arguments["optimizer"]["name"] = type(model.optimizer).__name__  # not "adam_1"
        adapter.offer_config(arguments, may_have_drifted=step > 0)
        self._drop_earlier_total()
        self._call = call = Call(tracker, self._epochs)
        is_placed = adapter.begin_training(
            model,
            step=step,
            total_steps=self._steps_in(self._epochs),
            controls=self.controls,
        )
        self._is_resumed = is_placed and not call.is_new
        self._is_in_epoch = self._is_resumed and tracker.batch > 0
        self._to_skip = adapter.batches_done(self._size)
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
            if steps_ahead and self._size is not None:
                tracker.total_steps = steps_ahead + (self._steps_in(self._epochs) or 0)
            internals.start_at_epoch(self._library, adapter.undo, model, first)
        if self._listed is not None:
            wrap(adapter.undo, self._listed, "on_epoch_begin", self._around_epoch_begin)
            wrap(adapter.undo, self._listed, "on_train_batch_end", self._after_batch)
            wrap(adapter.undo, self._listed, "on_epoch_end", self._after_all_callbacks)
        is_timed = any(
            isinstance(one, Monitor) and one.clock for one in Dispatcher.of(tracker).callbacks
        )
        for saver in self.controls.neighbours.named("ModelCheckpoint") if is_timed else ():
            internals.intercept_saves(self._library, adapter.undo, saver, self._stop_the_clock)
        if self._listed is not None and self._to_skip:
            wrap(adapter.undo, self._listed, "on_train_batch_begin", self._before_batch)

    def _drop_earlier_total(self) -> None:
        """That of the ``fit`` before, which data of unknown length would not replace."""
        tracker, earlier = self._tracker, _EarlierFit.of(self._tracker)
        if tracker.total_steps == earlier.total_steps:
            tracker.total_steps = None
        earlier.total_steps = None
        if self._size is not None:
            self._adapter.undo.callback(
                lambda: setattr(earlier, "total_steps", tracker.total_steps)
            )

    def _stop_the_clock(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        self._tracker.flush()  # so that the time it takes counts for no step
        return save(*args, **kwargs)

    def _steps_in(self, epochs: int) -> int | None:
        per_step = self.controls.micro_batches.per_step
        return None if self._size is None else int(self._size * epochs // per_step)

    # Epochs

    def _around_epoch_begin(self, original: Any, *args: Any, **kwargs: Any) -> None:
        controls = self.controls
        if self._has_begun or not self._is_resumed:
            original(*args, **kwargs)
            return
        controls.neighbours.take_up_loaded(self._adapter.undo)
        is_unbuilt = internals.has_unbuilt_metrics(self._library, self.model)
        self._builds_metrics = is_unbuilt and self._to_skip == self._size
        if not self._builds_metrics:
            self._take_up_metrics()
        rates = controls.learning_rates()
        original(*args, **kwargs)
        if self._is_in_epoch and controls.neighbours.named("LearningRateScheduler"):
            controls.set_learning_rates(rates)  # they have this epoch's change already

    def _take_up_metrics(self) -> None:
        is_whole = self._to_skip == self._size
        self._logs_of_skipped = self.controls.take_up_metrics(self._to_skip > 0, is_whole)

    def begin_epoch(self, epoch: int) -> None:
        if not self._has_begun and self._is_resumed:
            self._bring_data_to(epoch)
        elif not self._has_begun:  # only now is initial_epoch known
            self._move_to_epoch(epoch)
        self._has_begun, self._batches = True, 0
        self.controls.is_validated = False
        self._tracker.begin_epoch()
        self._adapter.before_pass(skipping=self._to_skip > 0)

    def _bring_data_to(self, epoch: int) -> None:
        random_state = self.controls.rank_state()
        data.pass_over_epochs(self._library, max(0, epoch - self._first_epoch), self.model)
        self.controls.load_rank_state(random_state)

    def _move_to_epoch(self, epoch: int) -> None:
        tracker = self._tracker
        step = tracker.step
        self.controls.micro_batches.follow_optimizer()
        if epoch and epoch != tracker.epoch:  # another callback may have restored the optimizer
            step = self._steps_in(epoch) or self.controls.optimizers.updates() or step
        left = self._steps_in(self._epochs - epoch)
        tracker.begin("train", step=step, epoch=epoch or None, total_steps=left and step + left)
        tracker.end()
        self._call.note_lead(step - (self._steps_in(epoch) or 0), tracker.epoch - epoch)

    def end_epoch(self) -> None:
        self._to_skip = 0
        if not self.model.stop_training or (self._size and self._batches >= self._size):
            self._tracker.end_epoch()
            self._has_moved = True
        self._pass_on_stop()

    # Batches. No callback hears of those that a resume passes over.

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
            self._take_up_metrics()
        self._batches += size
        self._has_skipped = True
        if self._to_skip < min(self._batches, self._size or 0):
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
        """Return how many steps these batches complete, and their losses."""
        self._batches += count
        if self.controls.micro_batches.per_step > 1:
            count, losses = self.controls.micro_batches.join(count, losses)
        self._adapter.set_batch(self._batches, with_next_record=count > 0)
        self._has_moved |= count > 0
        return count, losses

    def after_record(self) -> None:
        if self._listed is None:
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
        try:
            original(*args, **kwargs)
            if self._rolls_back and self._batches == self._size:
                self._tracker.flush()  # so that Keras validates and saves the restored weights
            if self._backups is not None:
                self._backups.save_if_due()
            if self._has_moved:
                self._has_moved = False
                self._adapter.safe_point()
        except BaseException as error:
            self._adapter.end_phases(error)
            raise
        self._pass_on_stop()

    def _pass_on_stop(self) -> None:
        if self._tracker.stop_reason is not None:
            self.model.stop_training = True
