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

# These are keys in a snapshot.
_OF_TRAINER = "stepsignal.trainer"  # the result of `trainer_state`
_TRAINED = "stepsignal.trained"  # the trained weights, if the model's entry holds others
_SWAPPED = "stepsignal.swapped"  # present if the trained weights were not there to be saved

_PLAIN = (bool, int, float, str, type(None), torch.Tensor, torch.nn.Parameter)
_SAMPLE_SIZE = 1024
_Controls = TypeVar("_Controls", bound="TrainerControls")


class TrainerControls(TorchControls):
    """Controls that also save a trainer's callbacks, and handle weights that one of them swaps.

    A validation's report may come before or after the trained weights are swapped back. So a
    snapshot for that report gets a copy of the scored weights, and weights that an action restores
    are loaded again after the swap back.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__(**objects)
        self._model = self._objects["model"]
        #: The name of what shards the model, if the controls can then reach only the settings.
        self._unsupported_sharding: str | None = None
        #: Up to two parameters, each with a copy of its first trained values.
        self._samples: list[tuple[Any, Any]] = []
        #: A copy of the weights that the validation has scored, if they were swapped in.
        self._scored: dict[str, Any] | None = None
        #: The adapter sets it if a callback may swap the weights. `finish_validation` clears it.
        self.may_be_swapped = False
        #: The loads to repeat once the trained weights are swapped back.
        self._redo: list[Callable[[], None]] = []
        #: A copy of the trained weights, if the trainer has replaced them at the end of training.
        self._final_trained_weights: dict[str, Any] | None = None

    def why_unable(self, operation: str) -> str | None:
        if self._unsupported_sharding is None or operation in ("scale", "get"):
            return super().why_unable(operation)
        return shards.refusal(self._unsupported_sharding)

    def check_complete(self) -> None:
        """Check nothing, because the trainer has listed all its schedulers."""

    def trainer_state(self) -> dict[str, Any]:
        """Return, by name, what the trainer's checkpoints hold besides the controls' objects."""
        raise NotImplementedError

    def load_trainer_state(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def _callbacks_with_averages(self) -> dict[str, Any]:
        """Return the entries of `trainer_state` with a tensor shaped like a trained weight."""
        shapes = {tensor.shape for tensor in _trained_weights(self._optimizers)}
        return {
            name: state
            for name, state in self.trainer_state().items()
            if any(tensor.shape in shapes for tensor in floats_in(state))
        }

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = super()._states(names)
        if "model" in names:
            if self._scored is not None:
                if self.has_swapped_weights():
                    saved[_SWAPPED] = True
                else:
                    saved[_TRAINED] = saved["model"]
                saved["model"] = self._scored
            if self._final_trained_weights is not None:
                saved[_TRAINED] = self._final_trained_weights
            states = plain(self.trainer_state())
            saved[_OF_TRAINER] = {
                name: states[name] if _is_plain(states[name]) else None for name in states
            }
        return saved

    def _owners_of(self, saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
        owners = super()._owners_of(saved, names)
        has_trained = "model" in names and _TRAINED in saved
        return {**owners, _TRAINED: self._model} if has_trained else owners

    def _load_objects(self, saved: dict[str, Any], names: list[str]) -> None:
        super()._load_objects(saved, names)
        if "model" in names:
            self._load_trained_weights(saved)
        states = saved.get(_OF_TRAINER, {})
        for name in (name for name in states if states[name] is None):
            logger.warning(
                "%s starts afresh: its state is more than tensors and plain data; "
                "keep only those in its state_dict",
                name,
            )
        self.load_trainer_state({name: states[name] for name in states if states[name] is not None})

    def _load_trained_weights(self, saved: dict[str, Any]) -> None:
        """Load the trained weights, if the snapshot's model entry holds other ones."""
        if _TRAINED in saved:
            self._model.load_state_dict(saved[_TRAINED])
        elif _SWAPPED in saved:
            logger.warning(
                "training goes on from weights that were swapped in for a score, since the "
                "snapshot was taken before the swap back; swap back before TrackerCallback's turn"
            )

    def roll_back(self, path: str) -> None:
        # Weights that are NaN hide a swap, so a swap that is possible counts as one.
        self._restore(partial(super().roll_back, path), self.may_be_swapped)

    def _roll_back_to(self, saved: dict[str, Any], names: list[str]) -> None:
        for name, optimizer in self._named_optimizers.items():
            groups = saved[name]["param_groups"]  # fine-tuning may have added groups since then
            groups += optimizer.state_dict()["param_groups"][len(groups) :]
            optimizer.zero_grad()
        super()._roll_back_to(saved, names)
        self._load_trained_weights(saved)
        for name, current in self._callbacks_with_averages().items():
            self._roll_back_average(name, current, saved.get(_OF_TRAINER, {}).get(name))

    def _roll_back_average(self, name: str, current: Any, saved: Any) -> None:
        """Roll back a callback that keeps an average of the weights.

        If the average had not begun when the snapshot was saved, it starts from the restored
        weights.
        """
        if not (floats_in(saved) or _fill_from(self._model, floats_in(current))):
            logger.warning(
                "%s is not rolled back: the snapshot has none of its tensors; "
                "let it make them before training begins",
                name,
            )
        else:
            self.load_trainer_state({name: saved if floats_in(saved) else current})

    def load_weights(self, path: str) -> None:
        self._restore(partial(super().load_weights, path), self._scored is not None)

    def _restore(self, load: Callable[[], None], is_swapped: bool) -> None:
        """Call ``load``, and queue it to run again if a swap back may overwrite what it loaded."""
        load()
        if is_swapped or self._redo:
            self._redo.append(load)
        elif self._samples:
            self.note_trained_weights()

    def note_trained_weights(self) -> None:
        """Sample the trained weights, so that a swap can be detected later.

        Call it before any callback can swap them. It does not wait for the device.
        """
        sampled = [weight for weight, _ in self._samples]
        if not sampled and self._unsupported_sharding is None:
            weights = _trained_weights(self._optimizers)
            sampled = weights[:1] + weights[-1:]
        self._samples = [(weight, _sample_of(weight).clone()) for weight in sampled]
        self._scored, self._redo = None, []

    def has_swapped_weights(self) -> bool:
        pairs = ((_sample_of(weight), sample) for weight, sample in self._samples)
        return not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)

    def note_scored_weights(self) -> None:
        """Copy the weights if they are swapped. Call it after a validation's last batch."""
        self._scored = _on_host(self._model) if self.has_swapped_weights() else None

    def finish_validation(self) -> None:
        """Repeat any restore that the swap back to the trained weights may have overwritten."""
        redo, self._scored, self._redo = self._redo, None, []
        self.may_be_swapped = False
        for load in redo:
            self._restore(load, is_swapped=False)

    def keep_trained_weights(self) -> None:
        """Copy the trained weights, before the trainer replaces them at the end of training.

        A last snapshot has the replacements as its model, and this copy to resume from.
        """
        self._final_trained_weights = self._final_trained_weights or _on_host(self._model)


