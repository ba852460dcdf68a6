"""A trainer snapshot, with what Chainer leaves out of one."""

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
from stepsignal.adapters.chainer.trainer import catch_up, hyperparameters, is_chainers, numbers_of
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
_SETTINGS, _RANDOM, _STOP = "stepsignal/settings/", "stepsignal/random/", "stepsignal/stop/"
_OBSERVED, _MID_ITERATION = "stepsignal/observation/", "stepsignal/mid_iteration"


class TrainerFile:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._stop_trigger = trainer, trainer.stop_trigger
        #: Whether the extensions after ours have yet to run. It is saved and loaded.
        self.is_mid_iteration = False

    def go_beside(self, controls: Any, undo: ExitStack) -> None:
        """Join the snapshots of controls that know only the model."""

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
        if os.path.exists(_beside(path)):  # earlier releases wrote none
            self.load(_beside(path))

    def save(self, path: str) -> None:
        arrays = self._arrays()
        pickled = [key for key, one in arrays.items() if one.dtype == object]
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
        for key, value in self._trainer.observation.items():  # for triggers that have yet to see it
            value = value.array if isinstance(value, chainer.Variable) else value
            if np.isscalar(value) or getattr(value, "ndim", None) == 0:
                serializer(_OBSERVED + key, value)
        # None is left out, because only pickle could read it back.
        return {key: on_host(one) for key, one in arrays.items() if one is not None}

    def load(self, path: str) -> None:
        trainer = self._trainer
        with np.load(path, allow_pickle=False) as saved, ExitStack() as undo:
            new = internals.hide_extensions(undo, trainer, lambda name: _lacks(saved, name))
            deserializer = NpzDeserializer(saved, strict=False, ignore_names=_is_tracker)
            self._serialize(deserializer, with_stop=bool(_under(saved, _STOP)))
            for key, owner, name in self._unserialized():
                if key in saved:
                    setattr(owner, name, saved[key].item())
            _load_random(saved)
            trainer.observation = {key: one[()] for key, one in _under(saved, _OBSERVED).items()}
            self.is_mid_iteration = bool(saved.get(_MID_ITERATION))
        catch_up(trainer, new)
        devices = ", ".join(sorted(map(str, accelerators(trainer))))
        if devices:  # neither cuRAND nor cuDNN gives its state out
            message = "the random state on %s, as of dropout, is not restored; draw from NumPy"
            logger.warning(message, devices)

    def own_part(self) -> bytes:
        """What differs between the ranks of a group: their place in the data, and random state."""
        arrays: dict[str, Any] = {}
        serializer, file = Collector(arrays), io.BytesIO()
        for name, iterator in internals.iterators(self._trainer.updater).items():
            iterator.serialize(serializer[name])
        _save_random(serializer)
        np.savez(file, **{key: on_host(one) for key, one in arrays.items() if one is not None})
        return file.getvalue()

    def load_own_part(self, data: bytes) -> None:
        with np.load(io.BytesIO(data), allow_pickle=False) as saved:
            for name, iterator in internals.iterators(self._trainer.updater).items():
                iterator.serialize(NpzDeserializer(saved, strict=False)[name])
            _load_random(saved)

    def roll_back(self, path: str) -> None:
        with np.load(path, allow_pickle=False) as saved:
            for name, optimizer in self._trainer.updater.get_all_optimizers().items():
                if is_chainers(optimizer):
                    _roll_back_optimizer(saved, name, optimizer)
                elif hasattr(optimizer, "zero_grad"):
                    optimizer.zero_grad()
            # One that keeps arrays in the shape of weights is taken for an average of them.
            shapes = {tuple(one.shape) for _, one in model_arrays(self._trainer)} - {()}
            for name, entry in internals.extension_entries(self._trainer).items():
                prefix = f"extensions/{name}/"
                arrays = _under(saved, prefix).values()
                if any(one.shape in shapes and one.dtype.kind == "f" for one in arrays):
                    entry.extension.serialize(NpzDeserializer(saved, prefix, strict=False))

    def _serialize(self, serializer: Any, with_stop: bool = True) -> None:
        with ExitStack() as undo:
            for optimizer in self._trainer.updater.get_all_optimizers().values():
                if not hasattr(optimizer, "serialize"):  # PyTorch's, which its controls save
                    replace(undo, optimizer, "serialize", lambda serializer: None)
            self._trainer.serialize(serializer)
        if with_stop:
            internals.serialize_patience(self._stop_trigger, serializer[_STOP])

    def _unserialized(self) -> Iterator[tuple[str, Any, str]]:
        """The key in the file, the owner and the attribute of what Chainer leaves out."""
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
    """Its own ``t`` goes on, for schedules. Adam counts in each parameter's rule."""
    load_link(saved, f"updater/model:{name}/", optimizer.target, begun_later=True)
    optimizer.target.cleargrads()
    for path, parameter in optimizer.target.namedparams():
        rule, prefix = parameter.update_rule, f"updater/optimizer:{name}{path}/"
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
    return {key[len(prefix) :]: saved[key] for key in saved if key.startswith(prefix)}


def _lacks(saved: Any, extension: str) -> bool:
    prefixes = f"extensions/{extension}/", f"extension_triggers/{extension}/"
    return not any(key.startswith(prefixes) for key in saved)


def _is_tracker(key: str) -> bool:
    return key.endswith(TRACKER_KEY)
