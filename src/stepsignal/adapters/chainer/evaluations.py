"""Records the batches and the results of a trainer's evaluators."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

import chainer
import numpy as np
from chainer.training.extensions import Evaluator

from stepsignal.adapters.base import Adapter, leave_untimed, record_steps, saves_best
from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.observations import scalars, split_observation
from stepsignal.adapters.chainer.weights import model_arrays, on_host, write_array
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.scored import ScoredWeights
from stepsignal.core.filters import AdditionFilter
from stepsignal.core.progress import Progress
from stepsignal.rows.names import Values


class _Batch:
    """What was reported, and what was passed to ``tracker.add``, for one batch of an evaluation."""

    def __init__(self, observation: dict[str, Any], *added: Values) -> None:
        self.observation, self.added = observation, [*added]


class Evaluations:
    """Keeps what the evaluators give during an iteration, and records it once that is over.

    Each ``report_scope`` inside ``evaluate`` counts as a batch, since subclasses of ``Evaluator``
    are written that way too.
    """

    def __init__(self, adapter: Adapter, trainer: Any) -> None:
        self._adapter, self._trainer = adapter, trainer
        self._arrays = partial(model_arrays, trainer, adapter.tracker.controls)
        self.weights = ScoredWeights(self._arrays, on_host, write_array)
        self._batches: list[_Batch] = []
        self._results: dict[str, Any] = {}
        self.is_pending = False
        extensions = internals.extensions_to_record(adapter, trainer).items()
        found = {name: one for name, one in extensions if isinstance(one, Evaluator)}
        #: The evaluators' names. The results of all but the first keep that name as a prefix.
        self.names = [*found] if found and "validation" not in found else ["validation", *found]
        for name, evaluator in found.items():
            wrap(adapter.undo, evaluator, "evaluate", partial(self._evaluate, name))
            leave_untimed(adapter, evaluator, "evaluate")

    def _evaluate(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run an evaluator, and sort what it reports or adds into batches."""
        try:
            reporter = chainer.get_current_reporter()
        except IndexError:  # the user has called it outside the trainer, so there is no reporter
            return original(*args, **kwargs)
        tracker, outermost, first = self._adapter.tracker, reporter.observation, len(self._batches)

        def current_batch() -> _Batch:
            if reporter.observation is outermost or tracker.phase not in ("train", None):
                return _Batch({})  # this is no batch, or one of a phase that the user has begun
            if len(self._batches) == first:
                if (name == self.names[0] or not self.weights.scored) and saves_best(tracker):
                    self.weights.note()
            elif self._batches[-1].observation is reporter.observation:
                return self._batches[-1]
            else:  # arrays would fill the memory
                self._batches[-1].observation = scalars(self._batches[-1].observation)
            self._batches.append(_Batch(reporter.observation))
            self.is_pending = True
            return self._batches[-1]

        def report(plain: Callable[..., None], *arguments: Any, **options: Any) -> None:
            current_batch()
            plain(*arguments, **options)

        with ExitStack() as undo:
            wrap(undo, reporter, "report", report)
            AdditionFilter.of(tracker).ignore_while(
                lambda: tracker.phase in ("train", None),
                undo,
                receiver=lambda added: current_batch().added.append(added),
            )
            return original(*args, **kwargs)

    def take_results(self, observation: dict[str, Any]) -> dict[str, Any]:
        """Keep the evaluators' results for `record`, and return the step's own values."""
        values, self._results = split_observation(observation, self.names)
        if self._results:
            self.is_pending = True
        return values

    def record(self, steers: bool = True) -> None:
        """Record the batches, and report inside their phase, so that `Averages` adds no repeat.

        An iteration that an error has cut short is never at rest, so its report must not steer.
        """
        adapter, tracker = self._adapter, self._adapter.tracker
        batches, results = self._batches, self._results
        self._batches, self._results, self.is_pending = [], {}, False
        if batches or not steers:
            adapter.begin_phase("eval", self._trainer)
        if not steers:
            Progress.of(tracker).mute_evaluation(is_test=False)
        for batch in batches:
            tracker.begin_step()
            for added in batch.added:
                tracker.add(added)
            values, scores = split_observation(scalars(batch.observation), self.names)
            record_steps(tracker, 1, adapter.recordable({**values, **scores}))
        if results:
            adapter.report_evaluation(results)
        if batches or not steers:
            adapter.end_phase()
        self.weights.forget()

    def save(self, serializer: Any) -> dict[str, Any]:
        """Return what is yet to be reported, as JSON-safe data. Swapped weights are serialized."""
        if not self.is_pending:
            return {}
        scored, now = self.weights.scored, self._arrays()
        swapped = [name for name in scored if not np.array_equal(scored[name], on_host(now[name]))]
        for name in swapped:
            serializer["scored"](name, scored[name])
        batches = [[*map(_numbers, (batch.observation, *batch.added))] for batch in self._batches]
        return {"results": _numbers(self._results), "batches": batches, "scored": swapped}

    def load(self, saved: dict[str, Any]) -> None:
        """Replace what is yet to be reported."""
        self._results, self.weights.scored = saved.get("results", {}), saved.get("scored", {})
        self._batches = [_Batch(*batch) for batch in saved.get("batches", ())]
        self.is_pending = "results" in saved


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {key: on_host(value).item() for key, value in scalars(values).items()}
