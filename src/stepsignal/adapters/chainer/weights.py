"""Reads and writes the weights and the settings of a trainer's optimizers, also PyTorch's."""

from __future__ import annotations

from itertools import product
from typing import Any

import chainer
import numpy as np
from chainer.link_hooks import SpectralNormalization
from chainer.serializers import NpzDeserializer

from stepsignal.adapters.chainer import internals
from stepsignal.adapters.replaying import objects_of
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
    value = value.array if isinstance(value, chainer.Variable) else value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    elif is_array(value):
        value = chainer.backend.CpuDevice().send(value)
    elif hasattr(value, "shape") and not isinstance(value, np.generic):  # another library's array
        value = host_value("a value of the trainer", value)
    return np.asarray(value)


def load_link(saved: Any, prefix: str, link: Any, may_be_newer: bool = False) -> None:
    """Load a link. A missing array is an error, unless the link has yet to initialize it.

    With ``may_be_newer``, any missing array is assumed to have been initialized after the save, and
    is reset.
    """
    parts = {f"{prefix[:-1]}{path}".rstrip("/"): part for path, part in link.namedlinks()}
    for (path, part), name in product(parts.items(), ("avg_mean", "avg_var")):
        if f"{path}/{name}" in saved and getattr(part, name, False) is None:
            setattr(part, name, None)
            part.register_persistent(name)  # Chainer 6 does that only at the first batch
    before = state_of(link, prefix)
    unset = [key for key in before if key not in saved and (before[key] is None or may_be_newer)]
    NpzDeserializer(saved, prefix, ignore_names=unset).load(link)
    for path, part in parts.items():
        for hook in part.local_link_hooks.values():
            key = f"{path}/{hook.vector_name}" if isinstance(hook, SpectralNormalization) else ""
            if key in saved and key not in before:
                hook.added(part)  # it makes its vector only once the link's weight has a shape
                NpzDeserializer(saved, f"{path}/", strict=False).load(part)
    for path, parameter in link.namedparams(include_uninit=False):
        internals.forget_master_copy(parameter)
        if prefix + path[1:] in unset:
            parameter.initialize(parameter.shape)
    for path, part in parts.items():
        for name, value in list(vars(part).items()):  # look for statistics, which are plain arrays
            key = f"{path}/{name}"
            if is_array(value) and key in unset:
                setattr(part, name, None)  # the next batch makes them anew
            elif is_array(value) and key in before and before[key] is None:
                setattr(part, name, part.device.send(value))  # Chainer leaves them on the host


def left_out(saved: Any, prefix: str, link: Any) -> list[str]:
    """After `load_link`, return the saved arrays for which the link had no place."""
    loaded = state_of(link, prefix)
    return [key[len(prefix) :] for key in saved if key.startswith(prefix) and key not in loaded]


def trained_links(trainer: Any) -> dict[str, Any]:
    """Return the optimizers' models and all the links in them, by path."""
    models = {name: one.target for name, one in trainer.updater.get_all_optimizers().items()}
    named = ((name, model) for name, model in models.items() if isinstance(model, chainer.Link))
    return {name + path: link for name, model in named for path, link in model.namedlinks()}


def accelerators(trainer: Any) -> dict[str, Any]:
    """Return the devices of the trained links by name, other than the CPU."""
    devices = [link.device for link in trained_links(trainer).values()]
    named = {str(one): one for one in devices if type(one) is not chainer.backend.CpuDevice}
    return {name: one for name, one in named.items() if not name.startswith(("@intel", "native"))}


def model_arrays(trainer: Any, controls: Any = None) -> dict[str, Any]:
    """Return by name the weights, and statistics such as those of batch normalization."""
    found: dict[str, Any] = {}
    for name, optimizer in trainer.updater.get_all_optimizers().items():
        if isinstance(optimizer.target, chainer.Link):
            state = state_of(optimizer.target, f"{name}/")
            found.update((key, value) for key, value in state.items() if is_array(value))
        groups = getattr(optimizer, "param_groups", ())
        parameters = (parameter for group in groups for parameter in group["params"])
        found.update((f"{name}#{index}", one.data) for index, one in enumerate(parameters))
    for name, module in objects_of(controls).items():
        if hasattr(module, "named_buffers"):
            found.update(module.named_buffers(name))
    return found


def is_array(value: Any) -> bool:
    return isinstance(value, chainer.get_array_types())


def write_array(target: Any, array: Any) -> None:
    device = chainer.backend.get_device_from_array(target)
    with chainer.using_device(device):  # CuPy writes only on the current device
        target[...] = device.send(array) if is_array(target) else target.new_tensor(array)


def is_chainer_optimizer(optimizer: Any) -> bool:
    """Return True for one of Chainer's optimizers, or for a wrapper of one such as ChainerMN's."""
    return isinstance(optimizer, chainer.Optimizer) or hasattr(optimizer, "hyperparam")


def update_rules(optimizer: Any, prefix: str = "") -> dict[str, Any]:
    """Return the update rule of each of an optimizer's parameters, by the parameter's path."""
    named = optimizer.target.namedparams() if is_chainer_optimizer(optimizer) else ()
    return {prefix + path: one.update_rule for path, one in named if one.update_rule is not None}


def hyperparameters(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's hyperparameters under "", and each parameter's under its path."""
    owners = {"": optimizer, **update_rules(optimizer)}
    return {path: one.hyperparam for path, one in owners.items() if hasattr(one, "hyperparam")}


def numbers_of(owner: Any) -> dict[str, Any]:
    """Return the owner's own attributes that are numbers, by name."""
    items = vars(owner).items()
    return {k: v for k, v in items if isinstance(v, (int, float)) and not isinstance(v, bool)}
