"""Saves, loads and steers a Chainer trainer."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
from chainer.serializers import DictionarySerializer, NpzDeserializer

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.chainer.saving import TrainerFile
from stepsignal.adapters.chainer.trainer import hyperparameters, numbers_of
from stepsignal.adapters.replaying import non_finite_among
from stepsignal.adapters.settings import unknown_setting
from stepsignal.core.controls import Controls


class ChainerControls(Controls):
    def __init__(self, trainer: Any, file: TrainerFile) -> None:
        self._trainer, self._file = trainer, file

    def why_unable(self, operation: str) -> str | None:
        for name, optimizer in self._optimizers().items():
            if not hasattr(optimizer, "hyperparam"):
                return (
                    f"the optimizer {name!r} is a {type(optimizer).__name__} that Chainer does not "
                    "know; for PyTorch, pass "
                    "Tracker(controls=TorchControls(model=..., optimizer=...))"
                )
        return None

    def scale(self, name: str, factor: float) -> None:
        settings: list[tuple[Any, str]] = []
        known: set[str] = set()
        for optimizer in self._optimizers().values():
            owners = hyperparameters(optimizer).values()
            keys = {key for owner in owners for key in numbers_of(owner)}
            key = "alpha" if name == "lr" and name not in keys else name  # as Adam calls it
            settings += [(owner, key) for owner in owners if key in numbers_of(owner)]
            known |= keys
        if not settings:
            raise unknown_setting(name, known)
        for entry in internals.extension_entries(self._trainer).values():
            if internals.shifted_setting(entry.extension) in [key for _, key in settings]:
                raise ValueError(f"{type(entry.extension).__name__} would overwrite {name!r}")
        for owner, key in settings:
            setattr(owner, key, getattr(owner, key) * factor)

    def snapshot_file_name(self) -> str:
        return "model.npz"

    def learning_rates(self) -> Sequence[float]:
        settings = [numbers_of(optimizer.hyperparam) for optimizer in self._optimizers().values()]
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
        self._file.save(path)

    def load(self, path: str) -> None:
        self.load_weights(path)  # which is strict; the list of extensions may have changed
        self._file.load(path)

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
