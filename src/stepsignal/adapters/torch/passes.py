"""Keeps the losses at trial weights out of a step's loss.

A sharpness-aware optimizer moves the weights, has the loss computed again, and moves them back. No
hook shows that, and it looks like accumulation. So each further loss of a step is held with a
sample of the weights, which is compared with that of the first loss once the window is fetched.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from stepsignal.adapters.torch.shards import is_dtensor, tensors_of
from stepsignal.arrays.pending import Deferred, Derived, shape_of
from stepsignal.rows.additions import Conditional
from stepsignal.rows.values import hold_value

_VALUES_PER_WEIGHT = 64
#: Moving a weight and moving it back may leave a rounding error of this relative size.
_ROUNDING = 5e-7


class Passes:
    """Marks a step's later losses, so that only those at the step's own weights count."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._sampled: list[Any] = []
        #: For each source of the step's losses, a list with the sample of the step's own weights.
        #: If that was not taken at the first loss, the list is empty until the update begins.
        self._own: dict[object, list[Any]] = {}
        #: Whether a step has had several losses. A loop that has one a step is sampled only once.
        self.has_seen_several = False
        self.is_first_step = True

    def screen(self, loss: Any, source: object) -> Any:
        """Return what the step is to hold for a held loss."""
        if source not in self._own:
            is_needed = self.has_seen_several or self.is_first_step
            self._own[source] = self._sample() if is_needed else []
            return loss
        self.has_seen_several = True
        if not isinstance(loss, (float, Deferred)) or shape_of(loss):
            return loss
        own = Derived(list, self._own[source], ())
        return Conditional(loss, Derived(_are_same, [own, *self._sample()], ()))

    def after_other_update(self) -> None:
        """Forget the samples, because another optimizer may have trained the same weights."""
        self._own = {source: [] for source in self._own}

    def before_update(self, has_closure: bool) -> None:
        if self.has_seen_several or has_closure:
            for own in self._own.values():
                own[:] = own or self._sample()

    def end_step(self) -> None:
        self._own, self.is_first_step = {}, False

    def _sample(self) -> list[Any]:
        """Return a list with some held values of a few weights, or an empty one if that fails."""
        try:
            self._sampled = self._sampled or _weights_to_sample(self._optimizer)
            weights = (weight.detach() for weight in self._sampled)
            flat = [(one.to_local() if is_dtensor(one) else one).reshape(-1) for one in weights]
            parts = [one[:: max(1, len(one) // _VALUES_PER_WEIGHT)] for one in flat]
            return [hold_value(torch.cat(parts))]
        except Exception:  # sparse, packed and uninitialized weights each refuse in their own way
            return []


def _weights_to_sample(optimizer: Any) -> list[Any]:
    """Return the last trained weights, one from the middle, and the first bias or norm's scale."""
    weights = [weight for weight in tensors_of(optimizer) if weight.requires_grad]
    vectors = [weight for weight in weights if weight.ndim == 1]
    chosen = dict.fromkeys([*weights[-2:], weights[len(weights) // 2], *vectors[:1]])
    return [weight for weight in chosen if weight.device == weights[-1].device]


def _are_same(parts: list[Any]) -> bool:
    samples = [*parts[0], *parts[1:]]
    if len(samples) < 2 or samples[0].shape != samples[1].shape:
        return True
    with np.errstate(all="ignore"):
        limit = _ROUNDING * np.abs(samples[0]).max(initial=0)
        return not (np.abs(samples[1] - samples[0]) > limit).any()
