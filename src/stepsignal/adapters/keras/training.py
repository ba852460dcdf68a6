"""Records one ``fit``, and knows when its other callbacks have finished with the model."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import leave_untimed
from stepsignal.adapters.calls import Call
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.keras import backups, evaluations, internals, resume
from stepsignal.adapters.keras.controls import controls_of
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.scored import ScoredModel
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import actions_needing, refuse_actions
from stepsignal.layers.data import DataPosition
from stepsignal.rows.timing import Stopwatch
from stepsignal.support.part import LazyPart


class _EarlierFit(LazyPart):
    """What a tracker remembers of its previous call of ``fit``."""

    #: The total that the adapter worked out for that call, if the length of its data was known.
    total_steps: int | None = None


class Training:
    """One call of ``fit``. ``callback_list`` is None if our callback is called by hand."""

    def __init__(self, adapter: Any, functions: Any, callback_list: Any) -> None:
        self._adapter, self._functions, self.callback_list = adapter, functions, callback_list
        self._model, self._loop = adapter.model, TrainerLoop(adapter)
        self._controls = controls_of(self._model, getattr(callback_list, "callbacks", ()))
        self._epochs: int = adapter.params["epochs"]
        #: The batches in an epoch, if that is known, and those of this epoch so far.
        self._size: int | None = adapter.params.get("steps")
        self._done = 0
        #: What decides where the first epoch begins. Each is dropped once it has done that.
        self._resumption: resume.Resumption | None = None
        self._fresh_call: Call | None = None
        self._validation: evaluations.Evaluation | None = None
        #: Whether a step has ended since the last safe point.
        self._has_stepped = False

    def begin(self) -> None:
        """Begin the tracker's training, follow a resume, and wrap the hooks of Keras's list."""
        adapter, model, controls = self._adapter, self._model, self._controls
        tracker, epochs = adapter.tracker, self._epochs
        library = Library(model)
        self._functions.check_training(library, model)
        if actions_needing(tracker, "load"):
            lack = internals.lack(library, internals.needs_of_resume(library, model))
            refuse_actions(tracker, lack, "load")
        controls.workers.join(adapter)
        of_keras = controls.neighbours.named("BackupAndRestore")[:1]
        self._backups = [backups.Backups(adapter, controls, backup) for backup in of_keras]
        step = tracker.step or controls.optimizers.updates()
        arguments: dict[str, Any] = {"epochs": epochs, "steps_per_epoch": self._size}
        with suppress(Exception):  # a schedule of the user's need not have a config
            arguments["optimizer"] = model.optimizer.get_config()
            arguments["optimizer"]["name"] = type(model.optimizer).__name__  # not "adam_1"
        adapter.offer_config(arguments, may_have_drifted=step > 0)
        self._drop_earlier_total()
        call, total = Call(tracker, epochs), self._steps_in(epochs)
        states = [ScoredModel(model), controls.neighbours]
        is_resumed = adapter.begin_training(
            model, step=step, total_steps=total, controls=controls, trainer_states=states
        )
        if is_resumed and not call.is_new:
            self._resumption = resume.Resumption(adapter, model, controls, self._loop, self._size)
            self._resumption.move_fit(call, epochs, total, self.callback_list)
        else:
            self._fresh_call = call
            DataPosition.of(tracker).set_pass_size(self._size)
        controls.micro_batches.warn_of_skips()
        self._follow_other_callbacks()
        self._functions.tap(model, "train", self._run)

    def _follow_other_callbacks(self) -> None:
        adapter = self._adapter
        if self.callback_list is not None:
            wrap(adapter.undo, self.callback_list, "on_train_batch_end", self._around_batch_end)
            wrap(adapter.undo, self.callback_list, "on_epoch_end", self.around_epoch_end)
        for saver in self._controls.neighbours.named("ModelCheckpoint"):
            hook = "on_epoch_end" if saver.save_freq == "epoch" else "on_train_batch_end"
            is_timed = Stopwatch.find(adapter.tracker) is not None
            if is_timed and saver.save_freq != "epoch" and hasattr(saver, "_save_model"):
                wrap(adapter.undo, saver, "_save_model", self._flush_and_save)
            else:  # on a device, a window that a long save interrupts then gets no speed
                leave_untimed(adapter, saver, hook)
        # The validation data is remembered only when the fit ends, because the fit's own
        # evaluations receive that data wrapped in other objects.
        given = getattr(internals.running(Library(self._model), "fit"), "validation_data", None)
        pair = given[:2] if isinstance(given, (tuple, list)) else [given]
        adapter.undo.callback(validation_data.remember, adapter.tracker, evaluations.parts_of(pair))

    def _flush_and_save(self, save: Any, *args: Any, **kwargs: Any) -> Any:
        self._adapter.tracker.flush()  # so that the time of the save counts towards no step
        return save(*args, **kwargs)

    def _drop_earlier_total(self) -> None:
        """Clear the previous ``fit``'s total, which data of unknown length would not replace."""
        tracker, undo = self._adapter.tracker, self._adapter.undo
        earlier = _EarlierFit.of(tracker)
        if tracker.total_steps == earlier.total_steps:
            tracker.total_steps = None
        earlier.total_steps = None
        if self._size is not None:
            undo.callback(lambda: setattr(earlier, "total_steps", tracker.total_steps))

    def _steps_in(self, epochs: int) -> int | None:
        per_step = self._controls.micro_batches.per_step
        return None if self._size is None else int(self._size * epochs // per_step)

    def begin_epoch(self, epoch: int) -> None:
        if self._fresh_call is not None:  # only now is initial_epoch known
            self._move_to_epoch(epoch, self._fresh_call)
        if self._resumption is not None:
            self._resumption.bring_data_to(epoch)
        self._done, self._fresh_call = 0, None
        self._controls.means.are_of_training = True
        self._loop.begin_epoch()
        self._adapter.before_pass(bool(self._resumption and self._resumption.to_skip))

    def _move_to_epoch(self, epoch: int, call: Call) -> None:
        """Set the tracker's position for a ``fit`` that starts at ``epoch`` without a resume."""
        tracker, step = self._adapter.tracker, self._adapter.tracker.step
        self._controls.micro_batches.follow_optimizer()
        if epoch and epoch != tracker.epoch:  # another callback may have restored the optimizer
            step = self._steps_in(epoch) or self._controls.optimizers.updates() or step
        left = self._steps_in(self._epochs - epoch)
        total_steps = step + left if left else left  # None if the data's length is unknown
        tracker.begin("train", step=step, epoch=epoch or None, total_steps=total_steps)
        tracker.end()
        self._adapter.set_batch(0, with_next_record=False)  # the last fit may have been cut short
        call.note_lead(step - (self._steps_in(epoch) or 0), tracker.epoch - epoch)

    def begin_batch(self) -> None:
        if self._resumption is None or not self._resumption.is_skipping:
            self._functions.tap(self._model, "train", self._run)
            if self._controls.means.have_undone_batches:
                self._controls.means.reset_non_finite()
            self._loop.begin_batch()

    def _run(self, tap: Any, *args: Any) -> Any:
        """Run one call of the training function, and record the steps that it completes."""
        if self._resumption is not None and self._resumption.is_skipping:
            result, self._done = self._resumption.skip(*args), self._resumption.skipped
            return result
        result, logs, steps, losses = tap.run(*args)
        self._done += steps
        if self._controls.micro_batches.per_step > 1:
            steps, losses = self._controls.micro_batches.join(steps, losses)
        self._adapter.set_batch(self._done, with_next_record=steps > 0)
        self._has_stepped |= steps > 0
        self._loop.leave_rest()
        if steps > 1 and losses is not None:
            self._adapter.tracker.record_loop(steps, {"loss": losses})
        elif steps:
            self._loop.end_batch(self._functions.values_of(logs, losses), steps)
        if self.callback_list is None:
            self._around_batch_end(lambda: None)
        return result

    def _around_batch_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
            if self._done == self._size and actions_needing(self._adapter.tracker, "roll_back"):
                self._loop.at_rest(is_safe_point=False)
                self._loop.flush_and_roll_back()  # so that Keras validates the restored weights
            self._rest(self._has_stepped)
        except BaseException as error:
            self._adapter.end_phases(error)
            raise

    def takes(self, evaluation: evaluations.Evaluation) -> bool:
        """Note an evaluation, and return whether it is the validation that ends this epoch."""
        self._controls.means.are_of_training = False
        is_in_fit = internals.running(Library(self._model), "fit") is not None
        if not (is_in_fit and evaluation.callback_list is self.callback_list):
            return False
        self._validation = evaluation
        self._loop.leave_rest()
        return True

    def around_epoch_end(self, original: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
        """Call every callback's ``on_epoch_end``. Then report the validation, and end the epoch."""
        loop, tracker = self._loop, self._adapter.tracker
        is_whole = bool(self._size and self._done >= self._size) or not self._model.stop_training
        validation, self._validation, self._resumption = self._validation, None, None
        try:
            loop.leave_rest()
            original(epoch, *args, **kwargs)
            with self._controls.neighbours.swapped_back(tracker, epoch):
                with resume.ending_epoch(tracker, is_whole):
                    if validation is not None:
                        validation.report()
                    loop.at_rest(is_safe_point=False)
                    loop.end_epoch(is_whole)
                self._rest(is_whole)
        except BaseException as error:
            self._adapter.end_phases(error)
            raise

    def _rest(self, is_safe_point: bool) -> None:
        """Let the actions that have waited act, make a backup that is due, and pass on a stop."""
        self._has_stepped = False
        for backup in self._backups:
            backup.save_if_due(self._loop)
        self._loop.at_rest(is_safe_point)
        if self._adapter.tracker.stop_reason is not None:
            self._model.stop_training = True
