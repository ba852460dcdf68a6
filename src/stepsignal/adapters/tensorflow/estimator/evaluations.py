"""Reports an Estimator's metrics, and tells its validations from tests and from repeats."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from stepsignal.adapters import beside
from stepsignal.adapters.tensorflow.estimator.controls import EstimatorControls
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.session import restarts
from stepsignal.adapters.tensorflow.session.evaluations import EvaluationRecorder
from stepsignal.core.progress import Progress, Warner
from stepsignal.layers.validations import Validations
from stepsignal.rows.names import flatten
from stepsignal.support.errors import logger


class EstimatorEvaluation(EvaluationRecorder):
    """Records an evaluation that an Estimator runs, or that follows an Estimator's training."""

    #: The controls of a training that has ended, if this validation may act on its checkpoint.
    _controls: EstimatorControls | None = None

    @property
    def _name(self) -> str:
        return str(self.neighbours.estimator_arguments.get("name") or "")

    def _choose_phase(self, step: int) -> str:
        """Tell data sets apart by ``name``. Of several at one step, the first is the validation."""
        tracker, name, first = self.tracker, self._name, self._last.name
        if not self._is_inside_session and name in ("test", "train"):
            return "test"
        phase = super()._choose_phase(step)
        is_decided = self._is_inside_session or Validations.of(tracker).follows_validated_training
        if is_decided or phase == "test" or step != self._last.step or first in (None, name):
            return phase
        Warner.of(tracker).warn_once(
            "several data sets",
            f"the evaluation {name!r} counts as a test, because {first!r} came first at this step; "
            "to say which are tests, put those inside `with tracker.run('test'):`",
        )
        return "test"

    def _begin_validation(self, step: int) -> bool:
        tracker, last = self.tracker, self._last
        is_new = not self._follow_earlier_start(step)
        if not is_new:  # what the loop itself reports of this checkpoint must not steer either
            Progress.of(tracker).training.steers = False
        elif step >= (self._step_outside or 0):
            last.name = self._name
        is_own_run = last.step != step and tracker.phase is None
        if is_own_run and isinstance(tracker.controls, EstimatorControls):
            self._controls = tracker.controls
            self._controls.is_open_to_validation = True
        last.step = step
        return is_new

    def _follow_earlier_start(self, step: int) -> bool:
        """Load the state that an earlier start of the script saved, if training has not loaded it.

        ``train`` opens no session once ``max_steps`` is reached, so it loads no state. Return
        whether triggers must ignore this evaluation, and leave its checkpoint to the run that wrote
        it.
        """
        tracker, arguments = self.tracker, self.neighbours.estimator_arguments
        if step == self._last.loaded_step:
            return True
        if not (arguments and restarts.is_new(tracker)) or self._is_inside_session:
            return False
        checkpoint = str(arguments.get("checkpoint_path") or arguments["self"].latest_checkpoint())
        path = checkpoint + restarts.suffix_of(self.neighbours.number_of(tracker))
        is_newest = v1.train.latest_checkpoint(os.path.dirname(checkpoint)) == checkpoint
        saved = beside.read_state(path, step) if is_newest else None
        # A signal may have ended the script after its last step, and before its first evaluation.
        is_own = saved and (saved.get("validated") is not None or saved.get("interrupted"))
        if saved is None or not is_own or restarts.change_since(tracker, saved):
            return False  # this is a separate evaluator, which keeps its own scores
        if tracker.phase is None:
            tracker.load_state_dict(saved)
            self._last.loaded_step = step
            return bool(saved["validated"] == step)
        # A loop is on its way to that epoch. Its first `train` that runs will load the state.
        if saved["validated"] == step:
            # Perhaps no `train` will run, and then actions must not raise for want of controls.
            Progress.of(tracker).waive_first_step()
        logger.warning("step %d is of an earlier start, so its evaluation does not steer", step)
        return True

    def _finish(self) -> None:
        if not self._has_had_a_batch:
            return  # the Estimator's means would be a meaningless 0
        hooks = self.neighbours.of_kind(v1.train.FinalOpsHook)
        metrics = dict(hooks[-1].final_ops_values or {}) if hooks else {}
        metrics.pop(v1.GraphKeys.GLOBAL_STEP, None)
        if self._losses and ("loss" not in metrics or self.planner.names_its_loss):
            metrics["loss"] = np.mean(self._losses)
        prefix = "test/train" if (self._phase, self._name) == ("test", "train") else self._phase
        values = {name: one for name, one in flatten({prefix: metrics}).items() if _is_numeric(one)}
        if values:
            self.tracker.report(values)
        self._last.of_checkpoint = self.tracker.step, [*values] if self._is_inside_session else []
        if self._controls is not None:
            self._controls.save_state()

    def close(self, error: BaseException | None) -> None:
        try:
            super().close(error)
        finally:
            if self._controls is not None:
                self._controls.is_open_to_validation = False


def _is_numeric(value: Any) -> bool:
    """Return whether a metric is a number or a numeric array, and not a serialized summary."""
    return np.asarray(value).dtype.kind in "biuf"
