"""Saves, loads and steers a Keras model."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Sequence

import keras
from keras import ops

from stepsignal.adapters.keras import internals
from stepsignal.adapters.settings import constant_setting, unknown_setting
from stepsignal.core.controls import Controls

_ALIASES = {"lr": "learning_rate", "eps": "epsilon"}


class KerasControls(Controls):
    def __init__(self, model: Any, callbacks: Sequence[Any]) -> None:
        self._unsynced = model
        self._callbacks = callbacks

    @property
    def _model(self) -> Any:
        return synced(self._unsynced)

    def scale(self, name: str, factor: float) -> None:
        optimizer = optimizer_of(self._model)
        key = _ALIASES.get(name, name)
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

    def save(self, path: str) -> None:
        self._built().save_weights(path)

    def load(self, path: str) -> None:
        self._built().load_weights(path)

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
