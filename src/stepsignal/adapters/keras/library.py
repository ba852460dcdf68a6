"""Finds the Keras that a model belongs to. One process may have both Keras 3 and ``tf_keras``."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np


class Library:
    """A model's Keras package and backend, with the operations that differ between them."""

    def __init__(self, model: Any) -> None:
        packages = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
        name = next((package for package in packages if package in ("keras", "tf_keras")), None)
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
        """Return the model, with its variables up to date.

        During ``fit``, the JAX backend keeps the current values outside the model's variables.
        """
        if self.backend == "jax":
            model.jax_state_sync()
        return model

    def scope_of(self, model: Any) -> Any:
        """Return the context in which variables for this model must be made."""
        return model.distribute_strategy.scope() if self.backend == "tensorflow" else nullcontext()

    def is_mirrored(self, model: Any) -> bool:
        """Return whether the model has several replicas under a mirrored TensorFlow strategy."""
        if self.backend != "tensorflow" or model.distribute_strategy.num_replicas_in_sync == 1:
            return False
        names = {kind.__name__ for kind in type(model.distribute_strategy).__mro__}
        return bool(names & {"MirroredStrategy", "CollectiveAllReduceStrategy"})

    def compiled(self, function: Any) -> Any:
        """Return the function compiled, except under PyTorch.

        If it ran op by op, a branch in it would wait for the device.
        """
        if self.backend == "torch":
            return function
        backend = sys.modules[self.backend]
        return backend.jit(function) if self.backend == "jax" else backend.function(function)

    def device_bytes(self, model: Any) -> int | None:
        backend: Any = sys.modules[self.backend]
        if self.backend == "torch":
            from stepsignal.adapters.torch import TorchControls

            return TorchControls(model=model).device_bytes()
        if self.backend == "jax":
            stats = (device.memory_stats() or {} for device in backend.local_devices())
            sizes = [usage["bytes_in_use"] for usage in stats if "bytes_in_use" in usage]
        else:
            gpus = backend.config.list_logical_devices("GPU")
            info = backend.config.experimental.get_memory_info
            sizes = [info(gpu.name)["current"] for gpu in gpus]
        return sum(sizes) if sizes else None


def _tensorflow_ops() -> Any:
    """Return a stand-in for the parts of ``keras.ops`` that we use, since Keras 2 has none."""
    import tensorflow as tf

    same = {name: getattr(tf, name) for name in ("stack", "unstack", "maximum", "cast")}
    return SimpleNamespace(convert_to_numpy=lambda tensor: tensor.numpy(), **same)
