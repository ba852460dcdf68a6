"""Records an evaluation, and decides whether triggers may act on its results."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepsignal.adapters import validation_data
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.session.plan import Plan
from stepsignal.adapters.tensorflow.session.recorder import Recorder
from stepsignal.adapters.tensorflow.session.restarts import LastValidation
from stepsignal.core.progress import Progress
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.validations import Validations


class EvaluationRecorder(Recorder):
    """Records a row for each batch, and reports the mean loss when the session ends cleanly."""

    def _begin(self, position: dict[str, int]) -> None:
        tracker = self.tracker
        self._losses: list[Any] = []
        self._has_had_a_batch = False
        self._last = LastValidation.of(tracker)
        self._is_inside_session = isinstance(self._native_outside, v1.Session)
        step = position.get("step", tracker.step)
        if self._phase != "test":
            self._phase = self._choose_phase(step)
        is_late = Validations.of(tracker).follows_validated_training
        is_new = self._phase == "eval" and not is_late and self._begin_validation(step)
        is_of_older_weights = step < (self._step_outside or 0)
        super()._begin(position)
        if not is_new or is_of_older_weights or EpochPlan.of(tracker).has_no_epoch_left:
            Progress.of(tracker).mute_evaluation(is_test=False)

    def _choose_phase(self, step: int) -> str:
        """Return "eval" if this evaluation is a validation, and otherwise "test"."""
        arguments = self.neighbours.estimator_arguments
        data = [arguments["input_fn"]] if "input_fn" in arguments else []
        if self._is_inside_session:
            validation_data.remember(self.tracker, data)
            return "eval"
        is_test = self.tracker.phase == "test"
        return "test" if is_test else validation_data.phase_of_evaluation(self.tracker, data)

    def _begin_validation(self, step: int) -> bool:
        """Note a validation, and return False if triggers must pass over it."""
        self._last.step = step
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
        if self._losses:
            self.tracker.report({self._phase: {"loss": np.mean(self._losses)}})
