"""Saves, loads and steers a Keras model."""

from __future__ import annotations

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from stepsignal.adapters.keras import internals
from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import LONG_NAMES, constant_setting, unknown_setting


class KerasControls(ReplayingControls):
    def __init__(self, model: Any, callbacks: Sequence[Any]) -> None:
        super().__init__({})
        self._unsynced = model
        self._callbacks = callbacks

    @property
    def _model(self) -> Any:
        return synced(self._unsynced)

    def scale(self, name: str, factor: float) -> None:
        optimizer = optimizer_of(self._model)
        key = LONG_NAMES.get(name, name)
        if key != "learning_rate":
            if isinstance(optimizer.get_config().get(key), float):
                raise constant_setting(name, "Keras keeps only 'lr' in a variable")
            raise unknown_setting(name, ["lr"])
        if not internals.has_adjustable_rate(optimizer):
            raise constant_setting(name, "give the optimizer a number instead of a schedule")
        if any(isinstance(one, keras.callbacks.LearningRateScheduler) for one in self._callbacks):
            raise ValueError(f"LearningRateScheduler would overwrite {name!r}; use one of the two")
        optimizer.learning_rate = optimizer.learning_rate * factor

    def snapshot_file_name(self) -> str:
        return "model.weights.h5"

    def learning_rates(self) -> Sequence[float]:
        optimizer = optimizer_of(self._model)
        is_known = isinstance(optimizer, keras.optimizers.Optimizer)
        if not (is_known and internals.has_adjustable_rate(optimizer)):
            return []
        return [float(ops.convert_to_numpy(optimizer.learning_rate))]

    def find_non_finite(self) -> Mapping[str, float]:
        model = self._model
        parts = {"weights": model.weights, "optimizer": getattr(model.optimizer, "variables", ())}
        return non_finite_among(  # by number, because Keras's names vary between processes
            (f"{part}[{index}]", ops.convert_to_numpy(variable))
            for part, variables in parts.items()
            for index, variable in enumerate(variables)
        )

    def save(self, path: str) -> None:
        self._built().save_weights(path)
        self._save_random(path)
        seeds = [ops.convert_to_numpy(one).tolist() for one in self._seeds()]
        _seeds_file(path).write_text(json.dumps(seeds))

    def load(self, path: str) -> None:
        self._built().load_weights(path)
        self._load_random(path)
        seeds = json.loads(_seeds_file(path).read_bytes()) if _seeds_file(path).exists() else ()
        for variable, seed in zip(self._seeds(), seeds):
            variable.assign(np.array(seed, variable.dtype))

    def _seeds(self) -> list[Any]:
        """Those of layers such as dropout. They are no weights, and no pass over the data's."""
        return [one for one in self._model.variables if one.name == "seed_generator_state"]

    def _random_state(self) -> dict[str, Any]:
        return _torch_random().random_state() if _on_torch() else {}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        if _on_torch() and state:
            _torch_random().set_random_state(state)

    def load_weights(self, path: str) -> None:
        model = self._built()
        kept = [(one, ops.convert_to_numpy(one).copy()) for one in model.optimizer.variables]
        model.load_weights(path)  # which loads the optimizer too
        for variable, value in kept:
            variable.assign(value)

    def _built(self) -> Any:
        model = self._model
        if not model.optimizer.built:
            with model.distribute_strategy.scope() if _on_tensorflow() else nullcontext():
                model.optimizer.build(model.trainable_variables)
        return model

    def why_unable(self, operation: str) -> str | None:
        if operation == "load" and not self._unsynced.built:
            return "the model has no weights yet; call model.build(...) before fit"
        return None


def _seeds_file(path: str) -> Path:
    return Path(path).with_name("seeds.json")


def _on_torch() -> bool:
    return bool(keras.backend.backend() == "torch")


def _torch_random() -> Any:
    from stepsignal.adapters.torch import random_state

    return random_state


def optimizer_of(model: Any) -> Any:
    """The one inside a loss scaler."""
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def _on_tensorflow() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def synced(model: Any) -> Any:
    """During ``fit``, JAX keeps the values outside the model's variables."""
    if keras.backend.backend() == "jax":
        model.jax_state_sync()
    return model
