"""Reads and writes the weights that a trainer's optimizers train, in Chainer or in PyTorch."""

from __future__ import annotations

from typing import Any, Iterator

import chainer
import numpy as np
from chainer.serializers import NpzDeserializer

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.replaying import objects_of
from stepsignal.adapters.swapped import SwappedWeights
from stepsignal.rows.values import host_value


class Collector(chainer.serializer.Serializer):
    """A serializer that puts the values into ``found`` as they are, without a copy."""

    def __init__(self, found: dict[str, Any], path: str = "") -> None:
        self._found, self._path = found, path

    def __getitem__(self, key: str) -> Collector:
        return Collector(self._found, f"{self._path}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        self._found[self._path + key.lstrip("/")] = value
        return value


def state_of(owner: Any, prefix: str = "") -> dict[str, Any]:
    """Return what the owner serializes, by key and without a copy."""
    found: dict[str, Any] = {}
    if hasattr(owner, "serialize"):
        owner.serialize(Collector(found, prefix))
    return found


def on_host(value: Any) -> Any:
    """Return the value as a NumPy array, which may share its memory."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    elif isinstance(value, chainer.get_array_types()):
        value = chainer.backend.CpuDevice().send(value)
    elif hasattr(value, "shape") and not isinstance(value, np.generic):  # another library's array
        value = host_value("a value of the trainer", value)
    return np.asarray(value)


def load_link(saved: Any, prefix: str, link: Any, may_be_newer: bool = False) -> None:
    """Load a link. A missing array is an error, unless the link has yet to initialize it.

    With ``may_be_newer``, any missing array is assumed to have been initialized after the save, and
    is reset.
    """
    before = state_of(link, prefix)
    unset = [key for key in before if key not in saved and (before[key] is None or may_be_newer)]
    NpzDeserializer(saved, prefix, ignore_names=unset).load(link)
    for path, parameter in link.namedparams(include_uninit=False):
        internals.forget_master_copy(parameter)
        if prefix + path[1:] in unset:
            parameter.initialize(parameter.shape)
    for path, part in link.namedlinks():
        for name, value in list(vars(part).items()):  # look for statistics, which are plain arrays
            key = f"{prefix[:-1]}{path.rstrip('/')}/{name}"
            if _is_array(value) and key in unset:
                setattr(part, name, None)  # the next batch makes them anew
            elif _is_array(value) and key in before and before[key] is None:
                setattr(part, name, part.device.send(value))  # Chainer leaves them on the host


def accelerators(trainer: Any) -> set[Any]:
    """Return the devices of the trained links, other than the CPU."""
    models = (optimizer.target for optimizer in trainer.updater.get_all_optimizers().values())
    links = (link for model in models if isinstance(model, chainer.Link) for link in model.links())
    devices = {link.device for link in links}
    return {
        device for device in devices if not device.name.startswith(("@numpy", "@intel64", "native"))
    }


def model_arrays(trainer: Any, controls: Any = None) -> Iterator[tuple[str, Any]]:
    """Yield by name the weights, and statistics such as those of batch normalization."""
    for name, optimizer in trainer.updater.get_all_optimizers().items():
        if isinstance(optimizer.target, chainer.Link):
            state = state_of(optimizer.target, f"{name}/")
            yield from ((key, value) for key, value in state.items() if _is_array(value))
        groups = getattr(optimizer, "param_groups", ())
        parameters = (parameter for group in groups for parameter in group["params"])
        for index, parameter in enumerate(parameters):
            yield f"{name}#{index}", parameter.data
    for name, module in objects_of(controls).items():
        if hasattr(module, "named_buffers"):
            yield from module.named_buffers(name)


def swapped_weights(trainer: Any, controls: Any) -> SwappedWeights:
    return SwappedWeights(lambda: dict(model_arrays(trainer, controls)), on_host, _write)


def _is_array(value: Any) -> bool:
    return isinstance(value, chainer.get_array_types())


def _write(target: Any, array: Any) -> None:
    device = chainer.backend.get_device_from_array(target)
    with chainer.using_device(device):  # CuPy writes only on the current device
        target[...] = device.send(array) if _is_array(target) else target.new_tensor(array)
