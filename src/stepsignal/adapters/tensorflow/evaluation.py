"""Records an evaluation, and decides whether triggers may act on its results."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from stepsignal.adapters import beside, validation_data
from stepsignal.adapters.tensorflow.checkpoints import Checkpoints
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.neighbours import Neighbours
from stepsignal.adapters.tensorflow.plan import Plan, Planner
from stepsignal.adapters.tensorflow.recorder import Recorder
from stepsignal.adapters.tensorflow.reports import Reports
from stepsignal.adapters.tensorflow.restarts import change_since, is_new, suffix_of
from stepsignal.adapters.tensorflow.session_controls import SessionControls
from stepsignal.core.progress import Progress, Warner
from stepsignal.layers.validations import Validations
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker


class EvaluationRecorder(Recorder):
    """Records a row for each batch, and reports the metrics when the session ends cleanly."""

    def __init__(
        self, tracker: Tracker, planner: Planner, neighbours: Neighbours, phase: str
    ) -> None:
        super().__init__(tracker, planner, neighbours, phase)
        self._losses: list[Any] = []
        self._has_had_a_batch = False
        self._training_checkpoints: Checkpoints | None = (
            None  # the checkpoints of the training before this
        )
        self._reports = Reports.of(tracker)

    def _begin(self, position: dict[str, int]) -> None:
        tracker = self.tracker
        self._is_inside_session = isinstance(self._native_outside, v1.Session)
        if self._phase != "test":
            self._phase = self._choose_phase(position.get("step"))
        follows_validations = Validations.of(tracker).follows_validated_training
        is_validation = self._phase == "eval" and not follows_validations
        step = position.get("step", tracker.step)
        self._is_of_earlier_start = is_validation and self._follow_earlier_start(step)
        is_of_older_weights = step < (self._step_outside or 0)
        self._reports.is_muted = (
            self._is_of_earlier_start or is_of_older_weights or not is_validation
        )
        is_first = self._reports.begin_evaluation(step, is_validation)
        if is_first and tracker.phase is None and isinstance(tracker.controls, SessionControls):
            self._training_checkpoints = tracker.controls.stand_in
        if self._training_checkpoints is not None:
            self._training_checkpoints.is_open_to_validation = True
        super()._begin(position)
        if self._reports.is_muted:
            Progress.of(tracker).mute_evaluation(is_test=False)
        else:
            self._reports.name_of_validation = self.neighbours.evaluation_name

    def _choose_phase(self, step: int | None) -> str:
        """Return "eval" if this evaluation is a validation, and otherwise "test".

        An Estimator tells data sets apart by ``name``. If several are evaluated at one step, the
        first is the validation.
        """
        tracker = self.tracker
        name = self.neighbours.evaluation_name
        data = self.neighbours.data
        if self._is_inside_session:
            validation_data.remember(tracker, data)
            return "eval"
        if tracker.phase == "test" or name in ("test", "train"):
            return "test"
        if Validations.of(tracker).follows_validated_training:
            return validation_data.phase_of_evaluation(tracker, data)
        first = self._reports.name_of_validation
        if step != self._reports.validated or first in (None, name):
            return "eval"
        Warner.of(tracker).warn_once(
            "several data sets",
            f"the evaluation {name!r} counts as a test, because {first!r} came first at this step; "
            "to say which are tests, put those inside `with tracker.run('test'):`",
        )
        return "test"

    def _follow_earlier_start(self, step: int) -> bool:
        """Load the state that an earlier start of the script saved, if training has not loaded it.

        ``train`` opens no session once ``max_steps`` is reached, so it loads no state. Return
        whether triggers must ignore this evaluation, and leave its checkpoint to the run that wrote
        it.
        """
        tracker = self.tracker
        checkpoint = self.neighbours.checkpoint
        if step == self._reports.loaded_step:
            return True
        if not (checkpoint and is_new(tracker)) or self._is_inside_session:
            return False
        path = checkpoint + suffix_of(self.neighbours.number_of(tracker))
        is_newest = v1.train.latest_checkpoint(os.path.dirname(checkpoint)) == checkpoint
        saved = beside.read_state(path, step) if is_newest else None
        if saved is None or saved.get("validated") is None or change_since(tracker, saved):
            return False  # this is a separate evaluator, which keeps its own scores
        if tracker.phase is None:
            tracker.load_state_dict(saved)
            self._reports.loaded_step = step
            return bool(saved["validated"] == step)
        # A loop is on its way to that epoch. Its first `train` that runs will load the state.
        if saved["validated"] == step:
            # Perhaps no `train` will run, and then actions must not raise for want of controls.
            Progress.of(tracker).waive_first_step()
        logger.warning("step %d is of an earlier start, so its evaluation does not steer", step)
        return True

    def hold(self, results: Any) -> None:
        super().hold(results)
        self._has_had_a_batch = True

    def suspend(self) -> None:
        self._losses.clear()
        super().suspend()

    def _record_run(self, plan: Plan, values: dict[Any, Any]) -> None:
        super()._record_run(plan, values)
        if "loss" in values:
            self._losses.append(np.mean(values["loss"], dtype=np.float64))

    def _finish(self) -> None:
        if not self._has_had_a_batch:
            return  # the Estimator's means would be a meaningless 0
        metrics = self.neighbours.metrics()
        if self._losses and ("loss" not in metrics or self.planner.names_its_loss):
            metrics["loss"] = np.mean(self._losses)
        by_checkpoint = self._is_inside_session and self.neighbours.under_estimator
        is_of_training_set = self._phase == "test" and self.neighbours.evaluation_name == "train"
        prefix = "test/train" if is_of_training_set else self._phase
        self._reports.report(self.tracker, prefix, metrics, by_checkpoint)
        if self._training_checkpoints is not None and self._training_checkpoints.can_stand_in():
            self._training_checkpoints.save_state()

    def close(self, error: BaseException | None) -> None:
        try:
            super().close(error)
        finally:
            # If the checkpoint is of an earlier start, the loop's own reports of it are muted too.
            self._reports.is_muted = self._is_of_earlier_start
            if self._training_checkpoints is not None:
                self._training_checkpoints.is_open_to_validation = False
