"""Reads what is reported to a Chainer trainer."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable

import chainer
import numpy as np

from stepsignal.adapters.base import Adapter, coming_step
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.core.filters import AdditionFilter
from stepsignal.core.progress import Warner

_LOSS = "main/loss"


def split_observation(
    observation: dict[str, Any], evaluators: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the step's values and the evaluation's, without the prefix ``main/``."""
    values: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    for key, value in observation.items():
        source, _, remainder = key.partition("/")
        if remainder and source in evaluators:
            name = remainder[len("main/") :] if remainder.startswith("main/") else remainder
            metrics[name if source == evaluators[0] else f"{source}/{name}"] = value
        else:
            is_main = source == "main" and remainder and remainder not in observation
            values[remainder if is_main else key] = value
    return values, metrics


def scalars(observation: dict[str, Any]) -> dict[str, Any]:
    """Return the values that Chainer can average, without the weights that they may come with."""
    items = observation.items()
    values = {key: one[0] if isinstance(one, tuple) and one else one for key, one in items}
    return {k: one for k, one in values.items() if np.isscalar(one) or getattr(one, "ndim", 1) == 0}


class Batches:
    """Finds the training batches of each update, of which an observation holds only the last.

    It stops watching the reports after the first update, unless that trained on several batches.
    """

    def __init__(self, adapter: Adapter, trainer: Any, evaluators: list[str]) -> None:
        tracker = self._tracker = adapter.tracker
        self._trainer, self._evaluators = trainer, evaluators
        self._earlier: list[dict[str, Any]] = []
        #: The position in the data at which each of this update's losses was reported.
        self._loss_positions: list[float | None] = []
        self.is_first_update = True
        self._undo = adapter.undo.enter_context(ExitStack())
        wrap(self._undo, trainer.reporter, "report", self._report)
        self._filter = AdditionFilter.of(tracker)
        self._discards = self._filter.discards
        self._filter.ignore_while(  # an extension of the user's own may evaluate the model
            lambda: not chainer.config.train and tracker.phase == "train", adapter.undo
        )

    def _report(self, original: Callable[..., None], *arguments: Any, **options: Any) -> None:
        reporter, observation = self._trainer.reporter, self._trainer.observation
        if reporter.observation is not observation:
            return original(*arguments, **options)
        new: dict[str, Any] = {}
        with reporter.scope(new):
            original(*arguments, **options)
        if _LOSS in new:
            self._loss_positions.append(getattr(self._trainer.updater, "epoch_detail", None))
        if not observation.keys().isdisjoint(new):
            self._earlier.append({key: observation[key] for key in new if key in observation})
        observation.update(new)

    def end(self, loop: TrainerLoop, last_values: dict[str, Any], steps: int) -> None:
        """Give the loop this update's batches, which have completed so many steps."""
        was_watched = self.is_first_update or self._loss_positions or self._earlier
        earlier = self._take_earlier() if was_watched else ()
        discards_before, self._discards = self._discards, self._filter.discards
        if not steps and self._discards != discards_before:
            loop.is_accumulating = False
            return
        for report in earlier:
            loop.end_batch(split_observation(report, self._evaluators)[0], steps=0)
        loop.end_batch(last_values, steps)

    def _take_earlier(self) -> list[dict[str, Any]]:
        """Return the reports of this update's batches before the last, and forget them."""
        earlier, positions, is_first = self._earlier, self._loss_positions, self.is_first_update
        self._earlier, self._loss_positions, self.is_first_update = [], [], False
        if len(set(positions)) == len(positions) > 1:  # several losses, each from a different batch
            return earlier
        if len(positions) > 1 and "loss" not in coming_step(self._tracker).row:
            Warner.of(self._tracker).warn_once(
                "loss reported twice",
                f"{_LOSS} is reported more than once for one batch, and the last counts, as in "
                "LogReport; run further passes in chainer.report_scope({}), or give the loss "
                "to tracker.add",
            )
        if is_first:
            self._undo.close()
        return []
