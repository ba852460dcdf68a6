"""A trainer snapshot, with what Chainer leaves out of one."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any, Callable, Iterator

import chainer
import numpy as np
from chainer.serializers import NpzDeserializer

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.trainer import catch_up, hyperparameters, numbers_of
from stepsignal.adapters.chainer.weights import on_host
from stepsignal.adapters.hooking import replace, wrap

TRACKER_KEY = "stepsignal_tracker"
_SETTINGS, _RANDOM, _STOP = "stepsignal/settings/", "stepsignal/random/", "stepsignal/stop/"
_OBSERVED, _MID_ITERATION = "stepsignal/observation/", "stepsignal/mid_iteration"


class _Arrays(chainer.serializer.Serializer):
    """Takes tensors too, and leaves out None, which only pickle could read back."""

    def __init__(self, found: dict[str, Any], path: str = "") -> None:
        self._found, self._path = found, path

    def __getitem__(self, key: str) -> _Arrays:
        return _Arrays(self._found, f"{self._path}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        if value is not None:
            self._found[self._path + key.lstrip("/")] = on_host(value)
        return value


class TrainerFile:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._stop_trigger = trainer, trainer.stop_trigger
        #: Whether the extensions after ours have yet to run. It is saved and loaded.
        self.is_mid_iteration = False

    def go_beside(self, controls: Any, undo: ExitStack) -> None:
        """Join the snapshots of controls that know only the model."""

        def save(original: Callable[[str], None], path: str) -> None:
            original(path)
            self.save(_beside(path))

        def load(original: Callable[[str], None], path: str) -> None:
            original(path)
            if os.path.exists(_beside(path)):  # earlier releases wrote none
                self.load(_beside(path))

        for name, wrapper in (("save", save), ("load", load)):
            if controls.why_unable(name) is None:
                wrap(undo, controls, name, wrapper)

    def save(self, path: str) -> None:
        arrays = self._arrays()
        pickled = [key for key, one in arrays.items() if one.dtype == object]
        if pickled:
            raise TypeError(f"{pickled} are no plain arrays, and loading them could run code")
        with open(path, "wb") as file:
            np.savez(file, **arrays)

    def _arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        serializer = _Arrays(arrays)
        self._serialize(serializer)
        for key, owner, name in self._unserialized():
            serializer(key, getattr(owner, name))
        for index, part in enumerate(np.random.get_state()):
            serializer(f"{_RANDOM}{index}", part)
        serializer(_MID_ITERATION, self.is_mid_iteration)
        for key, value in self._trainer.observation.items():  # for triggers that have yet to see it
            value = value.array if isinstance(value, chainer.Variable) else value
            if np.isscalar(value) or getattr(value, "ndim", None) == 0:
                serializer(_OBSERVED + key, value)
        return arrays

    def load(self, path: str) -> None:
        trainer = self._trainer
        with np.load(path, allow_pickle=False) as saved, ExitStack() as undo:
            new = internals.hide_extensions(undo, trainer, lambda name: _lacks(saved, name))
            deserializer = NpzDeserializer(saved, strict=False, ignore_names=_is_tracker)
            self._serialize(deserializer, with_stop=bool(_under(saved, _STOP)))
            for key, owner, name in self._unserialized():
                if key in saved:
                    setattr(owner, name, saved[key].item())
            np.random.set_state(tuple(saved[f"{_RANDOM}{index}"][()] for index in range(5)))
            trainer.observation = {key: one[()] for key, one in _under(saved, _OBSERVED).items()}
            self.is_mid_iteration = bool(saved.get(_MID_ITERATION))
        catch_up(trainer, new)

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


def _beside(path: str) -> str:
    return f"{path}.trainer.npz"


def _under(saved: Any, prefix: str) -> dict[str, Any]:
    return {key[len(prefix) :]: saved[key] for key in saved if key.startswith(prefix)}


def _lacks(saved: Any, extension: str) -> bool:
    prefixes = f"extensions/{extension}/", f"extension_triggers/{extension}/"
    return not any(key.startswith(prefixes) for key in saved)


def _is_tracker(key: str) -> bool:
    return key.endswith(TRACKER_KEY)
