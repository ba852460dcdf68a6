"""What the adapters of the trainers on PyTorch have in common."""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from typing import Any, Callable, TypeVar

import torch

from stepsignal.actions.stored import SnapshotManager
from stepsignal.adapters.base import Adapter
from stepsignal.adapters.torch import shards
from stepsignal.adapters.torch.controls import TorchControls
from stepsignal.adapters.torch.states import floats_in, plain
from stepsignal.layers.attached import remade_later
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.weights import WeightHistory
from stepsignal.support.checks import length_or_none
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker

_OF_TRAINER, _TRAINED, _SWAPPED = "stepsignal.trainer", "stepsignal.trained", "stepsignal.swapped"
_PLAIN = (bool, int, float, str, type(None), torch.Tensor, torch.nn.Parameter)
_SAMPLE_SIZE = 1024
_Controls = TypeVar("_Controls", bound="TrainerControls")


class TrainerControls(TorchControls):
    """Also keeps the state of a trainer's callbacks, and minds weights that one of them swaps.

    A validation's report may come before or after the trained weights are back. So a snapshot for
    it gets a copy of the scored ones, and weights restored for it are loaded again afterwards.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__(**objects)
        self._model = self._objects["model"]
        #: What shards the model, if in a way that leaves only the settings within reach.
        self._closed_sharding: str | None = None
        self._trained: list[tuple[Any, Any]] = []  # some parameters, each with its first numbers
        self._scored: dict[str, Any] | None = None
        #: Set by the adapter where a callback may swap them, until `finish_validation`.
        self.may_be_swapped = False
        self._redo: list[Callable[[], None]] = []  # once the trained weights are back
        self._last_trained: dict[str, Any] | None = None  # if the trainer has put others in

    def why_unable(self, operation: str) -> str | None:
        if self._closed_sharding is None or operation in ("scale", "get"):
            return super().why_unable(operation)
        return shards.refusal(self._closed_sharding)

    def check_complete(self) -> None:
        """The trainer has listed its schedulers."""

    def trainers_state(self) -> dict[str, Any]:
        """By name, what the trainer's own checkpoints have besides the controls' objects."""
        raise NotImplementedError

    def load_trainers_state(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def _callbacks_with_averages(self) -> dict[str, Any]:
        """Of `trainers_state`, those that hold tensors in the shape of a trained weight."""
        shapes = {one.shape for one in _trained_weights(self._optimizers)}
        return {
            name: state
            for name, state in self.trainers_state().items()
            if any(one.shape in shapes for one in floats_in(state))
        }

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = super()._states(names)
        if "model" in names:
            if self._scored is not None:
                saved.update(
                    {_SWAPPED: True} if self.has_swapped_weights() else {_TRAINED: saved["model"]}
                )
                saved["model"] = self._scored
            if self._last_trained is not None:
                saved[_TRAINED] = self._last_trained
            own = plain(self.trainers_state())
            saved[_OF_TRAINER] = {name: own[name] if _is_plain(own[name]) else None for name in own}
        return saved

    def _owners_of(self, saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
        owners = super()._owners_of(saved, names)
        has_trained = "model" in names and _TRAINED in saved
        return {**owners, _TRAINED: self._model} if has_trained else owners

    def _take(self, saved: dict[str, Any], names: list[str]) -> None:
        super()._take(saved, names)
        if "model" in names:
            self._take_trained(saved)
        own = saved.get(_OF_TRAINER, {})
        for name in (name for name in own if own[name] is None):
            logger.warning(
                "%s starts afresh: its state is more than tensors and plain data; "
                "keep only those in its state_dict",
                name,
            )
        self.load_trainers_state({name: own[name] for name in own if own[name] is not None})

    def _take_trained(self, saved: dict[str, Any]) -> None:
        """Training goes on from other weights than the model's entry may have."""
        if _TRAINED in saved:
            self._model.load_state_dict(saved[_TRAINED])
        elif _SWAPPED in saved:
            logger.warning(
                "training goes on from weights that were swapped in for a score, since the "
                "snapshot was taken before the swap back; swap back before TrackerCallback's turn"
            )

    def roll_back(self, path: str) -> None:
        self._restore(partial(super().roll_back, path), self.may_be_swapped)  # NaN hides a swap

    def _roll_back_to(self, saved: dict[str, Any], names: list[str]) -> None:
        for name, optimizer in self._named_optimizers.items():
            groups = saved[name]["param_groups"]  # fine-tuning adds some as it goes
            groups += optimizer.state_dict()["param_groups"][len(groups) :]
            optimizer.zero_grad()
        super()._roll_back_to(saved, names)
        self._take_trained(saved)
        for name, now in self._callbacks_with_averages().items():
            self._roll_back_average(name, now, saved.get(_OF_TRAINER, {}).get(name))

    def _roll_back_average(self, name: str, now: Any, saved: Any) -> None:
        """One that had yet to begin then starts from the restored weights."""
        if not (floats_in(saved) or _fill_from(self._model, floats_in(now))):
            logger.warning(
                "%s is not rolled back: the snapshot has none of its tensors; "
                "let it make them before training begins",
                name,
            )
        else:
            self.load_trainers_state({name: saved if floats_in(saved) else now})

    def load_weights(self, path: str) -> None:
        self._restore(partial(super().load_weights, path), self._scored is not None)

    def _restore(self, load: Callable[[], None], is_swapped: bool) -> None:
        load()
        if is_swapped or self._redo:
            self._redo.append(load)
        elif self._trained:
            self.note_trained_weights()

    def note_trained_weights(self) -> None:
        """Before any callback can swap them. It does not wait for the device."""
        sampled = [weight for weight, _ in self._trained]
        if not sampled and self._closed_sharding is None:
            weights = _trained_weights(self._optimizers)
            sampled = weights[:1] + weights[-1:]
        self._trained = [(weight, _sample_of(weight).clone()) for weight in sampled]
        self._scored, self._redo = None, []

    def has_swapped_weights(self) -> bool:
        pairs = ((_sample_of(weight), then) for weight, then in self._trained)
        return not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)

    def note_scored_weights(self) -> None:
        """After a validation's last batch."""
        self._scored = _on_host(self._model) if self.has_swapped_weights() else None

    def finish_validation(self) -> None:
        """The trained weights are back, perhaps over those that an action has restored."""
        redo, self._scored, self._redo = self._redo, None, []
        self.may_be_swapped = False
        for load in redo:
            self._restore(load, is_swapped=False)

    def keep_trained_weights(self) -> None:
        """The trainer is about to end with others, which a last snapshot has as its model."""
        self._last_trained = self._last_trained or _on_host(self._model)