def remade_from_trainer(make: Callable[[Any], _Controls], trainer: Any, model: Any) -> _Controls:
    """Return ``make(trainer)``, as controls that a closed tracker can drop and make again.

    If the trainer is gone by then, the new controls have only the model.
    """

    def make_again(model: Any, trainer: Any = None) -> TorchControls:
        return TorchControls(model=model) if trainer is None else make(trainer)

    return remade_later(make(trainer), make_again, model=model, trainer=trainer)


def before_final_weights(adapter: Adapter, original: Any, *arguments: Any) -> None:
    """Wrap the method with which a trainer puts in its best or averaged weights at the end.

    `AtEnd` sees those weights, but a resumed run must not train from them.
    """
    tracker = adapter.tracker
    if adapter.is_running:
        flush_and_roll_back(tracker)
        tracker.safe_point()
        if isinstance(tracker.controls, TrainerControls) and uses_snapshots(tracker):
            tracker.controls.keep_trained_weights()
        elif Resumes.of(tracker).templates:  # the user's controls cannot save both sets of weights
            adapter.end_phases()
    original(*arguments)


def flush_and_roll_back(tracker: Tracker) -> None:
    """Deliver all rows, and undo a spike among them before the trainer scores or saves it."""
    tracker.flush()
    WeightHistory.of(tracker).hasten_rollback(tracker)


def uses_snapshots(tracker: Tracker) -> bool:
    """Return whether the run saves or loads snapshots. That is known once training has begun."""
    return SnapshotManager.find(tracker) is not None


def warn_of_stream(tracker: Tracker, loader: Any) -> None:
    """Warn, after a resume, if the data may be a stream that has lost its position.

    Only data that is read by index is sure to start again with each epoch.
    """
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
    """Return the optimizers' weights that need gradients.

    Subclasses of ``Parameter`` are left out, because they may be lazy or packed.
    """
    weights = (
        weight
        for optimizer in optimizers
        for weight in shards.tensors_of(optimizer)
        if weight.requires_grad
    )
    return [
        weight
        for weight in weights
        if type(weight) is torch.nn.Parameter or shards.is_dtensor(weight)
    ]


def _fill_from(model: Any, averages: list[Any]) -> bool:
    """Copy the model's tensors into ``averages``, and return whether that was possible.

    It is possible only if their shapes match those of the model's tensors, in the same order.
    """
    weights = list(model.parameters())
    trained = [tensor for tensor in weights if tensor.requires_grad]
    for sources in (floats_in(model.state_dict()), weights, trained):
        if [tensor.shape for tensor in sources] == [tensor.shape for tensor in averages]:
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
    local = weight.detach().to_local() if shards.is_dtensor(weight) else weight.detach()
    return local.reshape(-1)[:_SAMPLE_SIZE]


def _is_plain(state: Any) -> bool:
    """Return whether the state can be loaded without running code, as a snapshot must."""
    if type(state) in (dict, OrderedDict):
        return all(map(_is_plain, state.items()))
    return all(map(_is_plain, state)) if type(state) in (list, tuple) else type(state) in _PLAIN
