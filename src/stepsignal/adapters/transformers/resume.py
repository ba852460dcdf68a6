"""Notes the random state for each epoch's order, and continues a resumed epoch where it was."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import actions_needing, refuse_actions
from stepsignal.adapters.torch_trainers import warn_of_stream
from stepsignal.adapters.transformers import internals


class Epochs:
    """The epochs of transformers 5, which runs each in a method that can skip batches."""

    def __init__(
        self, adapter: Adapter, trainer: Any, loop: TrainerLoop, loader: Any, size: int | None
    ) -> None:
        self._adapter, self._trainer, self._loop, self._loader = adapter, trainer, loop, loader
        self._batches_per_step = trainer.args.gradient_accumulation_steps
        #: The number of steps in an epoch, or None if the data has no length.
        self.size = size
        #: True from a `Resume` until the resumed epoch begins.
        self.is_resuming = False
        self._is_needed = bool(actions_needing(adapter.tracker, "save", "load"))
        if self._is_needed:
            refuse_actions(adapter.tracker, internals.lack_for_resuming(trainer), "load")
            if internals.HAS_EPOCH_METHOD:
                lack = internals.lack_in(trainer, internals.RUN_EPOCH)
                refuse_actions(adapter.tracker, lack, "save")

    def follow(self, is_resumed: bool) -> None:
        """Move the trainer to where a `Resume` has put the tracker. Call it as training begins."""
        tracker, state = self._adapter.tracker, self._trainer.state
        self.is_resuming = is_resumed
        self._until_first_epoch = self._adapter.undo.enter_context(ExitStack())
        if is_resumed:
            # The epoch at which the Trainer would start by itself, after its own checkpoint.
            self._first_epoch = state.global_step // self.size if self.size else 0
            state.global_step, state.epoch = tracker.step, float(tracker.epoch)
            internals.move_counters(self._trainer, state.global_step)
            # The run has had that evaluation before it was saved.
            replace(self._until_first_epoch, self._trainer.args, "eval_on_start", False)
            if not self._is_training_over():
                warn_of_stream(tracker, self._loader)
        if self._is_needed:
            self._attach()

    def _attach(self) -> None:
        wrap(self._adapter.undo, self._trainer, internals.RUN_EPOCH, self._run_epoch)

    def _has_done_all_batches(self) -> bool:
        """Return True if the epoch's batches are all done, so that only its end is left."""
        return self._adapter.tracker.batch == self.size

    def _is_training_over(self) -> bool:
        tracker = self._adapter.tracker
        is_at_total = tracker.step >= self._trainer.state.max_steps
        return tracker.stop_requested or (is_at_total and not self._has_done_all_batches())

    def _begin(self) -> None:
        """Begin an epoch. If batches must be skipped, rewind the random state for its order."""
        if self.is_resuming and self._first_epoch > self._adapter.tracker.epoch:
            raise ValueError("resume_from_checkpoint is ahead of Resume's snapshot; use one")
        self._until_first_epoch.close()
        is_in_mid_epoch = self._adapter.tracker.batch > 0 and not self._has_done_all_batches()
        skipping = self.is_resuming and is_in_mid_epoch
        if self.is_resuming and not skipping:
            self._adapter.after_skipping()
        self.is_resuming = False
        self._loop.begin_epoch()
        self._adapter.before_pass(skipping)

    def _run_epoch(self, original: Any, **arguments: Any) -> None:
        """Run one of the Trainer's epochs. After a resume, skip the work that is already done."""
        adapter, tracker, trainer = self._adapter, self._adapter.tracker, self._trainer
        if self.is_resuming and self._is_training_over():
            trainer.control.should_training_stop = True
            return
        if self.is_resuming and arguments["epoch"] < tracker.epoch:
            return
        with ExitStack() as undo:
            if self.is_resuming:
                # Act as if the Trainer had loaded a checkpoint, but supply the random state.
                load = internals.LOAD_RANDOM_STATE
                replace(undo, trainer, load, lambda path: adapter.after_skipping())
                position = tracker.epoch, tracker.batch * self._batches_per_step
                arguments.update(internals.mid_epoch_arguments(trainer.args.output_dir, *position))
            self._begin()
            original(**arguments)
