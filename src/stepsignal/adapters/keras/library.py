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

    def is_mirrored(self, model: Any) -> bool:
        """Whether it has several replicas, under one of TensorFlow's two mirrored strategies."""
        if self.backend != "tensorflow" or model.distribute_strategy.num_replicas_in_sync == 1:
            return False
        names = {kind.__name__ for kind in type(model.distribute_strategy).__mro__}
        return bool(names & {"MirroredStrategy", "CollectiveAllReduceStrategy"})

    def compiled(self, function: Any) -> Any:
        """Run op by op, a branch would wait for the device."""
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
            stats = (one.memory_stats() or {} for one in backend.local_devices())
            sizes = [one["bytes_in_use"] for one in stats if "bytes_in_use" in one]
        else:
            gpus = backend.config.list_logical_devices("GPU")
            info = backend.config.experimental.get_memory_info
            sizes = [info(one.name)["current"] for one in gpus]
        return sum(sizes) if sizes else None


def _tensorflow_ops() -> Any:
    import tensorflow as tf

    same = {name: getattr(tf, name) for name in ("stack", "unstack", "maximum", "cast")}
    return SimpleNamespace(convert_to_numpy=lambda one: one.numpy(), **same)
