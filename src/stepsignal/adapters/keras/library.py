"""Finds the Keras that a model belongs to. One process may have both Keras 3 and ``tf_keras``."""

from __future__ import annotations

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, Iterator

import numpy as np


class Library:
    """A model's Keras package and backend, with the operations that differ between them."""

    def __init__(self, model: Any) -> None:
        packages = [kind.__module__.partition(".")[0] for kind in type(model).__mro__]
        name = next((package for package in packages if package in ("keras", "tf_keras")), None)
        if name is None:
            raise TypeError(f"expected a model of keras or tf_keras, got {type(model).__name__}")
        self.keras: Any = sys.modules[name]
        self.version = tuple(map(int, self.keras.__version__.split(".")[:2]))
        self.is_keras_2 = not hasattr(self.keras, "ops")
        self.backend: str = self.keras.backend.backend()
        self.ops: Any = _tensorflow_ops() if self.is_keras_2 else self.keras.ops

    def to_numpy(self, value: Any) -> Any:
        return np.array(self.ops.convert_to_numpy(value))

    def to_storable(self, value: Any) -> Any:
        return storable(self.to_numpy(value))

    def assign(self, variable: Any, value: Any) -> None:
        dtype = getattr(variable.dtype, "as_numpy_dtype", variable.dtype)
        variable.assign(np.asarray(value).astype(dtype))

    @contextmanager
    def keeping(self, variables: list[Any]) -> Iterator[None]:
        """Give these variables their present values again after the block."""
        values = list(map(self.to_numpy, variables))
        yield
        for variable, value in zip(variables, values):
            variable.assign(value)

    def synced(self, model: Any) -> Any:
        """Return the model, with its variables up to date.

        During ``fit``, the JAX backend keeps the current values outside the model's variables.
        """
        if self.backend == "jax":
            (getattr(model, "state_sync", None) or model.jax_state_sync)()
        return model

    def metrics_of(self, model: Any) -> list[Any]:
        """Return the model's metrics, with the loss's that Keras 2 lists only after a step."""
        metrics = list(model.metrics)
        if self.is_keras_2 and model.compiled_loss is not None:
            parts = vars(model.compiled_loss).values()
            metrics += [part for part in parts if isinstance(part, self.keras.metrics.Metric)]
        return list({id(metric): metric for metric in metrics}.values())

    def scope_of(self, model: Any) -> Any:
        """Return the context in which variables for this model must be made."""
        return model.distribute_strategy.scope() if self.backend == "tensorflow" else nullcontext()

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


def batches_per_call(model: Any) -> int:
    """Return ``steps_per_execution``. Keras 2 lowers that variable for an epoch's last call."""
    size = model.steps_per_execution
    return int(size.numpy() if hasattr(size, "numpy") else size or 1)


def storable(array: Any) -> Any:
    """Return the array in a dtype that NumPy's files can hold, which bfloat16 is not."""
    return array.astype("float32") if array.dtype.kind == "V" else array


def _tensorflow_ops() -> Any:
    """Return a stand-in for the parts of ``keras.ops`` that we use, since Keras 2 has none."""
    import tensorflow as tf

    same = {name: getattr(tf, name) for name in ("stack", "unstack", "maximum", "cast")}
    return SimpleNamespace(convert_to_numpy=lambda tensor: tensor.numpy(), **same)
