"""Keeps a validation's reports until the trainer has its trained weights again.

Another callback may swap an average of the weights in for a validation. A snapshot for the score
must then hold both: the scored weights as its model, and the trained ones to resume from.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import actions_needing
from stepsignal.adapters.scored import ScoredWeights
from stepsignal.adapters.torch import shards
from stepsignal.adapters.torch_trainers import TrainerControls
from stepsignal.core.progress import Warner
from stepsignal.layers.attached import Attached
from stepsignal.layers.rest import Rest
from stepsignal.layers.signals import Signals
from stepsignal.support.json_safe import encode_scalars

_SAMPLE_SIZE = 1024


class Validation:
    """The reports that wait, the weights that they are about, and a sample of the trained ones."""

    def __init__(self, adapter: Adapter, controls: TrainerControls, model: Any) -> None:
        self._adapter, self._controls, tracker = adapter, controls, adapter.tracker
        #: The values of each report that waits, under their full names.
        self.reports = adapter.waiting_reports
        #: Give these to `Adapter.begin_training`. They serve controls that are the user's own.
        self.trainer_states: list[ScoredWeights] = []
        self._is_saved = bool(actions_needing(tracker, "save"))
        is_restored = bool(actions_needing(tracker, "load_weights", "roll_back"))
        self._swaps_matter = self._is_saved or is_restored or Signals.of(tracker).guard.acts_at_end
        if Attached.of(tracker).own_controls is not None:
            self.trainer_states.append(ScoredWeights(partial(_tensors_of, model), _read, _write))
        #: Up to two parameters, each with a copy of its first trained values.
        self._samples: list[tuple[Any, Any]] = []
        self._has_noted_scored = False

    def note_trained_weights(self) -> None:
        """Sample the weights, before any callback can swap them. This does not wait."""
        sampled = [weight for weight, _ in self._samples]
        if not sampled and self._swaps_matter:
            weights = self._controls.trained_weights()
            sampled = weights[:1] + weights[-1:]
        self._samples = [(weight, _sample_of(weight).clone()) for weight in sampled]

    def is_swapped(self, counting_nan: bool = False) -> bool:
        """Return whether the weights differ from the sample. A NaN in both may hide that."""
        if not Rest.of(self._adapter.tracker).is_awaited:
            return False  # at rest they are the trained ones, which an action may have replaced
        pairs = ((_sample_of(weight), sample) for weight, sample in self._samples)
        return not all(torch.allclose(*pair, 0, 0, equal_nan=not counting_nan) for pair in pairs)

    def is_swapped_on_any_rank(self, counting_nan: bool = False) -> bool:
        """Return the same on all ranks, of which some may hold no part of the sampled weights."""
        group, is_swapped = self._adapter.tracker.group, self.is_swapped(counting_nan)
        must_agree = self._swaps_matter and group.size > 1
        return bool(group.exchange(is_swapped, any)) if must_agree else is_swapped

    def note_scored_weights(self) -> None:
        """Copy the weights once, if they are swapped. Call it while batches are being scored."""
        is_first, self._has_noted_scored = not self._has_noted_scored, True
        if not (is_first and self._is_saved and self.is_swapped()):
            return
        if not self.trainer_states:
            self._controls.keep_scored_weights()
        elif self._controls.is_sharded():
            message = "the scored weights of a sharded model are not saved; drop Tracker's controls"
            Warner.of(self._adapter.tracker).warn_once("scored shards", message)
        else:
            self.trainer_states[0].note()

    def report(self) -> None:
        """Make the reports that wait."""
        while self.reports:
            self._adapter.tracker.report(self._adapter.recordable(self.reports.pop(0)))

    def report_and_act(self, loop: TrainerLoop) -> None:
        """Make the reports that wait, and then the actions. The trained weights must be back."""
        self.report()
        self.forget_scored_weights()
        loop.at_rest(is_safe_point=False)

    def forget_scored_weights(self) -> None:
        """Drop the copy. Call it after the validation's phase, whose end may report too."""
        self._has_noted_scored, self._controls.scored_weights = False, None
        for state in self.trainer_states:
            state.forget()

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint of the trainer's needs, so as not to lose the validation."""
        saved = [
            encode_scalars({name: _as_number(value) for name, value in values.items()})
            for values in self.reports
        ]
        return {"unreported": saved} if saved else {}


def _as_number(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _sample_of(weight: Any) -> Any:
    local = weight.detach().to_local() if shards.is_dtensor(weight) else weight.detach()
    return local.reshape(-1)[:_SAMPLE_SIZE]


def _tensors_of(model: Any) -> dict[str, Any]:
    return {name: one for name, one in model.state_dict().items() if type(one) is torch.Tensor}


def _read(tensor: Any) -> Any:
    """Return a tensor's bytes, since NumPy lacks some of PyTorch's types."""
    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _write(tensor: Any, data: Any) -> None:
    tensor.copy_(torch.from_numpy(data).view(tensor.dtype).reshape(tensor.shape))
