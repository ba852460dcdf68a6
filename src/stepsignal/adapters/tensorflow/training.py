"""Records a training session."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from stepsignal.adapters.base import coming_step
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.checkpoints import Checkpoints
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.neighbours import Neighbours
from stepsignal.adapters.tensorflow.partial_runs import PartialRuns
from stepsignal.adapters.tensorflow.plan import Plan, Planner
from stepsignal.adapters.tensorflow.recorder import Recorder
from stepsignal.adapters.tensorflow.reports import Reports
from stepsignal.adapters.tensorflow.session_controls import SessionControls
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Progress
from stepsignal.layers.data import DataPosition
from stepsignal.layers.drivers import Drivers
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import rolls_back_training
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
    ) -> None:
        super().__init__(tracker, planner, neighbours, "train")
        self._steps_per_epoch = steps_per_epoch
        self._progress = Progress.of(tracker)
        self._partial = PartialRuns(tracker, planner)
        self._checkpoints: Checkpoints | None = None
        self._undo = ExitStack()
        self._epoch_is_open = False
        self._repeats_a_session = False
        self._records_finished = 0

    def _begin(self, position: dict[str, Any]) -> None:
        tracker, neighbours = self.tracker, self.neighbours
        self._reports = Reports.of(tracker)
        self._reports.is_muted = False
        if neighbours.saver is not None and self.planner.ops.follows_global_step:
            number = neighbours.number_of(tracker)
            self._checkpoints = Checkpoints(tracker, neighbours.saver, self.session, number)
            self._checkpoints.load_state(position["step"])
        has_same_epochs = position.get("epoch", tracker.epoch) - tracker.epoch in (0, 1)
        is_just_resumed = Resumes.of(tracker).is_just_resumed
        if is_just_resumed and tracker.step == position.get("step") and has_same_epochs:
            position = {}  # keep the resumed position, whose epoch may have yet to end
        self._controls = SessionControls(
            self.session, self.planner, self._checkpoints, neighbours.under_estimator
        )
        tracker.begin("train", controls=self._controls, **position)
        Drivers.of(tracker).declare_safe_points()
        self._repeats_a_session = self._is_epochs_session_done()
        if not self._repeats_a_session:
            DataPosition.of(tracker).set_pass_size(None)
        if self._checkpoints is not None:
            self._catch_up()
            internals.listen_first(self._undo, neighbours.saver, self)
        rolls_back = any(map(rolls_back_training, Dispatcher.of(tracker).callbacks))
        if rolls_back and tracker.group.size == 1:  # other ranks could not follow a flush
            for hook in neighbours.of_kind(v1.train.NanTensorHook):
                wrap(self._undo, hook, "after_run", self._check_for_nan)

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
        self._epoch_is_open = False
        self._partial.clear()
        coming_step(self.tracker).clear()
        super().suspend()

    def reopen(self, session: Any) -> None:
        self._controls.session = session
        super().reopen(session)

    def _position_at(self, step: int) -> dict[str, int]:
        per_epoch = self._steps_per_epoch
        return {"step": step} if per_epoch is None else {"step": step, "epoch": step // per_epoch}

    def _begin_step(self) -> None:
        self.finish_step()
        if self._steps_per_epoch and not self._epoch_is_open:
            self._epoch_is_open = True
            self.tracker.begin_epoch()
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

    def finish_step(self) -> None:
        """End the epochs that are complete, and declare a safe point after a new step.

        This is called as late as possible, so that other hooks and the loop's validation come
        first.
        """
        tracker, per_epoch = self.tracker, self._steps_per_epoch
        while per_epoch and tracker.phase == "train" and tracker.step // per_epoch > tracker.epoch:
            if not self._epoch_is_open:  # one on-device loop has run through several epochs
                tracker.begin_epoch()
            self._epoch_is_open = False
            tracker.end_epoch()
        if self._records_finished != self._records:
            self._records_finished = self._records
            tracker.safe_point()

    def must_stop(self) -> bool:
        self.finish_step()
        if self._progress.must_end:
            return True
        if self._records or not Resumes.of(self.tracker).is_just_resumed:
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
        self.tracker.at_safe_point(self._catch_up)

    def _catch_up(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.catch_up(self._controls.session)

    def _finish(self) -> None:
        self.finish_step()
        if EpochPlan.of(self.tracker).planned is not None:
            # Note that this pass is complete, so that a restart does not train on it again.
            DataPosition.of(self.tracker).set_pass_size(self.tracker.batch)
        self._reports.expect_again(self.tracker)
        if self._runs > 1 and not self._records:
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
            attempt(errors, self._catch_up)
            if self._progress.is_training:
                self.tracker.at_safe_point(self._catch_up)  # for what the loop does next
        self._controls.session = None
        self._undo.close()
        raise_first(errors, unless=error)
