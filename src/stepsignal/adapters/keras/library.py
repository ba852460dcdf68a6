"""Which Keras a model belongs to. Keras 3 and ``tf_keras`` may both be in one process."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np


class Library:
    def __init__(self, model: Any) -> None:
        packages = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
        name = next((one for one in packages if one in ("keras", "tf_keras")), None)
        if name is None:
            raise TypeError(f"expected a model of keras or tf_keras, got {type(model).__name__}")
        self.keras: Any = sys.modules[name]
        self.is_keras_2 = not hasattr(self.keras, "ops")
        self.backend: str = self.keras.backend.backend()
        self.ops: Any = _tensorflow_ops() if self.is_keras_2 else self.keras.ops

    def to_numpy(self, value: Any) -> Any:
        return np.array(self.ops.convert_to_numpy(value))

    def assign(self, variable: Any, value: Any) -> None:
        dtype = getattr(variable.dtype, "as_numpy_dtype", variable.dtype)
        variable.assign(np.asarray(value).astype(dtype))

    def synced(self, model: Any) -> Any:
        """During ``fit``, JAX keeps the values outside the model's variables."""
        if self.backend == "jax":
            model.jax_state_sync()
        return model

    def scope_of(self, model: Any) -> Any:
        """In which variables for this model must be made."""
        return model.distribute_strategy.scope() if self.backend == "tensorflow" else nullcontext()


def _tensorflow_ops() -> Any:
    import tensorflow as tf

    return SimpleNamespace(
        stack=tf.stack, unstack=tf.unstack, convert_to_numpy=lambda one: one.numpy()
    )
