"""The hook that users add to a monitored session or an Estimator."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.tensorflow.evaluation import EvaluationRecorder
from stepsignal.adapters.tensorflow.neighbours import Neighbours
from stepsignal.adapters.tensorflow.outfeed import Outfeed
from stepsignal.adapters.tensorflow.plan import Planner
from stepsignal.adapters.tensorflow.recorder import Recorder
from stepsignal.adapters.tensorflow.sessions import RecordingHook
from stepsignal.adapters.tensorflow.tensors import by_name, check_kind
from stepsignal.adapters.tensorflow.training import TrainingRecorder
from stepsignal.rows.names import refuse_reserved
from stepsignal.rows.window import PHASES
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class TrackerHook(RecordingHook):
    """A ``SessionRunHook`` that records each step of a monitored session or an Estimator.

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
        phase = self._phase or planner.default_phase
        if planner.ring is not None:
            refuse_reserved(planner.ring.buffers)
        if phase == "train":
            planner.require_ring()
            return TrainingRecorder(self.tracker, planner, neighbours, self._steps_per_epoch)
        if phase in ("eval", "test"):
            return EvaluationRecorder(self.tracker, planner, neighbours, phase)
        return Recorder(self.tracker, planner, neighbours, phase)
