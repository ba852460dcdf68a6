"""Turns a Chainer trainer's iterations into the tracker's steps.

An iteration's row is recorded when this extension has its turn. Its evaluation, the end of its
epoch and its safe point wait until all extensions have run, and any swapped weights are back.
"""

from __future__ import annotations

import json
import sys
from typing import Any, Callable

import chainer
import numpy as np

from stepsignal.actions.stored import SnapshotManager
from stepsignal.adapters.base import Adapter
from stepsignal.adapters.chainer import position
from stepsignal.adapters.chainer.controls import checked_controls
from stepsignal.adapters.chainer.evaluations import Evaluations
from stepsignal.adapters.chainer.observations import Batches
from stepsignal.adapters.chainer.resume import follow_resume
from stepsignal.adapters.chainer.saving import TRACKER_KEY, TrainerFile
from stepsignal.adapters.hooking import replace
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import actions_needing
from stepsignal.layers.attached import Attached
from stepsignal.support.errors import attempt, raise_first


class _WatchedTrigger:
    """Stands in for the stop trigger, which is the one thing that runs between two iterations."""

    def __init__(self, original: Any, decide: Callable[[Any], bool]) -> None:
        self.original, self._decide = original, decide

    def __call__(self, trainer: Any) -> bool:
        return self._decide(trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class TrackerExtension(Adapter, chainer.training.Extension):
    """Records each iteration's observation. The tracker's state travels in Chainer's snapshots.

    The step is the updater's iteration. A further evaluator's ``test/main/x`` is reported as
    ``eval/test/x``. Evaluations are reported after all of the iteration's extensions have run, so
    those should read the score from ``trainer.observation``. If the updater drops a batch without
    advancing, call ``tracker.discard()``. If it computes a batch's loss twice, run the second pass
    in ``chainer.report_scope({})``. If an evaluator scores a separate copy of the model, a best
    snapshot's model is still the trained one.

    A save waits until no gradients are pending. If each micro-batch is an iteration, that can be
    told only for Chainer's own optimizers.

    A trigger, extension, updater or iterator needs no ``serialize``. A snapshot then has the
    numbers, text, arrays and containers that have changed in its attributes and closures. The
    snapshot lacks global variables, the insides of other libraries' objects, and objects that were
    made during training, such as a new loader. Make those again in a ``serialize`` method. Give
    that method to a part with large arrays too, or the loop waits while they are checksummed.

    `Decay` reaches any hyperparameter that no ``...Shift`` extension sets, and Adam's "lr" is its
    ``alpha``. Optimizers go by the updater's names. In a branch, each shift is first called as
    often as it would have been in the parent's iterations.
    """

    # It runs after evaluators and reports, and before snapshots.
    priority = -50
    #: If one of Chainer's snapshots has been loaded, what it holds of an unreported evaluation.
    _unreported: dict[str, Any] | None = None

    @staticmethod
    def trigger(trainer: Any) -> bool:
        """Fire at every iteration. An interval trigger has state that a snapshot might lack."""
        return True

    def initialize(self, trainer: Any) -> None:
        self.undo.close()  # Chainer finalizes nothing if it fails before its loop
        self._trainer, self._loop = trainer, TrainerLoop(self)
        self._evaluations = Evaluations(self, trainer)
        self._file = TrainerFile(trainer, self._loop)
        if actions_needing(self.tracker, "save", "load"):
            self._file.attributes.note_start()
        self._stop_trigger, self._was_called = trainer.stop_trigger, False
        watched = _WatchedTrigger(trainer.stop_trigger, self._between_iterations)
        replace(self.undo, trainer, "stop_trigger", watched)

    def _between_iterations(self, trainer: Any) -> bool:
        """Finish the previous iteration and begin the next. Return True if training must stop."""
        tracker, loop, file = self.tracker, self._loop, self._file
        if not self.is_running:  # `initialize` is too early: a snapshot may autoload after it
            self._begin(trainer)
        elif not self._was_called:
            raise ValueError(
                f"TrackerExtension missed iteration {trainer.updater.iteration}; "
                "extend the trainer with it without a trigger"
            )
        self._was_called = False
        epochs = getattr(trainer.updater, "epoch", 0)
        if self._evaluations.is_pending or tracker.epoch < epochs:
            loop.at_rest(is_safe_point=False)
            self._evaluations.record()
            while tracker.epoch < epochs:
                if not loop.is_accumulating:
                    tracker.total_steps = position.total_steps(trainer, tracker.total_steps)
                loop.end_epoch()
        loop.at_rest(is_safe_point=not loop.is_accumulating and self._has_updated())
        if not (file.has_stopped or tracker.stop_requested):
            file.has_stopped = self._stop_trigger(trainer)
        if file.has_stopped or tracker.stop_requested:
            self.end_phase()  # another extension's failure could keep `finalize` from running
            return True
        if not loop.is_in_epoch:
            loop.begin_epoch()
            file.note_pass(self)
        loop.begin_batch()
        return False

    def _begin(self, trainer: Any) -> None:
        """Begin training, at the position of the trainer or of a `Resume`."""
        tracker, updater = self.tracker, trainer.updater
        controls = checked_controls(tracker, trainer, self._file)
        beside = [] if Attached.of(tracker).own_controls is None else [self._file]
        # The trainer's copy gets the limit that each save sets for the controls' copy.
        run_buffers = SnapshotManager.of(tracker).buffers
        self._file.buffers.limit = lambda held: run_buffers.limit(held)
        self.undo.callback(self._file.buffers.release)
        unreported, self._unreported = self._unreported, None
        # Chainer's snapshots are saved before the tracker ends their epoch.
        is_epoch_loaded = unreported is not None and tracker.step == updater.iteration
        self._given_total = tracker.total_steps
        self.offer_config(position.arguments_of(updater), may_have_drifted=updater.iteration > 0)
        is_resumed = self.begin_training(
            trainer,
            trainer_states=[*beside, self._evaluations.weights],
            controls=controls,
            step=updater.iteration,
            epoch=None if is_epoch_loaded else getattr(updater, "epoch", 0),
            total_steps=position.total_steps(trainer, None),
        )
        if hasattr(updater, "epoch_detail"):
            self.count_epochs_with(lambda: updater.epoch_detail)
        self._batches = Batches(self, trainer, self._evaluations.names)
        if is_resumed:  # an evaluation before training scored the weights that are now replaced
            self._evaluations.load({})
            follow_resume(self, trainer, self._file)
            tracker.total_steps = position.total_steps(trainer, self._given_total)
        elif updater.iteration:
            self._evaluations.load(unreported or {})
        else:  # evaluators with call_before_training may have run
            self._evaluations.take_results(trainer.observation)
        self._has_updated = position.update_watcher(updater)

    def __call__(self, trainer: Any) -> None:
        if not self.is_running:  # it is not yet running under call_before_training
            return
        tracker, self._was_called = self.tracker, True
        steps = trainer.updater.iteration - tracker.step
        if steps < 0:
            raise RuntimeError(
                f"the updater went back from iteration {tracker.step} to "
                f"{trainer.updater.iteration}; load only the model during training"
            )
        if self._batches.is_first_update:  # it shows whether an update is one batch
            tracker.total_steps = position.total_steps(trainer, self._given_total)
        self._batches.end(self._loop, self._evaluations.take_results(trainer.observation), steps)

    def on_error(self, trainer: Any, exc: BaseException, tb: object) -> None:
        self._close(exc)

    def finalize(self) -> None:
        with self.undo:
            self._close(sys.exc_info()[1])  # after Ctrl-C, Chainer calls this but not `on_error`

    def _close(self, error: BaseException | None) -> None:
        """Record what an error has kept from being recorded, and end all phases."""
        errors: list[BaseException] = []
        if self.is_running and self._trainer.updater.iteration == self.tracker.step + 1:
            attempt(errors, self, self._trainer)  # an extension before this one failed
        if self.is_running and self._evaluations.is_pending:
            attempt(errors, self._evaluations.record, False)
        attempt(errors, self.end_phases, error)
        raise_first(errors, unless=error)

    def serialize(self, serializer: Any) -> None:
        if isinstance(serializer, chainer.serializer.Serializer):
            unreported = self._evaluations.save(serializer) if self.is_running else {}
            text = json.dumps({**self.tracker.state_dict(), "unreported": unreported})
            serializer(TRACKER_KEY, np.frombuffer(text.encode(), np.uint8))
            return
        try:
            saved = serializer(TRACKER_KEY, None)
        except KeyError:  # made without this extension; the position comes from the updater
            return
        if saved is not None:
            state = json.loads(np.asarray(saved).tobytes())
            self._unreported = unreported = state.pop("unreported", {})
            scored = unreported.get("scored", ())
            unreported["scored"] = {name: serializer["scored"](name, None) for name in scored}
            self.tracker.load_state_dict(state)
