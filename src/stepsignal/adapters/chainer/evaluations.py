"""Records the batches of a trainer's evaluators.

Evaluators run before the step's observation is complete, and so before the step's row. Their
batches are kept until that row is recorded.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

import chainer
import numpy as np
from chainer.training.extensions import Evaluator

from stepsignal.adapters.base import Adapter, leave_untimed, record_steps, saves_best
from stepsignal.adapters.chainer.internals import extension_entries
from stepsignal.adapters.chainer.observations import split_observation
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.swapped import SwappedWeights
from stepsignal.rows.names import Values
from stepsignal.rows.values import ABSENT, hold_row


class _Batch:
    """What was reported, and what was passed to ``tracker.add``, for one batch of an evaluation."""

    def __init__(self, observation: dict[str, Any]) -> None:
        self.observation = observation
        self.added: list[Values] = []

    def close(self) -> None:
        """Keep only the scalars, which an evaluator can average. Arrays would fill the memory."""
        items = self.observation.items()
        values = {
            key: value[0] if isinstance(value, tuple) and value else value for key, value in items
        }
        self.observation = {
            key: value
            for key, value in values.items()
            if np.isscalar(value) or getattr(value, "ndim", None) == 0
        }


class Evaluations:
    """Collects the batches of every evaluator, and records them later as an evaluation.

    Each ``report_scope`` inside ``evaluate`` counts as a batch, since subclasses of ``Evaluator``
    are written that way too.
    """

    def __init__(self, adapter: Adapter, trainer: Any, weights: SwappedWeights) -> None:
        self._adapter, self._trainer, self._weights = adapter, trainer, weights
        self.pending: list[_Batch] = []
        extensions = {name: entry.extension for name, entry in extension_entries(trainer).items()}
        found = {
            name: extension
            for name, extension in extensions.items()
            if isinstance(extension, Evaluator)
        }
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
        tracker, outermost = self._adapter.tracker, reporter.observation
        batches: list[_Batch] = []

        def current_batch() -> _Batch | None:
            if reporter.observation is outermost or tracker.phase not in ("train", None):
                return None  # outside any batch, or in a phase that the user has begun
            if not batches:
                if (name == self.names[0] or not self._weights.scored) and saves_best(tracker):
                    self._weights.note_scored()
            elif batches[-1].observation is reporter.observation:
                return batches[-1]
            else:
                batches[-1].close()
            batches.append(_Batch(reporter.observation))
            self.pending.append(batches[-1])
            return batches[-1]

        def report(*arguments: Any, **options: Any) -> None:
            current_batch()
            plain_report(*arguments, **options)

        def add(__mapping: Any = None, **values: Any) -> None:
            batch = current_batch()
            if batch is not None:
                batch.added.append(hold_row(__mapping, ABSENT, values)[0])
            elif tracker.phase is not None:
                plain_add(__mapping, **values)

        plain_report, plain_add = reporter.report, tracker.add
        with ExitStack() as undo:
            replace(undo, reporter, "report", report)
            replace(undo, tracker, "add", add)
            return original(*args, **kwargs)

    def record(self, metrics: dict[str, Any]) -> None:
        """Record the pending batches, and report the evaluation's metrics.

        The report is made inside the phase, so that `Averages` does not repeat its names.
        """
        adapter, tracker = self._adapter, self._adapter.tracker
        batches, self.pending = self.pending, []
        if batches:
            adapter.begin_phase("eval", self._trainer)
        for batch in batches:
            batch.close()
            tracker.begin_step()
            for added in batch.added:
                tracker.add(added)
            values, scores = split_observation(batch.observation, self.names)
            record_steps(tracker, 1, adapter.recordable({**values, **scores}))
        with self._weights.reporting():
            if metrics:
                adapter.report_evaluation(metrics)
            if batches:
                adapter.end_phase()
