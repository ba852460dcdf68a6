"""Finds a network's optimizers, and describes their settings."""

from __future__ import annotations

import inspect
import re
import zlib
from typing import Any, Iterator, Mapping

from mindspore import nn

from stepsignal.adapters import settings
from stepsignal.adapters.mindspore.tensors import parameters_of, read

_SETTINGS = ("learning_rate", "eps", "epsilon", "rho", "momentum", "beta1", "beta2", "weight_decay")


def optimizer_of(params: Any) -> Any:
    """Return the optimizer that a ``Model`` trains with, or None if it does not show one."""
    return params.get("optimizer") or getattr(params.train_network, "optimizer", None)


def arguments_of(params: Any, epochs: int) -> dict[str, Any]:
    """Return a training's settings, which become the config if the user gave none."""
    arguments = {"epochs": epochs, "batch_size": params.train_dataset.get_batch_size()}
    optimizer = optimizer_of(params)
    rate = getattr(optimizer, "learning_rate", None)
    if optimizer is not None:
        arguments["optimizer"] = type(optimizer).__name__
    if rate is not None and getattr(rate, "ndim", None) == 0:
        arguments["lr"] = float(str(rate.asnumpy()))  # gives 0.1, not the nearest float32
    return arguments


def is_optimizer(one: Any) -> bool:
    return isinstance(one, nn.Optimizer) or hasattr(one, "param_groups")


def by_name(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the optimizers among and inside the objects, by name.

    The name is the object's keyword, or the path of attributes that leads to the optimizer, without
    a final ``optimizer``.
    """
    found = {key: one for key, one in objects.items() if is_optimizer(one)}
    for key, root in objects.items():
        if not isinstance(root, nn.Cell):
            continue
        for path, cell in root.cells_and_names():
            if is_optimizer(cell):
                name = re.sub(r"(^|\.)optimizer$", "", path) or key
                if found.setdefault(name, cell) is not cell:
                    found[f"{key}.{path}"] = cell
    return found


def settings_of(optimizer: Any) -> dict[str, Any]:
    if hasattr(optimizer, "param_groups"):  # PyTorch-style optimizers, from mint or experimental
        return {"learning_rate": tuple(group["lr"] for group in optimizer.param_groups)}
    return {name: getattr(optimizer, name) for name in _SETTINGS if hasattr(optimizer, name)}


def _of_each_group(optimizer: Any) -> Iterator[tuple[str, str, str, Any]]:
    """Yield the group's prefix, the short name, the attribute and the value of each setting."""
    for attribute, value in settings_of(optimizer).items():
        parts = list(value) if isinstance(value, (tuple, list, nn.CellList)) else [value]
        for index, part in enumerate(parts):
            prefix = f"{index}." if len(parts) > 1 else ""
            yield prefix, settings.SHORT_NAMES.get(attribute, attribute), attribute, part


def each_setting(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the full name and the value of each setting of the named optimizers."""
    for owner, optimizer in named.items():
        for prefix, short, _, value in _of_each_group(optimizer):
            yield f"{owner}.{prefix}{short}", value


def settings_named(name: str, named: Mapping[str, Any]) -> list[tuple[Any, str, Any]]:
    """Return the optimizer, the attribute and the value of each setting that ``name`` means."""
    chosen, setting = settings.chosen_optimizers(name, named)
    known: dict[str, list[tuple[Any, str, Any]]] = {}
    for optimizer in chosen:
        for _, short, attribute, value in _of_each_group(optimizer):
            known.setdefault(short, []).append((optimizer, attribute, value))
    found = known.get(settings.SHORT_NAMES.get(setting, setting))
    if not found:
        raise settings.unknown_setting(setting, set(known))
    return found


def described(name: str, setting: Any) -> dict[str, Any]:
    """Return a setting as plain values. A schedule gives its arguments, or its table's checksum."""
    owner, _, key = name.rpartition(".")
    if not isinstance(setting, nn.Cell):
        value = read(setting) if hasattr(setting, "asnumpy") else setting
        return settings.plain_settings(owner, {key: value})
    arguments = inspect.signature(type(setting).__init__).parameters
    own = {key: value for key, value in vars(setting).items() if key in arguments}
    for table in map(read, parameters_of(setting)):
        own["table"] = f"{table.size} values with the checksum {zlib.crc32(table.tobytes())}"
    return settings.plain_settings(name, {"class": type(setting).__name__, **own})


def lag_of(scheduler: Any, saved: Mapping[str, Any]) -> int:
    """Return how often a new scheduler must step to be where the saved one was.

    MindSpore names a scheduler's count after its class, and the saved class may be another.
    """
    own = scheduler.last_epoch
    names = [own.name] if own.name in saved else [one for one in saved if "last_epoch_" in one]
    counts, done = {int(read(saved[name])) for name in names}, int(read(own))
    if len(counts) != 1 and not done:
        raise ValueError(
            f"the snapshot does not tell how often {type(scheduler).__name__} should have stepped, "
            "since the loop may step it after each update or each epoch; step it in before_load"
        )
    return counts.pop() - done if len(counts) == 1 else 0


def remedy_for_constant(name: str) -> str:
    if name == "learning_rate":
        return "give the optimizer a number instead of a schedule"
    return f"before training, set optimizer.{name} = Parameter(Tensor(...), name={name!r})"
