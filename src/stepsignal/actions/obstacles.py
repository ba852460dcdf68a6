"""Finds the reasons why the state of this step must not be saved."""

from __future__ import annotations

from typing import Callable, Mapping

from stepsignal.layers.health import WeightCheck
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.weights import Replacement, WeightHistory
from stepsignal.rows.finite import is_finite
from stepsignal.rows.names import names_of_losses
from stepsignal.tracker import Tracker

_SCORED_WEIGHTS_REPLACED = (
    "RestoreWeights has replaced the weights that were scored; "
    "to save them first, set that Snapshot's priority to 1"
)


def why_weights_are_replaced(tracker: Tracker, has_scores: bool) -> str | None:
    """Return a reason not to save if the weights have been replaced, or are about to be."""
    weights, row = WeightHistory.of(tracker), tracker.trigger_row
    is_rolled_back = weights.has_spiked
    if has_scores and row is not None:
        if weights.were_replaced_since_firing(tracker, Replacement.RESTORE):
            return _SCORED_WEIGHTS_REPLACED
        is_row_older = weights.were_replaced_since_firing(tracker, Replacement.ROLLBACK)
        is_rolled_back = is_row_older or weights.is_undone(row["phase"], row["step"])
    return "its training is rolled back" if is_rolled_back else None


class FiniteCheck:
    """Checks a state of this step for NaN. It keeps no tracker, so the worker may use it."""

    def __init__(self, tracker: Tracker) -> None:
        self._weight_check = WeightCheck.of(tracker)
        is_just_rolled_back = WeightHistory.of(tracker).rolled_back_at == tracker.step
        latest = {} if is_just_rolled_back else tracker.latest
        step_names = [name for name in latest if not name.startswith(("eval/", "test/", "epoch/"))]
        has_bad_loss = not all(is_finite(latest[name]) for name in names_of_losses(step_names))
        self._has_bad_value = has_bad_loss or RunOutcome.of(tracker).has_diverged

    def why_not_finite(
        self, find_non_finite: Callable[[], Mapping[str, float] | None]
    ) -> str | None:
        """Return a reason not to save if that function finds NaN or an infinity in the state.

        If it cannot tell, the latest training losses decide.
        """
        broken = self._weight_check.broken_by(find_non_finite)
        if broken is None:
            return "a value is not finite" if self._has_bad_value else None
        return next((f"{name} holds {value}" for name, value in broken.items()), None)
