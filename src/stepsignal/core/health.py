"""Tells divergence from an update that was skipped, as a loss scaler skips one that overflows.

Either shows as a loss that is not finite. The weights tell them apart under any framework: after
divergence they are not finite either. They are looked at only then, and before a save.
"""

from __future__ import annotations

import cmath
import math
from contextlib import suppress
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from stepsignal.core.controls import Controls
from stepsignal.support import checks
from stepsignal.support.errors import logger

#: So many values in a row that are not finite mean divergence, whatever the weights are.
MOST_SKIPS_IN_A_ROW = 20


def is_finite(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "fc" or bool(np.isfinite(value).all())
    return not isinstance(value, (float, complex)) or cmath.isfinite(value)


def are_finite(values: Sequence[Any]) -> bool:
    with suppress(TypeError, OverflowError):  # the usual column is cleared by one call
        if np.ndarray not in map(type, values) and cmath.isfinite(sum(values)):
            return True
    return all(map(is_finite, values))


def names_of_losses(names: Collection[str]) -> list[str]:
    """Return "loss" if that is among the names, and otherwise those that end in "/loss"."""
    return ["loss"] if "loss" in names else [name for name in names if name.endswith("/loss")]


class WeightCheck:
    """Looks for NaN and infinities in the trained weights and the optimizer's state."""

    def __init__(self) -> None:
        #: The weights that had a negative infinity before training. It masks a choice there.
        self._masks: set[str] | None = None
        #: Set by an adapter that has seen a loss scaler which the controls were not given.
        self.has_seen_scaler = False

    def note_masks(self, controls: Controls, is_other_model: bool) -> None:
        if self._masks is None or is_other_model:
            self._masks = set()
            found = self.find_broken(controls) or {}
            self._masks = {name for name, value in found.items() if value == -math.inf}

    def find_broken(self, controls: Controls | None) -> Mapping[str, float] | None:
        """Return what is not finite, by name; or None if the controls cannot tell."""
        try:
            found = None if controls is None else controls.find_non_finite()
        except Exception:
            logger.info("the weights could not be checked, so the loss decides", exc_info=True)
            return None
        masks = self._masks or ()
        return found and {
            name: value for name, value in found.items() if name not in masks or value != -math.inf
        }


def has_finite_weights(tracker: Any) -> bool:
    """Return False if some are not finite, or if the controls cannot tell."""
    controls = tracker.controls
    if controls is not None and tracker.internals.state.is_mid_step:
        # They cannot be read now. If they are broken, the next window's losses will show it.
        return checks.overrides(controls, Controls, "find_non_finite")
    return bool(tracker.internals.weight_check.find_broken(controls) == {})


def has_loss_scaler(tracker: Any) -> bool:
    controls = tracker.controls
    return bool(
        tracker.internals.weight_check.has_seen_scaler or (controls and controls.has_loss_scaler())
    )


class Skips:
    """Follows one name's values from window to window, to find those that mean divergence."""

    def __init__(self) -> None:
        self._in_a_row = 0
        #: Whether the weights were finite when they were last looked at.
        self.had_finite_weights = False

    def harmless(self, tracker: Any, values: Sequence[Any]) -> set[int]:
        """Take in the next values. Return the places of those that are of skipped updates."""
        if are_finite(values):
            self._in_a_row = 0
            return set()
        places, self.had_finite_weights = set(), has_finite_weights(tracker)
        for place, value in enumerate(values):
            self._in_a_row = 0 if is_finite(value) else self._in_a_row + 1
            if self.had_finite_weights and 0 < self._in_a_row < MOST_SKIPS_IN_A_ROW:
                places.add(place)
        return places
