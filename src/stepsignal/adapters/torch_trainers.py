"""What the adapters of the trainers on PyTorch have in common."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch

from stepsignal.actions.stored import Ledger
from stepsignal.adapters.torch.controls import TorchControls
from stepsignal.adapters.torch.states import plain
from stepsignal.core.tracker import Tracker
from stepsignal.support.checks import length_or_none
from stepsignal.support.errors import logger

_OF_TRAINER = "stepsignal.trainer"
_PLAIN = (bool, int, float, str, type(None), torch.Tensor, torch.nn.Parameter)
_SAMPLE_SIZE = 1024


class TrainerControls(TorchControls):
    """Also keeps the state of a trainer's callbacks, and minds weights that one of them swaps.

    A validation's report may come before or after the trained weights are back. So a snapshot for
    it gets a copy of the scored ones, and weights restored for it are loaded again afterwards.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__(**objects)
        self._model = self._objects["model"]
        self._trained: list[tuple[Any, Any]] = []  # some parameters, each with its first numbers
        self._scored: dict[str, Any] | None = None
        self._restored_from: str | None = None

    def trainers_state(self) -> dict[str, Any]:
        """By name, what the trainer's own checkpoints have besides the controls' objects."""
        raise NotImplementedError

    def load_trainers_state(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = super()._states(names)
        if "model" in names:
            saved["model"] = self._scored or saved["model"]
            own = plain(self.trainers_state())
            saved[_OF_TRAINER] = {name: own[name] if _is_plain(own[name]) else None for name in own}
        return saved

    def _take(self, saved: dict[str, Any], names: list[str]) -> None:
        super()._take(saved, names)
        own = saved.get(_OF_TRAINER, {})
        for name in (name for name in own if own[name] is None):
            logger.warning("%s starts afresh: its state is more than tensors and plain data", name)
        self.load_trainers_state({name: own[name] for name in own if own[name] is not None})

    def load_weights(self, path: str) -> None:
        super().load_weights(path)
        if self._scored is not None:
            self._restored_from = path
        elif self._trained:
            self.note_trained_weights()

    def note_trained_weights(self) -> None:
        """Before any callback can swap them. It does not wait for the device."""
        sampled = [weight for weight, _ in self._trained] or _first_and_last(self._optimizers)
        self._trained = [(weight, _sample_of(weight).clone()) for weight in sampled]
        self._scored = self._restored_from = None

    def has_swapped_weights(self) -> bool:
        return not all(torch.equal(_sample_of(weight), then) for weight, then in self._trained)

    def note_scored_weights(self) -> None:
        """After a validation's last batch."""
        self._scored = None
        if self.has_swapped_weights():
            self._scored = self._model.state_dict()
            for name, value in self._scored.items():
                if isinstance(value, torch.Tensor):
                    self._scored[name] = value.to("cpu", copy=True)

    def finish_validation(self) -> None:
        """The trained weights are back, perhaps over those that an action has restored."""
        path, self._scored, self._restored_from = self._restored_from, None, None
        if path is not None:
            self.load_weights(path)


def uses_snapshots(tracker: Tracker) -> bool:
    """Known once training has begun."""
    return Ledger in tracker.internals.shared


def warn_of_stream(tracker: Tracker, loader: Any) -> None:
    """After a resume. Only data that is read by index is sure to start again with each epoch."""
    data = getattr(loader, "dataset", loader)
    is_stream = isinstance(data, torch.utils.data.IterableDataset) or length_or_none(loader) is None
    if tracker.epoch and (is_stream or not hasattr(data, "__getitem__")):
        logger.warning(
            "%s is opened afresh at epoch %d; if it goes on from epoch to epoch, its position is "
            "lost, so let its order depend on the epoch alone",
            type(data).__name__,
            tracker.epoch,
        )


def _first_and_last(optimizers: list[Any]) -> list[Any]:
    """Of the trained parameters. A subclass may be lazy, packed or spread over the ranks."""
    weights = (one for each in optimizers for group in each.param_groups for one in group["params"])
    trained = [one for one in weights if type(one) is torch.nn.Parameter and one.requires_grad]
    return trained[:1] + trained[-1:]


def _sample_of(weight: Any) -> Any:
    return weight.detach().reshape(-1)[:_SAMPLE_SIZE]


def _is_plain(state: Any) -> bool:
    """A snapshot must load without running code."""
    if type(state) in (dict, OrderedDict):
        return all(map(_is_plain, state.items()))
    return all(map(_is_plain, state)) if type(state) in (list, tuple) else type(state) in _PLAIN
