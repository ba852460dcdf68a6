"""Saves, loads and steers PyTorch objects."""

from __future__ import annotations

import pickle
import warnings
from typing import Any

import numpy as np
import torch

from stepsignal.adapters.torch import internals
from stepsignal.adapters.torch.random_state import random_state, set_random_state
from stepsignal.adapters.torch.settings import has_unknown_scheduler, scale_setting
from stepsignal.core.controls import Controls

_RANDOM = "stepsignal.random"  # no keyword, so it cannot collide with an object's name


class TorchControls(Controls):
    """Controls over any modules, optimizers, schedulers, scalers and generators, each by name."""

    def __init__(self, **objects: Any) -> None:
        self._generators = {
            n: one for n, one in objects.items() if isinstance(one, torch.Generator)
        }
        self._objects = {
            name: _unwrap(one)
            for name, one in objects.items()
            if one is not None and name not in self._generators
        }
        for name, one in self._objects.items():
            if not (hasattr(one, "state_dict") and hasattr(one, "load_state_dict")):
                raise TypeError(f"{name} must have state_dict and load_state_dict, got {one!r}")
        everything = self._objects.values()
        self._modules = [n for n, one in self._objects.items() if isinstance(one, torch.nn.Module)]
        self._optimizers = [one for one in everything if hasattr(one, "param_groups")]
        self._schedulers = [one for one in everything if _is_scheduler(one)]
        self._random_at_pass: dict[str, Any] | None = None
        self._loaded_random: dict[str, Any] | None = None
        self._has_checked_loading = False

    def scale(self, name: str, factor: float) -> None:
        scale_setting(self._optimizers, self._schedulers, name, factor)

    def snapshot_file_name(self) -> str:
        return "model.pt"

    def save(self, path: str) -> None:
        states = {name: _plain(one.state_dict()) for name, one in self._objects.items()}
        random = {"now": self._random_state(), "at_pass": self._random_at_pass}
        torch.save({**states, _RANDOM: random}, path)
        if not self._has_checked_loading:
            self._read(path, [])
            self._has_checked_loading = True
            if has_unknown_scheduler(self._optimizers, self._schedulers):
                message = "the optimizer's scheduler is not saved; give it to TorchControls"
                warnings.warn(message, stacklevel=2)

    def load(self, path: str) -> None:
        saved = self._read(path, list(self._objects))
        for name, one in self._objects.items():
            one.load_state_dict(saved[name])
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if _RANDOM in saved and not (distributed and torch.distributed.get_rank()):
            self._loaded_random = saved[_RANDOM]  # rank 0's: the others must not repeat its noise
            self._random_at_pass = saved[_RANDOM]["at_pass"]
            self._set_random_state(saved[_RANDOM]["now"])

    def load_weights(self, path: str) -> None:
        saved = self._read(path, self._modules)
        for name in self._modules:
            self._objects[name].load_state_dict(saved[name])

    def _read(self, path: str, names: list[str]) -> Any:
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds more than tensors and plain data, and loading it could run code"
            ) from error
        missing = [name for name in names if name not in saved]
        if missing:
            raise ValueError(f"{path} lacks {missing}; it has {sorted(set(saved) - {_RANDOM})}")
        return saved

    def why_unable(self, operation: str) -> str | None:
        if operation == "scale":
            return None if self._optimizers else "TorchControls was given no optimizer"
        return None if self._modules else "no model was given; pass model=..."

    def before_pass(self, skipping: bool) -> None:
        """A shuffling loader must draw the order that it drew when the pass first began."""
        if not skipping:
            self._loaded_random = None
        elif self._loaded_random and self._loaded_random["at_pass"]:
            self._set_random_state(self._loaded_random["at_pass"])
        self._random_at_pass = self._random_state()

    def after_skipping(self) -> None:
        if self._loaded_random:
            self._set_random_state(self._loaded_random["now"])
        self._loaded_random = None

    def _random_state(self) -> dict[str, Any]:
        own = {name: generator.get_state() for name, generator in self._generators.items()}
        return {**random_state(), "generators": own}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        set_random_state(state)
        for name in self._generators.keys() & state["generators"].keys():
            self._generators[name].set_state(state["generators"][name])


def _is_scheduler(one: Any) -> bool:
    return hasattr(getattr(one, "optimizer", None), "param_groups") and hasattr(one, "step")


def _unwrap(one: Any) -> Any:
    """Without a wrapper's prefix on their names, the weights fit the plain model."""
    if isinstance(one, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return _unwrap(one.module)
    internals.check(one)
    inner = internals.uncompiled(one)
    return one if inner is None else _unwrap(inner)


def _plain(state: Any) -> Any:
    """NumPy's scalars, as a computed learning rate may be, load only by running code."""
    if isinstance(state, np.generic):
        return state.item()
    if type(state) is dict:
        return {key: _plain(value) for key, value in state.items()}
    return type(state)(map(_plain, state)) if type(state) in (list, tuple) else state
