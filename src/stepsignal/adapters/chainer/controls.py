"""Saves, loads and steers a Chainer trainer."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from chainer.serializers import DictionarySerializer, NpzDeserializer

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.replaying import non_finite_among
from stepsignal.adapters.settings import unknown_setting
from stepsignal.core.controls import Controls

TRACKER_KEY = "stepsignal_tracker"
_SETTINGS, _RANDOM = "stepsignal/settings/", "stepsignal/random/"


class ChainerControls(Controls):
    """The file is a trainer snapshot, with what Chainer leaves out of one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def scale(self, name: str, factor: float) -> None:
        owners = self._hyperparameters().values()
        known = {key for owner in owners for key in _numbers(owner)}
        key = "alpha" if name == "lr" and name not in known else name  # as Adam calls it
        if key not in known:
            raise unknown_setting(name, known)
        for entry in internals.extension_entries(self._trainer).values():
            if internals.shifted_setting(entry.extension) == key:
                raise ValueError(f"{type(entry.extension).__name__} would overwrite {name!r}")
        for owner in owners:
            if key in vars(owner):
                setattr(owner, key, getattr(owner, key) * factor)

    def snapshot_file_name(self) -> str:
        return "model.npz"

    def learning_rates(self) -> Sequence[float]:
        settings = [_numbers(optimizer.hyperparam) for optimizer in self._optimizers().values()]
        return [
            one["lr" if "lr" in one else "alpha"] for one in settings if {"lr", "alpha"} & {*one}
        ]

    def find_non_finite(self) -> Mapping[str, float]:
        serializer = DictionarySerializer()
        for name, optimizer in self._optimizers().items():
            serializer[f"model:{name}"].save(optimizer.target)
            serializer[f"optimizer:{name}"].save(optimizer)
        return non_finite_among(serializer.target.items())

    def save(self, path: str) -> None:
        serializer = DictionarySerializer()
        serializer.save(self._trainer)
        for key, owner, name in self._unserialized():
            serializer(key, getattr(owner, name))
        for index, part in enumerate(np.random.get_state()):
            serializer(f"{_RANDOM}{index}", part)
        # Chainer stores None as an object, which only pickle could read.
        arrays: dict[str, Any] = {key: np.asarray(one) for key, one in serializer.target.items()}
        plain = {key: one for key, one in arrays.items() if one[()] is not None}
        pickled = [key for key, one in plain.items() if one.dtype == object]
        if pickled:
            raise TypeError(f"{pickled} are no plain arrays, and loading them could run code")
        with open(path, "wb") as file:
            np.savez(file, **plain)

    def load(self, path: str) -> None:
        self.load_weights(path)  # which is strict; the list of extensions may have changed
        with np.load(path, allow_pickle=False) as saved:
            NpzDeserializer(saved, strict=False, ignore_names=_is_tracker).load(self._trainer)
            for key, owner, name in self._unserialized():
                if key in saved:
                    setattr(owner, name, saved[key].item())
            np.random.set_state(tuple(saved[f"{_RANDOM}{index}"][()] for index in range(5)))

    def load_weights(self, path: str) -> None:
        with np.load(path, allow_pickle=False) as saved:
            for name, optimizer in self._optimizers().items():
                prefix = f"updater/model:{name}/"
                unset = [
                    prefix + key.lstrip("/")
                    for key, parameter in optimizer.target.namedparams()
                    if parameter.array is None and prefix + key.lstrip("/") not in saved
                ]
                NpzDeserializer(saved, prefix, ignore_names=unset).load(optimizer.target)

    def _optimizers(self) -> Any:
        return self._trainer.updater.get_all_optimizers()

    def _unserialized(self) -> Iterator[tuple[str, Any, str]]:
        """The key in the file, the owner and the attribute of what Chainer leaves out."""
        for prefix, owner in self._hyperparameters().items():
            yield from ((prefix + name, owner, name) for name in _numbers(owner))
        for key, optimizer in self._optimizers().items():
            names = internals.loss_scaling_names(optimizer)
            yield from ((f"{_SETTINGS}{key}/{name}", optimizer, name) for name in names)

    def _hyperparameters(self) -> dict[str, Any]:
        """Each optimizer's, and each parameter's own overrides, by their prefix in the file."""
        found = {}
        for name, optimizer in self._optimizers().items():
            found[f"{_SETTINGS}{name}/"] = optimizer.hyperparam
            for key, parameter in optimizer.target.namedparams():
                if parameter.update_rule is not None:
                    found[f"{_SETTINGS}{name}{key}/"] = parameter.update_rule.hyperparam
        return found


def _numbers(owner: Any) -> dict[str, Any]:
    items = vars(owner).items()
    return {k: v for k, v in items if isinstance(v, (int, float)) and not isinstance(v, bool)}


def _is_tracker(key: str) -> bool:
    return key.endswith(TRACKER_KEY)
