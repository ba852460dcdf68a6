"""Saves and loads a whole trainer, including the state that Chainer's own snapshots leave out."""

from __future__ import annotations

import io
import os
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import numpy as np
from chainer.serializers import NpzDeserializer
from chainer.training.triggers import EarlyStoppingTrigger

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.chainer import branching, internals, weights
from stepsignal.adapters.chainer.attributes import MAIN_ITERATOR, Attributes, saved_attributes
from stepsignal.adapters.chainer.npz import as_arrays, copies_of, write_npz
from stepsignal.adapters.chainer.observations import scalars
from stepsignal.adapters.chainer.position import catch_up
from stepsignal.adapters.hooking import replace
from stepsignal.adapters.loop import TrainerLoop
from stepsignal.adapters.settings import kind_of_state
from stepsignal.layers.protocols import TrainerState
from stepsignal.staging.buffers import HostBuffers
from stepsignal.support.memory import NoRoomError

TRACKER_KEY = "stepsignal_tracker"
_SETTINGS, _RANDOM, _STOP = "stepsignal/settings/", "stepsignal/random/", "stepsignal/stop/"
_OBSERVED, _PASS, _STOPPED = "stepsignal/observation/", "stepsignal/pass/", "stepsignal/stopped"
_KINDS = "stepsignal/kinds/"


