"""Reaches what a trainer's optimizers train, whether they are Chainer's or PyTorch's."""

from __future__ import annotations

from typing import Any, Iterator

import chainer
import numpy as np

from stepsignal.adapters.swapped import SwappedWeights


def on_host(value: Any) -> Any:
    """As a NumPy array, which may share its memory."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    elif isinstance(value, chainer.get_array_types()):
        value = chainer.backend.CpuDevice().send(value)
    return np.asarray(value)


def swapped_weights(trainer: Any) -> SwappedWeights:
    return SwappedWeights(lambda: dict(_parameters(trainer)), lambda one: on_host(one.data), _write)


def _write(parameter: Any, array: Any) -> None:
    is_chainers = isinstance(parameter, chainer.Variable)
    parameter.data[...] = (parameter.device.send if is_chainers else parameter.new_tensor)(array)


def _parameters(trainer: Any) -> Iterator[tuple[str, Any]]:
    for name, optimizer in trainer.updater.get_all_optimizers().items():
        for key, one in optimizer.target.namedparams(include_uninit=False):
            yield name + key, one
        groups = getattr(optimizer, "param_groups", ())
        for index, one in enumerate(one for group in groups for one in group["params"]):
            yield f"{name}#{index}", one
