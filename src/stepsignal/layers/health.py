"""Tells divergence from an update that was skipped, as a loss scaler skips one that overflows.

Either shows as a loss that is not finite. The weights tell them apart under any framework: after
divergence they are not finite either. They are looked at only then, and before a save.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, Sequence

from stepsignal.controls import Controls
from stepsignal.core.layer import Layer
from stepsignal.layers.interruptions import Interruptions
from stepsignal.rows.finite import are_finite, is_finite
from stepsignal.support import checks
from stepsignal.support.errors import logger

#: So many values in a row that are not finite mean divergence, whatever the weights are.
MOST_SKIPS_IN_A_ROW = 20


class WeightCheck(Layer):
    """Looks for NaN and infinities in the trained weights and the optimizer's state."""

    def __init__(self, interruptions: Interruptions) -> None:
        self._interruptions = interruptions
        #: The names of the weights that held a negative infinity before training. Such a value is
        #: put there on purpose, as in an attention mask. It is None until they are first looked at.
        self._masks: set[str] | None = None
        self._has_seen_scaler = False

    def note_masks(self, controls: Controls, is_other_model: bool) -> None:
        """Before training, note the weights whose negative infinities are no sign of divergence."""
        if self._masks is None or is_other_model:
            self._masks = set()
            found = self.find_broken(controls) or {}
            self._masks = {name for name, value in found.items() if value == -math.inf}

    def note_loss_scaler(self) -> None:
        """Note that an adapter has seen a loss scaler which the controls were not given."""
        self._has_seen_scaler = True

    def find_broken(self, controls: Controls | None) -> Mapping[str, float] | None:
        """Return what is not finite, by name; or None if the controls cannot tell."""
        return None if controls is None else self.broken_by(controls.find_non_finite)

    def broken_by(
        self, find_non_finite: Callable[[], Mapping[str, float] | None]
    ) -> Mapping[str, float] | None:
        """Return what that check finds, without the masks. Any thread may call this."""
        try:
            found = find_non_finite()
        except Exception:
            logger.info("the weights could not be checked, so the loss decides", exc_info=True)
            return None
        if found is None:
            return None
        masks = self._masks or ()
        return {
            name: value for name, value in found.items() if name not in masks or value != -math.inf
        }

    def has_finite_weights(self, controls: Controls | None) -> bool:
        """Return False if some are not finite, or if the controls cannot tell."""
        if controls is not None and self._interruptions.is_mid_step:
            # They cannot be read now. If they are broken, the next window's losses will show it.
            return checks.overrides(controls, Controls, "find_non_finite")
        return self.find_broken(controls) == {}

    def has_loss_scaler(self, controls: Controls | None) -> bool:
        return self._has_seen_scaler or (controls is not None and bool(controls.has_loss_scaler()))

    # Hooks

    def skips_updates(self, tracker: Any) -> bool:
        controls = tracker.controls
        return self.has_loss_scaler(controls) and self.has_finite_weights(controls)


class Skips:
    """Follows one name's values from window to window, to find those that mean divergence."""

    def __init__(self) -> None:
        self._in_a_row = 0
        #: Whether the weights were finite when they were last looked at.
        self.had_finite_weights = False

    def harmless(self, tracker: Any, values: Sequence[Any]) -> set[int]:
        """Take in the next values. Return the indices of those that are of skipped updates."""
        if are_finite(values):
            self._in_a_row = 0
            return set()
        self.had_finite_weights = WeightCheck.of(tracker).has_finite_weights(tracker.controls)
        indices = set()
        for index, value in enumerate(values):
            self._in_a_row = 0 if is_finite(value) else self._in_a_row + 1
            if self.had_finite_weights and 0 < self._in_a_row < MOST_SKIPS_IN_A_ROW:
                indices.add(index)
        return indices
