"""Records evaluations, and keeps a validation's report until the training is at rest.

Another callback may swap an average of the weights in for a validation, and the trained ones back
as late as the epoch's end. The phase stays open meanwhile, since `Averages` reports at its end.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, Mapping

from stepsignal.adapters.base import Adapter, coming_step, record_steps, saves_best
from stepsignal.adapters.mindspore.tensors import read, write
from stepsignal.adapters.scored import ScoredWeights
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.filters import AdditionFilter
from stepsignal.core.progress import Progress
from stepsignal.layers.rest import Rest
from stepsignal.support.part import LazyPart


class Evaluations(LazyPart):
    """A tracker has one, since a validation may come through another callback than its training."""

    def __init__(self) -> None:
        #: The metrics and the scored weights of each validation that awaits its report.
        self.waiting: list[tuple[dict[str, Any], dict[str, Any]]] = []
        #: The adapter in which the last of those has left its phase open.
        self.open_in: Adapter | None = None
        self._while_open = ExitStack()
        self._scored: dict[str, Any] | None = None
        self._training_params: Any = None
        self._weights = ScoredWeights(dict, read, write)  # outside training there are none to copy

    def follow_training(self, params: Any, weights: ScoredWeights, undo: ExitStack) -> None:
        undo.callback(self.__dict__.update, _training_params=None, _weights=self._weights)
        self._training_params, self._weights = params, weights

    def begin(self, adapter: Adapter, run_context: Any) -> None:
        self.end_phase()
        params, self._scored = run_context.original_args(), None
        if params is self._training_params:  # `fit` validates between two hooks of training
            Rest.of(adapter.tracker).is_awaited = True
        weights = params.network.get_parameters() if params.get("network") is not None else ()
        adapter.begin_evaluation(run_context, [params.get("valid_dataset")], weights)

    def end_batch(self, adapter: Adapter, values: Mapping[str, Any]) -> None:
        if self._scored is None:
            with self._saving_as_model({}):
                if saves_best(adapter.tracker):
                    self._weights.note()
                self._scored = self._weights.scored
        record_steps(adapter.tracker, 1, values)

    def end(self, adapter: Adapter, metrics: dict[str, Any]) -> None:
        tracker, progress = adapter.tracker, Progress.of(adapter.tracker)
        progress.open_phases[-1].promised_names.update(f"eval/{name}" for name in metrics)
        self.waiting.append((metrics, self._scored or {}))
        self.open_in, self._scored, depth = adapter, None, progress.depth
        # What the other callbacks add before the report is meant for the next training step.
        AdditionFilter.of(tracker).ignore_while(
            lambda: progress.depth == depth,
            self._while_open,
            lambda held: coming_step(tracker).add(held, 0),
        )
        # One of the tracker's own callbacks may have run this evaluation, and expects its result.
        may_wait = self._training_params is not None and not Dispatcher.of(tracker).running
        if not (may_wait and Rest.of(tracker).is_awaited):
            self.report(adapter)

    def report(self, adapter: Adapter) -> None:
        """Report the validations that have waited, and end the last one's phase."""
        waiting, self.waiting = self.waiting, []
        with self._saving_as_model(waiting[-1][1]), self._take_phase():
            for metrics, scored in waiting:
                with self._saving_as_model(scored):
                    adapter.report_evaluation(metrics)

    def end_phase(self) -> None:
        """End an open phase before its report, since something else is about to be recorded."""
        if self.open_in is not None:
            with self._saving_as_model(self.waiting[-1][1]):
                self._take_phase().close()

    def abandon(self, error: BaseException) -> None:
        """After an error, write an open validation's metrics without letting them steer."""
        adapter, waiting, self.waiting = self.open_in, self.waiting, []
        with self._take_phase(error):
            if adapter is not None and adapter.tracker.group.size == 1:  # no exchange would end
                Progress.of(adapter.tracker).mute_evaluation(is_test=False)
                adapter.report_evaluation(waiting[-1][0])

    def _take_phase(self, error: BaseException | None = None) -> ExitStack:
        """Return a context that ends the open phase, if there is one."""
        adapter, self.open_in, ending = self.open_in, None, ExitStack()
        self._while_open.close()
        if adapter is not None:
            ending.push(lambda kind, raised, traceback: adapter.end_phase(error or raised))
        return ending

    @contextmanager
    def _saving_as_model(self, scored: dict[str, Any]) -> Iterator[None]:
        """Give these weights to any snapshot that is saved inside the block."""
        outer, self._weights.scored = self._weights.scored, scored
        try:
            yield
        finally:
            self._weights.scored = outer
