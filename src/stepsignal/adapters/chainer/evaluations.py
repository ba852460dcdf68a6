"""Watches a trainer's evaluators.

They run before the step's observation is complete, and so before its row. Their batches are kept
until that is recorded.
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
    def __init__(self, observation: dict[str, Any]) -> None:
        self.observation = observation
        self.added: list[Values] = []

    def close(self) -> None:
        """Keep what an evaluator can average. Arrays would pile up."""
        items = self.observation.items()
        values = {key: one[0] if isinstance(one, tuple) and one else one for key, one in items}
        self.observation = {
            key: one
            for key, one in values.items()
            if np.isscalar(one) or getattr(one, "ndim", None) == 0
        }


class Evaluations:
    """A batch is a ``report_scope`` inside ``evaluate``, which is how subclasses write it too."""

    def __init__(self, adapter: Adapter, trainer: Any, weights: SwappedWeights) -> None:
        self._adapter, self._trainer, self._weights = adapter, trainer, weights
        self.pending: list[_Batch] = []
        extensions = {name: entry.extension for name, entry in extension_entries(trainer).items()}
        found = {name: one for name, one in extensions.items() if isinstance(one, Evaluator)}
        #: The first is the one whose results need no further prefix.
        self.names = [*found] if found and "validation" not in found else ["validation", *found]
        for name, evaluator in found.items():
            wrap(adapter.undo, evaluator, "evaluate", partial(self._evaluate, name))
            leave_untimed(adapter, evaluator, "evaluate")

    def _evaluate(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            reporter = chainer.get_current_reporter()
        except IndexError:  # called by hand
            return original(*args, **kwargs)
        tracker, outermost = self._adapter.tracker, reporter.observation
        batches: list[_Batch] = []

        def batch_in_hand() -> _Batch | None:
            if reporter.observation is outermost or tracker.phase not in ("train", None):
                return None  # no batch; or one of a phase that the user has begun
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
            batch_in_hand()
            plain_report(*arguments, **options)

        def add(__mapping: Any = None, **values: Any) -> None:
            batch = batch_in_hand()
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
        """The report comes inside the phase, so that `Averages` leaves its names alone."""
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
