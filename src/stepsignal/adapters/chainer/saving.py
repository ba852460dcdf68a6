"""Saves and loads a whole trainer, including the state that Chainer's own snapshots leave out."""

from __future__ import annotations

import io
import os
import warnings
from contextlib import ExitStack
from typing import Any, Iterator

import chainer
import numpy as np
from chainer.serializers import NpzDeserializer

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.trainer import (
    catch_up_triggers,
    hyperparameters,
    is_chainer_optimizer,
    numbers_of,
)
from stepsignal.adapters.chainer.weights import (
    Collector,
    accelerators,
    load_link,
    model_arrays,
    on_host,
    state_of,
)
from stepsignal.adapters.hooking import add_to_snapshots, replace
from stepsignal.support.errors import logger

TRACKER_KEY = "stepsignal_tracker"
_SETTINGS = "stepsignal/settings/"
_RANDOM = "stepsignal/random/"
_STOP = "stepsignal/stop/"
_OBSERVED = "stepsignal/observation/"
_MID_ITERATION = "stepsignal/mid_iteration"


class TrainerFile:
    """Writes a trainer's state to an ``.npz`` file, and reads it back, without pickle."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._stop_trigger = trainer, trainer.stop_trigger
        #: True while the extensions after ours have yet to run. It is saved and loaded.
        self.is_mid_iteration = False

    def save_beside(self, controls: Any, undo: ExitStack) -> None:
        """Add a trainer file to each snapshot of controls that know only the model."""

        def save(path: str) -> None:
            try:
                self.save(_beside(path))
            except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
                message = (
                    f"snapshots lack the trainer, so a resume will not be exact: {error!r}; "
                    "give its iterators, extensions and triggers a serialize method"
                )
                warnings.warn(message, stacklevel=2)

        def roll_back(path: str) -> None:
            if os.path.exists(_beside(path)):
                self.roll_back(_beside(path))

        add_to_snapshots(undo, controls, save=save, load=self.load_beside, roll_back=roll_back)

    def load_beside(self, path: str) -> None:
        if os.path.exists(_beside(path)):  # a snapshot from an earlier release has no such file
            self.load(_beside(path))

    def save(self, path: str) -> None:
        arrays = self._arrays()
        pickled = [key for key, array in arrays.items() if array.dtype == object]
        if pickled:
            raise TypeError(f"{pickled} are no plain arrays, and loading them could run code")
        with open(path, "wb") as file:
            np.savez(file, **arrays)

    def _arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        serializer = Collector(arrays)
        self._serialize(serializer)
        for key, owner, name in self._unserialized():
            serializer(key, getattr(owner, name))
        _save_random(serializer)
        serializer(_MID_ITERATION, self.is_mid_iteration)
        # The observation is saved for the triggers that have yet to see it.
        for key, value in self._trainer.observation.items():
            value = value.array if isinstance(value, chainer.Variable) else value
            if np.isscalar(value) or getattr(value, "ndim", None) == 0:
                serializer(_OBSERVED + key, value)
        # None is left out, because only pickle could read it back.
        return {key: on_host(value) for key, value in arrays.items() if value is not None}

    def load(self, path: str) -> None:
        trainer = self._trainer
        with np.load(path, allow_pickle=False) as saved, ExitStack() as undo:
            added = internals.hide_extensions(undo, trainer, lambda name: _lacks(saved, name))
            deserializer = NpzDeserializer(saved, strict=False, ignore_names=_is_tracker)
            self._serialize(deserializer, with_stop=bool(_under(saved, _STOP)))
            for key, owner, name in self._unserialized():
                if key in saved:
                    setattr(owner, name, saved[key].item())
            _load_random(saved)
            observed = _under(saved, _OBSERVED)
            trainer.observation = {key: array[()] for key, array in observed.items()}
            self.is_mid_iteration = bool(saved.get(_MID_ITERATION))
        catch_up_triggers(trainer, added)
        devices = ", ".join(sorted(map(str, accelerators(trainer))))
        if devices:  # neither cuRAND nor cuDNN lets its random state be read
            message = "the random state on %s, as of dropout, is not restored; draw from NumPy"
            logger.warning(message, devices)

    def rank_state(self) -> bytes:
        """Return what differs between ranks: the position in the data, and the random state."""
        arrays: dict[str, Any] = {}
        serializer = Collector(arrays)
        file = io.BytesIO()
        for name, iterator in internals.iterators(self._trainer.updater).items():
            iterator.serialize(serializer[name])
        _save_random(serializer)
        np.savez(
            file, **{key: on_host(value) for key, value in arrays.items() if value is not None}
        )
        return file.getvalue()

    def load_rank_state(self, data: bytes) -> None:
        with np.load(io.BytesIO(data), allow_pickle=False) as saved:
            for name, iterator in internals.iterators(self._trainer.updater).items():
                iterator.serialize(NpzDeserializer(saved, strict=False)[name])
            _load_random(saved)

    def roll_back(self, path: str) -> None:
        """Restore the weights, the optimizers' state and any averages, but not the position."""
        with np.load(path, allow_pickle=False) as saved:
            for name, optimizer in self._trainer.updater.get_all_optimizers().items():
                if is_chainer_optimizer(optimizer):
                    _roll_back_optimizer(saved, name, optimizer)
                elif hasattr(optimizer, "zero_grad"):
                    optimizer.zero_grad()
            # An extension that keeps arrays shaped like weights is assumed to average them.
            shapes = {tuple(array.shape) for _, array in model_arrays(self._trainer)} - {()}
            for name, entry in internals.extension_entries(self._trainer).items():
                prefix = f"extensions/{name}/"
                arrays = _under(saved, prefix).values()
                if any(array.shape in shapes and array.dtype.kind == "f" for array in arrays):
                    entry.extension.serialize(NpzDeserializer(saved, prefix, strict=False))

    def _serialize(self, serializer: Any, with_stop: bool = True) -> None:
        with ExitStack() as undo:
            for optimizer in self._trainer.updater.get_all_optimizers().values():
                if not hasattr(optimizer, "serialize"):  # PyTorch's are saved by their own controls
                    replace(undo, optimizer, "serialize", lambda serializer: None)
            self._trainer.serialize(serializer)
        if with_stop:
            internals.serialize_patience(self._stop_trigger, serializer[_STOP])

    def _unserialized(self) -> Iterator[tuple[str, Any, str]]:
        """Yield the key, the owner and the attribute of each value that Chainer does not save."""
        for key, optimizer in self._trainer.updater.get_all_optimizers().items():
            prefix = _SETTINGS + key
            for path, owner in hyperparameters(optimizer).items():
                yield from ((f"{prefix}{path}/{name}", owner, name) for name in numbers_of(owner))
            for name in internals.loss_scaling_names(optimizer):
                yield f"{prefix}/{name}", optimizer, name