def remade_from_trainer(make: Callable[[Any], _Controls], trainer: Any, model: Any) -> _Controls:
    """Return ``make(trainer)``. After the run, the model is within reach also without that."""

    def make_again(model: Any, trainer: Any = None) -> TorchControls:
        return TorchControls(model=model) if trainer is None else make(trainer)

    return remade_later(make(trainer), make_again, model=model, trainer=trainer)


def before_final_weights(adapter: Adapter, original: Any, *arguments: Any) -> None:
    """Wraps what puts in the best or the averaged weights. `AtEnd` sees them; a resume must not."""
    tracker = adapter.tracker
    if adapter.is_running:
        catch_up(tracker)
        tracker.safe_point()
        if isinstance(tracker.controls, TrainerControls) and uses_snapshots(tracker):
            tracker.controls.keep_trained_weights()
        elif Resumes.of(tracker).templates:  # the user's controls cannot save both
            adapter.end_phases()
    original(*arguments)


def catch_up(tracker: Tracker) -> None:
    """Deliver all rows, and undo a spike among them before the trainer scores or saves it."""
    tracker.flush()
    WeightHistory.of(tracker).hasten_rollback(tracker)


def uses_snapshots(tracker: Tracker) -> bool:
    """Known once training has begun."""
    return SnapshotManager.find(tracker) is not None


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


def _trained_weights(optimizers: list[Any]) -> list[Any]:
    """A subclass of ``Parameter`` may be lazy or packed."""
    weights = (one for each in optimizers for one in shards.tensors_of(each) if one.requires_grad)
    return [one for one in weights if type(one) is torch.nn.Parameter or shards.is_dtensor(one)]


def _fill_from(model: Any, averages: list[Any]) -> bool:
    """Return False unless their shapes show them to be the model's tensors, in its order."""
    weights = list(model.parameters())
    trained = [one for one in weights if one.requires_grad]
    for sources in (floats_in(model.state_dict()), weights, trained):
        if [one.shape for one in sources] == [one.shape for one in averages]:
            for average, source in zip(averages, sources):
                average.data.copy_(source.detach())
            return True
    return False


def _on_host(model: Any) -> Any:
    state = model.state_dict()
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = value.to("cpu", copy=True)
    return state


def _sample_of(weight: Any) -> Any:
    own = weight.detach().to_local() if shards.is_dtensor(weight) else weight.detach()
    return own.reshape(-1)[:_SAMPLE_SIZE]


def _is_plain(state: Any) -> bool:
    """A snapshot must load without running code."""
    if type(state) in (dict, OrderedDict):
        return all(map(_is_plain, state.items()))
    return all(map(_is_plain, state)) if type(state) in (list, tuple) else type(state) in _PLAIN