class TrainerFile(TrainerState):
    """Writes a trainer's state to an ``.npz`` file, and reads it back, without pickle.

    As a `TrainerState`, it adds that file to the snapshots of controls that know only the model.
    """

    def __init__(self, trainer: Any, loop: TrainerLoop | None = None) -> None:
        self._trainer, self._stop_trigger, self._loop = trainer, trainer.stop_trigger, loop
        self.attributes = Attributes(trainer)
        #: Holds the trainer's copy beside other controls, which use up the run's own buffers.
        self.buffers = HostBuffers()
        #: Whether the stop trigger has fired, in this process and in the one that saved. A trigger
        #: that has a state may not fire a second time.
        self.has_stopped = self.had_stopped = False
        #: The counters of a main iterator of the user's own, as they were when this epoch began.
        self.pass_start: dict[str, Any] = {}
        #: Whether the extensions after ours had yet to run, as in release 0.2's save for a score.
        self.is_mid_iteration = False
        #: Whether the last load began a branch, and the names of the parts that it left alone.
        self.is_branch = False
        self._not_loaded: set[str] = set()

    def note_pass(self, adapter: Adapter) -> None:
        """As an epoch begins, note what resume.py needs to draw its batches again."""
        iterator = self.attributes.owners.get(MAIN_ITERATOR)
        if getattr(iterator, "epoch_detail", None) == adapter.tracker.epoch:
            self.pass_start = {"epoch": adapter.tracker.epoch, **weights.numbers_of(iterator)}
            adapter.before_pass(skipping=False)

    @contextmanager
    def saving(self, path: str) -> Iterator[Callable[[], object]]:
        """Copy the trainer after the controls' turn. If no copy may be made, write it at once."""
        path = f"{path}.trainer.npz"
        copies: list[dict[str, Any]] = []
        yield lambda: write_npz(path, copies[0]) if copies else None
        try:
            self.buffers.check_room(0)
            copies += self.copy(self.buffers)
        except NoRoomError:
            self.save(path)

    def restore(self, operation: str, path: str) -> None:
        if operation != "load_weights" and os.path.exists(f"{path}.trainer.npz"):
            getattr(self, operation)(f"{path}.trainer.npz")  # release 0.1 wrote no such file

    def branch(self, path: str) -> None:
        self.load(path, is_branch=True)

    def why_unsavable(self) -> str | None:
        """Try to serialize the trainer, without copying its arrays, and return what went wrong."""
        found: dict[str, Any] = {}
        try:
            self._serialize(weights.Collector(found))
            as_arrays({key: one for key, one in found.items() if not hasattr(one, "device")})
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            return (
                f"the trainer cannot be serialized: {error!r}; store only numbers, text and "
                "arrays, and give a MultiprocessIterator an order_sampler, not shuffle=False"
            )
        return None

    def save(self, path: str) -> None:
        write_npz(path, self._state())

    def copy(self, buffers: HostBuffers, *others: dict[str, Any]) -> list[dict[str, Any]]:
        """Return a copy of the arrays that `save` writes, and then one of each of the others."""
        return copies_of(buffers, self._state(), *others)

    def _state(self) -> dict[str, Any]:
        """Return the file's arrays by key. They may share their memory with the trainer."""
        # The observation is saved for the stop trigger, which has yet to see it.
        found = {_OBSERVED + key: one for key, one in scalars(self._trainer.observation).items()}
        found.update((key, getattr(owner, name)) for key, owner, name in self._settings())
        found.update((_PASS + name, number) for name, number in self.pass_start.items())
        found.update((_KINDS + name, kind) for name, kind in self._kinds().items())
        self._serialize(weights.Collector(found))
        if "stop_trigger" in self._save_rank(found) and self.has_stopped:
            found[_STOPPED] = self.attributes.settings_of("stop_trigger")
        return as_arrays(found)

    def load(self, path: str, is_branch: bool = False) -> None:
        trainer, self.is_branch = self._trainer, is_branch
        self._not_loaded = branching.parts_that_start_afresh(trainer) if is_branch else set()
        with np.load(path, allow_pickle=False) as saved:
            deserializer = NpzDeserializer(saved, strict=False, ignore_names=self._ignored(saved))
            with ExitStack() as undo:  # the script's extensions may differ from the saved ones
                internals.hide_extensions(undo, trainer)
                self._serialize(deserializer)
            watched = saved_attributes(saved)["owners"]
            for name, part in internals.extensions_and_triggers(trainer).items():
                if name in self._not_loaded:
                    continue
                if name not in watched:
                    catch_up(trainer, part)
                if any(key.startswith(f"{name}/") for key in saved) and hasattr(part, "serialize"):
                    internals.forget_value_of_shift(part)
                    part.serialize(deserializer[name])
            self._load_rank(saved)
            for key, owner, name in self._settings():
                if key in saved and (not is_branch or name in internals.loss_scaling_names(owner)):
                    setattr(owner, name, saved[key].item())
            is_patient = isinstance(self._stop_trigger, EarlyStoppingTrigger)
            if _under(saved, _STOP) and is_patient and not is_branch:
                internals.load_patience(self._stop_trigger, deserializer[_STOP])
            trainer.observation = {key: one[()] for key, one in _under(saved, _OBSERVED).items()}
            self.pass_start = {key: one.item() for key, one in _under(saved, _PASS).items()}
            self.had_stopped = saved.get(_STOPPED) == self.attributes.settings_of("stop_trigger")
            self.is_mid_iteration = bool(saved.get("stepsignal/mid_iteration"))
        if self.is_mid_iteration and self._loop is not None:
            self._loop.leave_rest()

    def _ignored(self, saved: Any) -> Callable[[str], bool]:
        """Return a function that says whether a key of the file must be left out of a load."""
        prefixes = [f"{name}/" for name in self._not_loaded]
        optimizers = self._trainer.updater.get_all_optimizers()
        for name, kind in self._kinds().items():
            if saved.get(_KINDS + name, kind) != kind:  # its "v", for one, means something else
                rules = weights.update_rules(optimizers[name], f"updater/optimizer:{name}")
                prefixes += [f"{path}/" for path in rules]
        starts = tuple(prefixes)
        return lambda key: key.endswith(TRACKER_KEY) or key.startswith(starts)

    def _kinds(self) -> dict[str, str]:
        optimizers = self._trainer.updater.get_all_optimizers().items()
        return {
            name: kind_of_state(getattr(one, "actual_optimizer", one)) for name, one in optimizers
        }

    def rank_state(self) -> bytes:
        """Return what differs between ranks, such as the position in the data."""
        found, file = {}, io.BytesIO()
        for name, iterator in internals.iterators(self._trainer.updater).items():
            found.update(weights.state_of(iterator, f"{name}/"))
        self._save_rank(found)
        write_npz(file, as_arrays(found))
        return file.getvalue()

    def load_rank_state(self, data: bytes) -> None:
        with np.load(io.BytesIO(data), allow_pickle=False) as saved:
            for name, iterator in internals.iterators(self._trainer.updater).items():
                iterator.serialize(NpzDeserializer(saved, strict=False)[name])
            self._load_rank(saved)

    def _save_rank(self, found: dict[str, Any]) -> set[str]:
        """Add the random state and the changed attributes, and return the latter's owners."""
        found.update((f"{_RANDOM}{index}", one) for index, one in enumerate(np.random.get_state()))
        return self.attributes.save(found)

    def _load_rank(self, saved: Any) -> None:
        np.random.set_state(tuple(saved[f"{_RANDOM}{index}"][()] for index in range(5)))
        links = [*weights.trained_links(self._trainer).values()]
        self.attributes.load(saved, links[-1].device if links else None, self._not_loaded)
        for link in links:  # new gradients are NaN, and an updater may know that it cleared them
            link.cleargrads()

    def roll_back(self, path: str) -> None:
        """Restore the weights, the optimizers' state and any averages, but not the position."""
        with np.load(path, allow_pickle=False) as saved:
            for name, optimizer in self._trainer.updater.get_all_optimizers().items():
                if weights.is_chainer_optimizer(optimizer):
                    _roll_back_optimizer(saved, name, optimizer)
                elif hasattr(optimizer, "zero_grad"):
                    optimizer.zero_grad()
            # An extension that keeps arrays shaped like weights is assumed to average them.
            shapes = {tuple(one.shape) for one in weights.model_arrays(self._trainer).values()}
            for name, entry in internals.extension_entries(self._trainer).items():
                prefix = f"extensions/{name}/"
                floats = (one for one in _under(saved, prefix).values() if one.dtype.kind == "f")
                if any(array.ndim and array.shape in shapes for array in floats):
                    entry.extension.serialize(NpzDeserializer(saved, prefix, strict=False))

    def _serialize(self, serializer: Any) -> None:
        with ExitStack() as undo:
            for optimizer in self._trainer.updater.get_all_optimizers().values():
                if not hasattr(optimizer, "serialize"):  # PyTorch's are saved by their own controls
                    replace(undo, optimizer, "serialize", lambda serializer: None)
            self._trainer.serialize(serializer)

    def _settings(self) -> Iterator[tuple[str, Any, str]]:
        """Yield the key, the owner and the attribute of each hyperparameter and loss scale."""
        for key, optimizer in self._trainer.updater.get_all_optimizers().items():
            for path, owner in weights.hyperparameters(optimizer).items():
                for name in weights.numbers_of(owner):
                    yield f"{_SETTINGS}{key}{path}/{name}", owner, name
            for name in internals.loss_scaling_names(optimizer):
                yield f"{_SETTINGS}{key}/{name}", optimizer, name


