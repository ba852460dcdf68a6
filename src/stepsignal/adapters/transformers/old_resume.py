"""Follows the epochs of transformers 4, whose loop counts in local variables that cannot be set.

After a resume that loop still starts from its own first epoch. It is given the batches of the
tracker's epoch instead, and the epoch in its state is corrected.
"""

from __future__ import annotations

import logging
from contextlib import ExitStack
from itertools import islice
from typing import Any, Iterator

import torch
from transformers import trainer as trainer_module

from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.transformers import internals
from stepsignal.adapters.transformers.resume import Epochs


class OldEpochs(Epochs):
    def _attach(self) -> None:
        undo, trainer = self._adapter.undo, self._trainer
        self._was_resumed = self.is_resuming
        #: It undoes the patches that last only for the resumed epoch.
        self._resumed_epoch = undo.enter_context(ExitStack())
        self._remaining_batches: Iterator[Any] | None = None
        self._padding = 0
        wrap(undo, trainer.callback_handler, "call_event", self._event)

    def _event(
        self, original: Any, event: str, args: Any, state: Any, control: Any, **parts: Any
    ) -> Any:
        """Pass an event to the callbacks, and begin the tracker's epoch when the loop's begins."""
        if self.is_resuming and event.startswith("on_epoch") and self._is_training_over():
            if event == "on_epoch_begin":
                self._substitute_batches(iter(()))
            control.should_training_stop = True
            return control
        if self._was_resumed:
            self._correct_position(event, state, control)
        control = original(event, args, state, control, **parts)
        if event == "on_epoch_begin" and self._was_resumed:
            self._begin_after_resume()
        elif event == "on_epoch_begin":
            self._begin()
        return control

    def _correct_position(self, event: str, state: Any, control: Any) -> None:
        """Base the Trainer's epoch, and its decision to stop, on the tracker's position."""
        tracker = self._adapter.tracker
        if event == "on_step_end":
            total = len(self._loader) if self.size else state.max_steps * self._batches_per_step
            state.epoch = tracker.epoch + min(
                1, (tracker.batch + 1) * self._batches_per_step / total
            )
        elif event == "on_epoch_end":
            self._resumed_epoch.close()
            if self._had_no_batch:  # the loop mistakes an empty epoch for the end of the data
                control.should_training_stop = state.global_step >= state.max_steps
            if tracker.epoch + 1 >= state.num_train_epochs:
                control.should_training_stop = True

    def _begin_after_resume(self) -> None:
        """Begin an epoch of a resumed run. The first one gets only the batches that are left."""
        tracker, loader = self._adapter.tracker, self._loader
        is_first = self.is_resuming
        self._had_no_batch = is_first
        self._begin()
        _set_epoch(loader, tracker.epoch)
        if is_first:
            done = tracker.batch * self._batches_per_step
            remaining = trainer_module.skip_first_batches(loader, done) if done else loader
            _set_epoch(remaining, tracker.epoch)
            left = max(0, len(loader) - done) if self.size else None
            self._substitute_batches(iter(()) if left == 0 else islice(remaining, left))

    def _substitute_batches(self, batches: Iterator[Any]) -> None:
        """Give the loop these batches in place of its own, for the resumed epoch.

        Also turn off what it does after one of its own checkpoints: skipping data, and loading
        random state.
        """
        trainer, log = self._trainer, logging.getLogger("transformers.trainer")
        self._remaining_batches = batches
        self._until_first_batch = self._resumed_epoch.enter_context(ExitStack())
        replace(self._until_first_batch, trainer.args, "ignore_data_skip", True)
        replace(self._resumed_epoch, trainer, internals.LOAD_RANDOM_STATE, lambda path: None)
        wrap(self._resumed_epoch, trainer, "get_batch_samples", self._next_micro_batches)
        wrap(self._resumed_epoch, trainer, "training_step", self._skip_padding)
        log.addFilter(_is_not_about_batches)
        self._resumed_epoch.callback(log.removeFilter, _is_not_about_batches)

    def _next_micro_batches(
        self, original: Any, own_batches: Any, count: int, device: Any
    ) -> tuple[Any, Any]:
        """Return the next step's micro-batches, taken from the substituted batches.

        The loop would not recognize an epoch's last, short group, so that group is padded in front.
        """
        self._until_first_batch.close()
        samples, items = original(self._remaining_batches, self._batches_per_step, device)
        self._adapter.after_skipping()
        if samples:
            self._had_no_batch, self._group_size = False, len(samples)
            self._padding = self._batches_per_step - len(samples) if self.size else 0
        return samples[:1] * self._padding + samples, items

    def _skip_padding(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run ``training_step``, or return a zero loss if the micro-batch is padding."""
        self._trainer.current_gradient_accumulation_steps = self._group_size
        if not self._padding:
            return original(*args, **kwargs)
        self._padding -= 1
        return torch.zeros((), device=self._trainer.args.device)


def _set_epoch(loader: Any, epoch: int) -> None:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)


def _is_not_about_batches(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(internals.NO_BATCH)
