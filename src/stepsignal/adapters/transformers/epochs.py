"""Begins each of the Trainer's epochs, and the first after a resume where the snapshot left it."""

from __future__ import annotations

import math
from contextlib import ExitStack, suppress
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.torch_trainers import warn_of_stream
from stepsignal.adapters.transformers import internals


class Epochs:
    """For transformers 5, which runs each in a method that can pass over batches."""

    def __init__(self, adapter: Adapter, trainer: Any, loader: Any) -> None:
        self._adapter, self._trainer, self._loader = adapter, trainer, loader
        self._per_step = trainer.args.gradient_accumulation_steps
        #: In steps, or None for a stream.
        self.size: int | None = None
        #: From a `Resume` until its epoch begins.
        self.is_resuming = False
        with suppress(TypeError):
            self.size = max(1, math.ceil(len(loader) / self._per_step))

    def follow(self, resumed: bool) -> None:
        """Training has begun. Move the trainer to where a `Resume` has put the tracker."""
        adapter, tracker, state = self._adapter, self._adapter.tracker, self._trainer.state
        self.is_resuming = resumed
        self._first_epoch = state.global_step // self.size if self.size else 0  # by its own count
        adapter.batches_done(self.size)
        if resumed:
            state.global_step, state.epoch = tracker.step, float(tracker.epoch)
            internals.move_counters(self._trainer, state.global_step)
            if not self._is_over():
                warn_of_stream(tracker, self._loader)
        elif self.size:
            adapter.set_batch(state.global_step % self.size, with_next_record=False)
        self._attach()

    def _attach(self) -> None:
        wrap(self._adapter.undo, self._trainer, internals.RUN_EPOCH, self._run_epoch)

    def _is_done(self) -> bool:
        """Whether only what follows this epoch's batches is left."""
        return self._adapter.tracker.batch == self.size

    def _is_over(self) -> bool:
        tracker = self._adapter.tracker
        is_at_total = tracker.step >= self._trainer.state.max_steps
        return tracker.stop_requested or (is_at_total and not self._is_done())

    def _begin(self) -> None:
        """Random state is rewound for the order, unless no batch is to be passed over."""
        if self.is_resuming and self._first_epoch > self._adapter.tracker.epoch:
            raise ValueError("resume_from_checkpoint is ahead of Resume's snapshot; use one")
        skipping = self.is_resuming and self._adapter.tracker.batch > 0 and not self._is_done()
        if self.is_resuming and not skipping:
            self._adapter.after_skipping()
        self.is_resuming = False
        self._adapter.tracker.begin_epoch()
        self._adapter.before_pass(skipping)

    def _run_epoch(self, original: Any, **arguments: Any) -> None:
        adapter, tracker, trainer = self._adapter, self._adapter.tracker, self._trainer
        if self.is_resuming and self._is_over():
            trainer.control.should_training_stop = True
            return
        if self.is_resuming and arguments["epoch"] < tracker.epoch:
            return
        try:
            with ExitStack() as undo:
                if self.is_resuming:  # as after a checkpoint, whose random state we bring
                    load = internals.LOAD_RANDOM_STATE
                    replace(undo, trainer, load, lambda path: adapter.after_skipping())
                    position = tracker.epoch, tracker.batch * self._per_step
                    arguments.update(internals.inside_epoch(trainer.args.output_dir, *position))
                self._begin()
                original(**arguments)
        except BaseException as error:  # the Trainer tells its callbacks nothing of one
            adapter.end_phases(error)
            raise
