"""Records a training session."""

from __future__ import annotations

import warnings
from typing import Any

import tensorflow as tf

from stepsignal.adapters.base import Adapter, coming_step
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import refuse_actions, warn_of_lack
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.session.checkpoints import Checkpoints
from stepsignal.adapters.tensorflow.session.controls import SAVING
from stepsignal.adapters.tensorflow.session.hook_controls import HookControls
from stepsignal.adapters.tensorflow.session.neighbours import Neighbours
from stepsignal.adapters.tensorflow.session.partial_runs import PartialRuns
from stepsignal.adapters.tensorflow.session.plan import Plan, Planner
from stepsignal.adapters.tensorflow.session.recorder import Recorder
from stepsignal.adapters.tensorflow.session.restarts import LastValidation
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Progress
from stepsignal.layers.data import DataPosition
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import rolls_back_training
from stepsignal.layers.repeats import Repeats
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.weights import WeightHistory
from stepsignal.support.errors import attempt, raise_first
from stepsignal.tracker import Tracker

_MAX_RUNS_PER_STEP = 1000  # a loss scaler may skip for ever


class TrainingRecorder(Recorder, tf.compat.v1.train.CheckpointSaverListener):
    """Records steps and epochs, and listens to the session's saver to keep state beside it."""

    def __init__(
        self,
        tracker: Tracker,
        planner: Planner,
        neighbours: Neighbours,
        steps_per_epoch: int | None,
        controls_class: type[HookControls],
    ) -> None:
        super().__init__(tracker, planner, neighbours, "train")
        self._steps_per_epoch, self._controls_class = steps_per_epoch, controls_class
        self._progress = Progress.of(tracker)
        self._adapter = Adapter(tracker)
        self._loop = TrainerLoop(self._adapter)
        self._partial = PartialRuns(tracker, planner)
        self._checkpoints: Checkpoints | None = None
        self._has_stepped = self._is_step_unfinished = False
        self._check_private_names()

    def _check_private_names(self) -> None:
        """Refuse the actions that this release of TensorFlow cannot serve."""
        tracker, neighbours, saver = self.tracker, self.neighbours, self.neighbours.saver
        refuse_actions(tracker, internals.lack_for_reopening(self.planner.graph), *SAVING)
        if neighbours.of_kind(v1.train.StopAtStepHook):
            refuse_actions(tracker, internals.lack_for_last_step(), "load")
        if saver:
            lack = saver.lack_for_listening or saver.lack_for_saving
            refuse_actions(tracker, lack, "scale", *SAVING)
        if saver and saver.lack_for_listening:
            warn_of_lack(tracker, saver.lack_for_listening, "no state is kept beside checkpoints")

    def _begin(self, position: dict[str, Any]) -> None:
        tracker, neighbours, undo = self.tracker, self.neighbours, self._adapter.undo
        saver, per_epoch = neighbours.saver, self._steps_per_epoch
        if saver and not saver.lack_for_listening and self.planner.ops.follows_global_step:
            number = neighbours.number_of(tracker)
            self._checkpoints = Checkpoints(tracker, saver, self.session, number)
            self._checkpoints.load_state(position["step"])
        has_same_epochs = position.get("epoch", tracker.epoch) - tracker.epoch in (0, 1)
        is_just_resumed = Resumes.of(tracker).is_just_resumed
        if is_just_resumed and tracker.step == position.get("step") and has_same_epochs:
            position = {}  # keep the resumed position, whose epoch may have yet to end
        self._controls = self._controls_class(self.session, self.planner, self._checkpoints)
        states = [self._checkpoints] if self._checkpoints else []
        self._adapter.begin_training(
            self.session, trainer_states=states, controls=self._controls, **position
        )
        if per_epoch:
            self._adapter.count_epochs_with(lambda: tracker.step / per_epoch)
        # What a loop with no epoch left reports has been counted by the start that finished it.
        self._progress.training.steers = not EpochPlan.of(tracker).has_no_epoch_left
        self._repeats_a_session = self._is_epochs_session_done()
        if not self._repeats_a_session:
            DataPosition.of(tracker).set_pass_size(None)
        if self._checkpoints is not None:
            self._checkpoints.catch_up()
            self._checkpoints.hook.listen_first(undo, self)
        rolls_back = any(map(rolls_back_training, Dispatcher.of(tracker).callbacks))
        if rolls_back and tracker.group.size == 1:  # other ranks could not follow a flush
            for hook in neighbours.of_kind(v1.train.NanTensorHook):
                wrap(undo, hook, "after_run", self._check_for_nan)

    def _check_for_nan(self, check: Any, run_context: Any, run_values: Any) -> None:
        """Run a ``NanTensorHook``'s check, but give a `Rollback` its chance before it raises."""
        try:
            check(run_context, run_values)
        except v1.train.NanLossDuringTrainingError:
            self._deliver()
            awaits_step = 0 < len(self._partial.waiting) < _MAX_RUNS_PER_STEP
            rolled_back_at = WeightHistory.of(self.tracker).rolled_back_at
            is_undone = rolled_back_at == self.tracker.step and not self._partial.waiting
            if RunOutcome.of(self.tracker).has_diverged or not (is_undone or awaits_step):
                raise

    def _deliver(self) -> None:
        """Deliver the last run's row, then carry out any rollback that the rows call for."""
        self.after_run()
        self.tracker.flush()
        WeightHistory.of(self.tracker).hasten_rollback(self.tracker)

    def _is_epochs_session_done(self) -> bool:
        """Return whether a resumed `Tracker.epochs` loop has already done this session's work.

        It has if the run was cut off after this epoch's session, or if no epoch is left.
        """
        epochs = EpochPlan.of(self.tracker)
        if not Resumes.of(self.tracker).is_just_resumed or epochs.planned is None:
            return False
        saved = DataPosition.of(self.tracker).save(is_for_score=False)
        return epochs.has_no_epoch_left or 0 < saved.items == saved.shape.size

    def suspend(self) -> None:
        self._loop.is_in_epoch = False
        self._partial.clear()
        coming_step(self.tracker).clear()
        super().suspend()

    def reopen(self, session: Any) -> None:
        self._controls.use_session(session)
        super().reopen(session)

    def _position_at(self, step: int) -> dict[str, int]:
        per_epoch = self._steps_per_epoch
        return {"step": step} if per_epoch is None else {"step": step, "epoch": step // per_epoch}

    def _begin_step(self) -> None:
        if self._is_step_unfinished or self._steps_per_epoch:
            self.finish_step()
        if self._steps_per_epoch:
            self._loop.begin_epoch()
        self.tracker.begin_step()

    def _record_run(self, plan: Plan, values: dict[Any, Any]) -> None:
        count = self._steps_done(values, otherwise=1) if plan.is_step else 0
        if not count:
            self._partial.add(plan, values)
            return
        if self._partial.waiting or self.planner.ops.gates:
            self._partial.merge_into(plan, values)
        if plan.missing:
            has_loss = coming_step(self.tracker).has_loss
            self._note_missing(plan.missing.keys() - values.keys() - {"loss" if has_loss else ""})
        self._record(count, values)

    def _record(self, count: int, values: dict[str, Any]) -> None:
        self._has_stepped = self._is_step_unfinished = True
        self._loop.end_batch(values, count)

    def _note_record(self) -> None:
        self._has_stepped = self._is_step_unfinished = True
        self._loop.leave_rest()

    def finish_step(self) -> None:
        """Come to rest after a new step: end the epochs that are complete, and offer a safe point.

        This comes as late as possible, so that other hooks and the loop's validation come first.
        """
        tracker, per_epoch = self.tracker, self._steps_per_epoch
        is_new_step, self._is_step_unfinished = self._is_step_unfinished, False
        while per_epoch and tracker.phase == "train" and tracker.step // per_epoch > tracker.epoch:
            self._loop.at_rest(is_safe_point=False)
            self._loop.end_epoch()
        if is_new_step:
            self._loop.at_rest()

    def must_stop(self) -> bool:
        if self._is_step_unfinished or self._steps_per_epoch:
            self.finish_step()
        if self._progress.must_end:
            return True
        if self._has_stepped or not Resumes.of(self.tracker).is_just_resumed:
            return False
        return self._repeats_a_session or self.neighbours.is_last_step(self.tracker.step)

    def before_save(self, session: Any, global_step_value: Any) -> None:
        """Deliver the step's row before any evaluation. Save the state before the checkpoint."""
        assert self._checkpoints is not None
        self._deliver()
        self._checkpoints.note_save(int(global_step_value))
        self._checkpoints.save_state()

    def after_save(self, session: Any, global_step_value: Any) -> None:
        assert self._checkpoints is not None
        self._checkpoints.remove_orphans()
        self.tracker.at_safe_point(self._checkpoints.catch_up)

    def _finish(self) -> None:
        self.finish_step()
        if EpochPlan.of(self.tracker).planned is not None:
            # Note that this pass is complete, so that a restart does not train on it again.
            DataPosition.of(self.tracker).set_pass_size(self.tracker.batch)
        # `train_and_evaluate` scores its last checkpoint again, even if nothing has trained.
        last = LastValidation.of(self.tracker)
        (step, names), last.of_checkpoint = last.of_checkpoint, (None, [])
        if names and step == self.tracker.step:
            Repeats.of(self.tracker).expect(names)
        if self._runs > 1 and not self._has_stepped:
            warnings.warn(
                f"none of {self._runs} runs was a training step; if they were not meant to be, "
                "pass phase='eval' or phase='predict'",
                stacklevel=2,
            )

    def close(self, error: BaseException | None) -> None:
        errors: list[BaseException] = []
        attempt(errors, super().close, error)
        if error is None and not errors and self._checkpoints is not None:
            self._checkpoints.is_finished = Interruptions.of(self.tracker).signal is None
            attempt(errors, self._checkpoints.catch_up)
            if self._progress.is_training:
                self.tracker.at_safe_point(self._checkpoints.catch_up)  # for the loop's next work
        self._controls.use_session(None)
        self._adapter.undo.close()
        raise_first(errors, unless=error)
