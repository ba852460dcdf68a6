"""Epochs under transformers 4, whose loop counts in local variables that nothing can move.

After a resume that loop still starts from its own first epoch. It is given the batches of the
tracker's epoch instead, and its state is told the difference.
"""

from __future__ import annotations

import logging
from contextlib import ExitStack
from functools import partial, wraps
from itertools import islice
from typing import Any, Iterator

import torch
from transformers import trainer as trainer_module

from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.transformers import internals
from stepsignal.adapters.transformers.epochs import Epochs


class OldEpochs(Epochs):
    def _attach(self) -> None:
        undo, trainer = self._adapter.undo, self._trainer
        self._is_moved = self.is_resuming
        self._first = undo.enter_context(ExitStack())  # what lasts for the resumed epoch
        self._rest: Iterator[Any] | None = None
        self._depth = self._padding = 0
        wrap(undo, trainer.callback_handler, "call_event", self._event)
        # No one method holds an epoch, so an error is caught in each that the loop calls.
        for owner, name in (
            (trainer, "get_batch_samples"),
            (trainer, "training_step"),
            (trainer, internals.AFTER_CALLBACKS),
            (trainer, internals.EVALUATE),
            (trainer.callback_handler, "call_event"),
            (trainer.accelerator, "clip_grad_norm_"),
            (trainer.optimizer, "step"),
        ):
            original = getattr(owner, name)  # a scheduler looks for its mark on `step`
            replace(undo, owner, name, wraps(original)(partial(self._end_on_error, original)))

    def _end_on_error(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            if self._depth == 1:  # or else the code in between may yet catch it
                self._adapter.end_phases(error)
            raise
        finally:
            self._depth -= 1

    def _event(
        self, original: Any, event: str, args: Any, state: Any, control: Any, **parts: Any
    ) -> Any:
        if self.is_resuming and event.startswith("on_epoch") and self._is_over():
            if event == "on_epoch_begin":
                self._stand_in(iter(()))
            control.should_training_stop = True
            return control
        if self._is_moved:
            self._correct(event, state, control)
        control = original(event, args, state, control, **parts)
        if event == "on_epoch_begin" and self._is_moved:
            self._begin_moved()
        elif event == "on_epoch_begin":
            self._begin()
        return control

    def _correct(self, event: str, state: Any, control: Any) -> None:
        tracker = self._adapter.tracker
        if event == "on_step_end":
            total = len(self._loader) if self.size else state.max_steps * self._per_step
            state.epoch = tracker.epoch + min(1, (tracker.batch + 1) * self._per_step / total)
        elif event == "on_epoch_end":
            self._first.close()
            if self._had_no_batch:  # which the loop takes for the end of the data
                control.should_training_stop = state.global_step >= state.max_steps
            if tracker.epoch + 1 >= state.num_train_epochs:
                control.should_training_stop = True

    def _begin_moved(self) -> None:
        tracker, loader, is_first = self._adapter.tracker, self._loader, self.is_resuming
        self._had_no_batch = is_first
        self._begin()
        _set_epoch(loader, tracker.epoch)
        if is_first:
            done = tracker.batch * self._per_step
            rest = trainer_module.skip_first_batches(loader, done) if done else loader
            _set_epoch(rest, tracker.epoch)
            left = max(0, len(loader) - done) if self.size else None
            self._stand_in(iter(()) if left == 0 else islice(rest, left))

    def _stand_in(self, batches: Iterator[Any]) -> None:
        """For the loop's own batches, and for what it does after one of its own checkpoints."""
        trainer, log = self._trainer, logging.getLogger("transformers.trainer")
        self._rest = batches
        self._at_start = self._first.enter_context(ExitStack())
        replace(self._at_start, trainer.args, "ignore_data_skip", True)
        replace(self._first, trainer, internals.LOAD_RANDOM_STATE, lambda path: None)
        wrap(self._first, trainer, "get_batch_samples", self._samples)
        wrap(self._first, trainer, "training_step", self._pass_over_padding)
        log.addFilter(_is_not_about_batches)
        self._first.callback(log.removeFilter, _is_not_about_batches)

    def _samples(self, original: Any, its_own: Any, count: int, device: Any) -> tuple[Any, Any]:
        """The loop would not know an epoch's last, short group as such, so that is padded."""
        self._at_start.close()
        samples, items = original(self._rest, self._per_step, device)
        self._adapter.after_skipping()
        if samples:
            self._had_no_batch, self._group_size = False, len(samples)
            self._padding = self._per_step - len(samples) if self.size else 0
        return samples[:1] * self._padding + samples, items

    def _pass_over_padding(self, original: Any, *args: Any, **kwargs: Any) -> Any:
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
