"""The hook that users add to a monitored session or an Estimator."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.private import refuse_actions, warn_of_lack
from stepsignal.adapters.tensorflow.base_hook import RecordingHook
from stepsignal.adapters.tensorflow.estimator.controls import EstimatorControls
from stepsignal.adapters.tensorflow.estimator.evaluations import EstimatorEvaluation
from stepsignal.adapters.tensorflow.outfeed import Outfeed
from stepsignal.adapters.tensorflow.session.controls import SAVING
from stepsignal.adapters.tensorflow.session.evaluations import EvaluationRecorder
from stepsignal.adapters.tensorflow.session.hook_controls import HookControls
from stepsignal.adapters.tensorflow.session.neighbours import Neighbours
from stepsignal.adapters.tensorflow.session.plan import Planner
from stepsignal.adapters.tensorflow.session.recorder import Recorder
from stepsignal.adapters.tensorflow.session.tensors import by_name, check_kind
from stepsignal.adapters.tensorflow.session.training import TrainingRecorder
from stepsignal.core.phases import Phases
from stepsignal.rows.names import refuse_reserved
from stepsignal.rows.window import PHASES
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class TrackerHook(RecordingHook):
    """A ``SessionRunHook`` that records each step of a monitored session or an Estimator.

    One hook serves any number of graphs. Each session is a run of its own, unless ``with tracker:``
    is around them all. The step is the completed global step. A run that only reads is no step, and
    runs that compute gradients without an update are micro-batches. An update that a loss scaler
    holds back gets no row. If a sharpness-aware step takes its gradient and moves the weights in
    two runs, give the first loss to ``tracker.add``. With two optimizers, name each loss, as in
    ``{"loss/G": g_loss, "loss/D": d_loss}``.

    A stop makes ``session.should_stop()`` true. Snapshots wait for that call, or for the next step.
    An evaluation is reported at once, and a best snapshot has whatever the training session holds
    then. If you swap an average of the weights in for evaluations, that snapshot lacks the trained
    weights, so resume from the periodic ones.

    Beside a ``CheckpointSaverHook``, the tracker's state is kept with each of the session's own
    checkpoints, unless their folder is a URL, the tracker has a group, or asynchronous workers have
    moved the step. Patience and best scores then continue without a `Resume`. A branch needs a new
    ``model_dir`` or ``checkpoint_dir``.

    Under an Estimator, do not report its metrics yourself too. If evaluations of different names
    have one step, the first is the validation, and the others are tests. An evaluation named "test"
    or "train" is always a test. If you alternate ``train`` and ``evaluate``, put ``with tracker:``
    around the loop, or `AtEnd` fires after each ``train``. After a restart, read ``tracker.epoch``
    only after the first ``train``, which loads the state. After a kill during an evaluation,
    ``train_and_evaluate`` does not evaluate that checkpoint again.

    The loop waits for the whole save if the graph has a saveable iterator, a mutable table, or a
    variable without a fixed shape. Sessions on several workers cannot form a group.

    Args:
        tensors: Tensors, variables or their names, as a dict or a list; or an `Outfeed`.
            The default is the graph's loss, if one can be found.
        dependencies: An op, or a list of them, that must run before the tensors are read.
        phase: By default "eval" in an evaluation graph, "predict" in a graph that cannot
            train, and otherwise "train". Give "test" for a test set.
        steps_per_epoch: The length of a training epoch. A session has no epochs of its own.
    """

    def __init__(
        self,
        tracker: Tracker,
        tensors: Any = None,
        *,
        dependencies: Any = None,
        phase: str | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        checks.instance("tracker", tracker, Tracker)
        if tensors is not None and not isinstance(tensors, Outfeed):
            tensors = by_name(tensors)
            refuse_reserved(tensors)
            for item in tensors.values():
                check_kind(item)
        super().__init__(tensors, dependencies)
        self.tracker = tracker
        self._phase = None if phase is None else checks.one_of("phase", phase, PHASES)
        self._steps_per_epoch = checks.optional_whole_number("steps_per_epoch", steps_per_epoch, 1)

    def _make_recorder(self, planner: Planner, neighbours: Neighbours) -> Recorder:
        tracker, phase = self.tracker, self._phase or planner.default_phase
        if planner.ring is not None:
            refuse_reserved(planner.ring.buffers)
        if neighbours.lack:
            refuse_actions(tracker, neighbours.lack, "scale", *SAVING)
            lost = "an Estimator's metrics and the state beside checkpoints are left out"
            warn_of_lack(tracker, neighbours.lack, lost)
        if phase == "train":
            planner.require_ring()
            Phases.of(tracker).move(tracker, None, None)  # shows the total before any graph runs
            controls = EstimatorControls if neighbours.estimator_arguments else HookControls
            return TrainingRecorder(tracker, planner, neighbours, self._steps_per_epoch, controls)
        if phase not in ("eval", "test"):
            return Recorder(tracker, planner, neighbours, phase)
        if neighbours.estimator_arguments or isinstance(tracker.controls, EstimatorControls):
            return EstimatorEvaluation(tracker, planner, neighbours, phase)
        return EvaluationRecorder(tracker, planner, neighbours, phase)