def _roll_back_optimizer(saved: Any, name: str, optimizer: Any) -> None:
    """Restore an optimizer's model, its update rules and its loss scale.

    The optimizer's own ``t`` is not rolled back, since schedules read it. Adam uses the count in
    each parameter's update rule, which is rolled back.
    """
    weights.load_link(saved, f"updater/model:{name}/", optimizer.target, may_be_newer=True)
    optimizer.target.cleargrads()
    for link in optimizer.target.links():  # a recurrent state may hold the spike too
        if type(link).__module__.startswith("chainer.") and hasattr(link, "reset_state"):
            link.reset_state()
    for path, rule in weights.update_rules(optimizer, f"updater/optimizer:{name}").items():
        if any(key not in saved for key in weights.state_of(rule, f"{path}/")):  # it had none yet
            internals.forget_state(rule)
        rule.serialize(NpzDeserializer(saved, f"{path}/", strict=False))
    for attribute in internals.loss_scaling_names(optimizer):
        key = f"{_SETTINGS}{name}/{attribute}"
        if key in saved:
            setattr(optimizer, attribute, saved[key].item())


def _under(saved: Any, prefix: str) -> dict[str, Any]:
    """Return the saved arrays whose keys have this prefix, with the prefix taken off."""
    return {key[len(prefix) :]: saved[key] for key in saved if key.startswith(prefix)}
