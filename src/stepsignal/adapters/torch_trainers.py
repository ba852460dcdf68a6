"""What the adapters of the trainers on PyTorch have in common."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Callable, Mapping, TypeVar

import torch

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.private import actions_needing, refuse_actions, warn_of_lack
from stepsignal.adapters.torch import shards
from stepsignal.adapters.torch.controls import TorchControls
from stepsignal.adapters.torch.states import floats_in, plain
from stepsignal.adapters.torch.wrappers import load_state, state_of
from stepsignal.core.callback import Sink
from stepsignal.core.dispatch import Dispatcher
from stepsignal.layers.attached import remade_later
from stepsignal.layers.protocols import Position
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.signals import Signals
from stepsignal.support.checks import length_or_none
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import decode
from stepsignal.tracker import Tracker

# These are keys in a snapshot.
_OF_TRAINER = "stepsignal.trainer"  # the result of `trainer_state`
_TRAINED = "stepsignal.trained"  # the trained weights, if the model's entry holds others

_PLAIN = (bool, int, float, str, type(None), torch.Tensor, torch.nn.Parameter)
_Controls = TypeVar("_Controls", bound="TrainerControls")


class TrainerControls(TorchControls):
    """Controls that also save a trainer's callbacks, and the weights that one of them swaps in."""

    def __init__(self, **objects: Any) -> None:
        super().__init__(**objects)
        self._model = self._objects["model"]
        #: The name of what shards the model, if the controls can then reach only the settings.
        self._unsupported_sharding: str | None = None
        #: A copy of the weights that were swapped in for a validation, until it has been reported.
        self.scored_weights: dict[str, Any] | None = None
        #: A copy of the trained weights, if the trainer has replaced them at the end of training.
        self._final_trained_weights: dict[str, Any] | None = None

    def why_unable(self, operation: str) -> str | None:
        if self._unsupported_sharding is None or operation in ("scale", "get"):
            return super().why_unable(operation)
        return shards.refusal(self._unsupported_sharding)

    def trained_weights(self) -> list[Any]:
        """Return the optimizers' weights that need gradients, if those are within reach.

        Subclasses of ``Parameter`` are left out, because they may be lazy or packed.
        """
        optimizers = [] if self._unsupported_sharding else self._optimizers
        weights = (one for optimizer in optimizers for one in shards.tensors_of(optimizer))
        return [
            weight
            for weight in weights
            if weight.requires_grad
            and (type(weight) is torch.nn.Parameter or shards.is_dtensor(weight))
        ]

    def check_complete(self) -> None:
        """Look for no schedulers, because the trainer has listed them all."""
        self._watch_unsaved_weights()

    def trainer_state(self) -> dict[str, Any]:
        """Return, by name, what the trainer's checkpoints hold besides the controls' objects."""
        raise NotImplementedError

    def load_trainer_state(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def state_for_branch(self, saved: dict[str, Any], position: Position | None) -> dict[str, Any]:
        """Return a saved `trainer_state` without best scores, patience and paths of checkpoints."""
        raise NotImplementedError

    def _prepare_branch(self, saved: dict[str, Any], position: Position | None) -> None:
        saved[_OF_TRAINER] = self.state_for_branch(saved.get(_OF_TRAINER, {}), position)

    def _callbacks_with_averages(self) -> dict[str, Any]:
        """Return the entries of `trainer_state` with a tensor shaped like a trained weight."""
        shapes = {tensor.shape for tensor in self.trained_weights()}
        return {
            name: state
            for name, state in self.trainer_state().items()
            if any(tensor.shape in shapes for tensor in floats_in(state))
        }

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = super()._states(names)
        if "model" in names:
            if self.scored_weights is not None:
                saved[_TRAINED], saved["model"] = saved["model"], self.scored_weights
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
            load_state(self._model, saved[_TRAINED])

    def _roll_back_to(self, saved: dict[str, Any], names: list[str]) -> None:
        for optimizer in self._optimizers:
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

    def keep_scored_weights(self) -> None:
        """Copy the weights that are being scored, for a snapshot to have as its model."""
        self.scored_weights = self._copy_of_weights(is_on_all_ranks=False)

    def keep_trained_weights(self) -> None:
        """Copy the trained weights, before the trainer replaces them at the end of training.

        A last snapshot has the replacements as its model, and this copy to resume from.
        """
        if self._final_trained_weights is None:
            self._final_trained_weights = self._copy_of_weights(is_on_all_ranks=True)

    def _copy_of_weights(self, is_on_all_ranks: bool) -> Any:
        return on_host(state_of(self._model, is_on_all_ranks))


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
        TrainerLoop(adapter).flush_and_roll_back()
        tracker.safe_point()
        if isinstance(tracker.controls, TrainerControls) and actions_needing(tracker, "save"):
            tracker.controls.keep_trained_weights()
        elif Resumes.of(tracker).templates:  # the user's controls cannot save both sets of weights
            adapter.end_phases()
    original(*arguments)


def has_only_sinks(tracker: Tracker) -> bool:
    """Return whether nothing can steer or save the run, so that the trainer's hooks are enough."""
    callbacks = Dispatcher.of(tracker).callbacks
    are_sinks = all(isinstance(callback, Sink) for callback in callbacks)
    return are_sinks and not Signals.of(tracker).guard.acts_at_end


def can_reach_rest(tracker: Tracker, lack: str | None) -> bool:
    """Return whether nothing lacks to tell when the trainer is at rest. Else refuse, or warn."""
    refuse_actions(tracker, lack, "save", "load", "load_weights", "roll_back")
    warn_if(tracker, lack, "safe points come before the trainer's later callbacks")
    return lack is None


def warn_if(tracker: Tracker, lack: str | None, consequence: str) -> None:
    """Warn once of the consequence, if a private name is lacking."""
    if lack is not None:
        warn_of_lack(tracker, lack, consequence)


def report_saved(tracker: Tracker, state: Mapping[str, Any]) -> None:
    """Report the validation that still waited when the trainer saved this state, if one did."""
    for values in state.get("unreported", ()):
        tracker.report(decode(values))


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


def on_host(state: Any) -> Any:
    """Replace each tensor in a model's state with a copy on the host, and return the state."""
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = value.to("cpu", copy=True)
    return state


def _is_plain(state: Any) -> bool:
    """Return whether the state can be loaded without running code, as a snapshot must."""
    if type(state) in (dict, OrderedDict):
        return all(map(_is_plain, state.items()))
    return all(map(_is_plain, state)) if type(state) in (list, tuple) else type(state) in _PLAIN