def _save_random(serializer: Any) -> None:
    for index, part in enumerate(np.random.get_state()):
        serializer(f"{_RANDOM}{index}", part)


def _load_random(saved: Any) -> None:
    np.random.set_state(tuple(saved[f"{_RANDOM}{index}"][()] for index in range(5)))


def _roll_back_optimizer(saved: Any, name: str, optimizer: Any) -> None:
    """Restore an optimizer's model, its update rules and its loss scale.

    The optimizer's own ``t`` is not rolled back, since schedules read it. Adam uses the count in
    each parameter's update rule, which is rolled back.
    """
    load_link(saved, f"updater/model:{name}/", optimizer.target, may_be_newer=True)
    optimizer.target.cleargrads()
    for path, parameter in optimizer.target.namedparams():
        rule = parameter.update_rule
        prefix = f"updater/optimizer:{name}{path}/"
        if rule is not None:
            if any(key not in saved for key in state_of(rule, prefix)):  # it had no state yet
                internals.forget_state(rule)
            rule.serialize(NpzDeserializer(saved, prefix, strict=False))
    for attribute in internals.loss_scaling_names(optimizer):
        key = f"{_SETTINGS}{name}/{attribute}"
        if key in saved:
            setattr(optimizer, attribute, saved[key].item())


def _beside(path: str) -> str:
    return f"{path}.trainer.npz"


def _under(saved: Any, prefix: str) -> dict[str, Any]:
    """Return the saved arrays whose keys have this prefix, with the prefix taken off."""
    return {key[len(prefix) :]: saved[key] for key in saved if key.startswith(prefix)}


def _lacks(saved: Any, extension: str) -> bool:
    """Return True if the file holds nothing of this extension or of its trigger."""
    prefixes = f"extensions/{extension}/", f"extension_triggers/{extension}/"
    return not any(key.startswith(prefixes) for key in saved)


def _is_tracker(key: str) -> bool:
    return key.endswith(TRACKER_KEY)
