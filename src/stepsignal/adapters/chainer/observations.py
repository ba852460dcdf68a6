"""Reads what is reported to a Chainer trainer."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable

from stepsignal.adapters.base import Adapter, coming_step
from stepsignal.adapters.hooking import wrap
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
            values[
                remainder
                if source == "main" and remainder and remainder not in observation
                else key
            ] = value
    return values, metrics


class OverwrittenReports:
    """Keeps the earlier reports of a name, of which an observation holds only the last.

    It stops watching after the first update, unless that update trained on several batches.
    """

    def __init__(self, adapter: Adapter, trainer: Any, evaluators: list[str]) -> None:
        self._tracker, self._trainer, self._evaluators = adapter.tracker, trainer, evaluators
        self._undo = adapter.undo.enter_context(ExitStack())
        self._earlier: list[dict[str, Any]] = []
        #: The position in the data at which each of this update's losses was reported.
        self._loss_positions: list[float | None] = []
        self.is_watching = False
        wrap(self._undo, trainer.reporter, "report", self._report)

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

    def take_micro_batches(self) -> list[dict[str, Any]]:
        """Return the values of this update's batches before the last, and forget them."""
        earlier, positions, self._earlier, self._loss_positions = (
            self._earlier,
            self._loss_positions,
            [],
            [],
        )
        if len(set(positions)) == len(positions) > 1:  # several losses, each from a different batch
            self.is_watching = True
            return [split_observation(report, self._evaluators)[0] for report in earlier]
        if len(positions) > 1 and "loss" not in coming_step(self._tracker).row:
            Warner.of(self._tracker).warn_once(
                "loss reported twice",
                f"{_LOSS} is reported more than once for one batch, and the last counts, as in "
                "LogReport; run further passes in chainer.report_scope({}), or give the loss "
                "to tracker.add",
            )
        if not self.is_watching:
            self._undo.close()
        return []
