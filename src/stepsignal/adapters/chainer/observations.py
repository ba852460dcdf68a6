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
        source, _, rest = key.partition("/")
        if rest and source in evaluators:
            name = rest[len("main/") :] if rest.startswith("main/") else rest
            metrics[name if source == evaluators[0] else f"{source}/{name}"] = value
        else:
            values[rest if source == "main" and rest and rest not in observation else key] = value
    return values, metrics


class Overwritten:
    """An observation keeps only the last report of a name. This keeps the earlier ones.

    It stops watching after the first update, unless that one trained on several batches.
    """

    def __init__(self, adapter: Adapter, trainer: Any, evaluators: list[str]) -> None:
        self._tracker, self._trainer, self._evaluators = adapter.tracker, trainer, evaluators
        self._undo = adapter.undo.enter_context(ExitStack())
        self._earlier: list[dict[str, Any]] = []
        self._places: list[float | None] = []  # in the data, of each loss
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
            self._places.append(getattr(self._trainer.updater, "epoch_detail", None))
        if not observation.keys().isdisjoint(new):
            self._earlier.append({key: observation[key] for key in new if key in observation})
        observation.update(new)

    def take_micro_batches(self) -> list[dict[str, Any]]:
        """The values of this update's batches before the last."""
        earlier, places, self._earlier, self._places = self._earlier, self._places, [], []
        if len(set(places)) == len(places) > 1:
            self.is_watching = True
            return [split_observation(one, self._evaluators)[0] for one in earlier]
        if len(places) > 1 and "loss" not in coming_step(self._tracker).row:
            Warner.of(self._tracker).warn_once(
                "loss reported twice",
                f"{_LOSS} is reported more than once for one batch, and the last counts, as in "
                "LogReport; run further passes in chainer.report_scope({}), or give the loss "
                "to tracker.add",
            )
        if not self.is_watching:
            self._undo.close()
        return []
