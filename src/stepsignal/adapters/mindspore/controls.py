"""Saves, loads and steers a MindSpore network and its optimizer."""

from __future__ import annotations

import inspect
import os
import re
import zlib
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import boost, nn, ops

from stepsignal.adapters.mindspore import internals
from stepsignal.adapters.mindspore.sharding import why_sharded
from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import (
    SHORT_NAMES,
    chosen_optimizers,
    constant_setting,
    plain_settings,
    unknown_setting,
)
from stepsignal.adapters.swapped import SwappedWeights
from stepsignal.layers.protocols import KnowsWeights
from stepsignal.support.errors import logger

_OWN_SEEDS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_SETTINGS = ("learning_rate", "eps", "epsilon", "rho", "momentum", "beta1", "beta2", "weight_decay")


class MindSporeControls(ReplayingControls, KnowsWeights):
    """Controls over cells, optimizers, parameters and random generators, each by name.

    It also takes what keeps its state in parameters, as loss scalers and schedulers do.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__(objects)
        for name, one in self._objects.items():
            if not (isinstance(one, nn.Cell) or _parameters_of(one)):
                raise TypeError(f"{name} must be a Cell, a generator or hold a Parameter: {one!r}")
        roots = [one for one in self._objects.values() if isinstance(one, nn.Cell)]
        self._cells = list({id(c): c for root in roots for _, c in root.cells_and_names()}.values())
        self._has_seeded_ops = False
        #: The parameters of the schedules, each with what it held before the last load.
        self._tables: list[tuple[str, Any, Any]] = []
        self._optimizers = [cell for cell in self._cells if _is_optimizer(cell)]
        self._named_optimizers = _optimizers_by_name(self._objects)
        #: The monitors' functions, and the names that `TrackerCallback` calls them with.
        self.before_update: dict[Callable[[str], object], list[str]] = {}

    def _settings(self, name: str) -> list[tuple[Any, str, Any]]:
        """The optimizer, the attribute and the value of each setting that the name means."""
        optimizers, setting = chosen_optimizers(name, self._named_optimizers)
        known = [
            (SHORT_NAMES.get(attribute, attribute), (optimizer, attribute, part))
            for optimizer in optimizers
            for attribute, value in _settings_of(optimizer).items()
            for part in _of_each_group(value)
        ]
        found = [one for short, one in known if short == SHORT_NAMES.get(setting, setting)]
        if not found:
            raise unknown_setting(setting, {short for short, _ in known})
        return found

    def get(self, name: str) -> Any:
        optimizer, _, value = self._settings(name)[0]
        if isinstance(value, nn.Cell):  # a schedule: its value at the last update
            value = value(ops.maximum(optimizer.global_step - 1, 0).astype(ms.int32))
        return value.reshape(()) if getattr(value, "ndim", 0) else value

    def watch_updates(self, function: Callable[[str], object]) -> Callable[[], object] | None:
        if any(map(_has_schedule, self._optimizers)):
            return None  # `get` looks back, which is right for the last step of a sink too
        self.before_update[function] = list(self._named_optimizers)
        return lambda: self.before_update.pop(function, None)

    def scale(self, name: str, factor: float) -> None:
        parameters = {}
        for _, attribute, value in self._settings(name):
            if not isinstance(value, ms.Parameter):
                raise constant_setting(name, _remedy(attribute))
            parameters[id(value)] = value
        for parameter in parameters.values():
            ops.assign(parameter, parameter * factor)  # PyNative mode would not see a set_data

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def learning_rates(self) -> Sequence[float]:
        rates = (_settings_of(optimizer)["learning_rate"] for optimizer in self._optimizers)
        rates = (rate[0] if isinstance(rate, tuple) else rate for rate in rates)
        return [float(rate) for rate in rates if isinstance(rate, ms.Parameter)]

    def optimizer_settings(self) -> Mapping[str, Any]:
        found = {
            f"{name}.class": type(one).__name__ for name, one in self._named_optimizers.items()
        }
        for name, value in self._each_setting():
            found.update(_described(name, value))
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Only parameters are in a snapshot. All other settings are the script's as it is."""
        for name, value in self._each_setting():
            if isinstance(value, ms.Parameter) and name in settings:
                _write(value, np.full(value.shape, settings[name]))
        for name, parameter, table in self._tables:
            if any(one.startswith(f"{name}.") for one in settings):
                _write(parameter, table)

    def _each_setting(self) -> Iterator[tuple[str, Any]]:
        for owner, optimizer in self._named_optimizers.items():
            for attribute, value in _settings_of(optimizer).items():
                parts, short = _of_each_group(value), SHORT_NAMES.get(attribute, attribute)
                for place, part in enumerate(parts):
                    yield f"{owner}.{place}.{short}" if parts[1:] else f"{owner}.{short}", part

    def weight_objects(self) -> Iterable[object]:
        return self._weights().values()

    def find_non_finite(self) -> Mapping[str, float]:
        of_optimizers = {id(one) for each in self._optimizers for one in _parameters_of(each)}
        return non_finite_among(
            (name, _read(one))
            for name, one in self._parameters().items()
            if one.requires_grad or id(one) in of_optimizers
        )

    def has_loss_scaler(self) -> bool:
        kinds = nn.TrainOneStepWithLossScaleCell, ms.amp.LossScaler
        return any(isinstance(one, kinds) for one in (*self._cells, *self._objects.values()))

    def save(self, path: str) -> None:
        named = [{"name": name, "data": one} for name, one in self._parameters().items()]
        named += [
            {"name": name, "data": getattr(*place)} for name, place in self._buffers().items()
        ]
        ms.save_checkpoint(named, path)
        os.chmod(path, 0o600)  # it was read-only, and Windows neither syncs nor deletes those
        self._save_random(path)

    def load(self, path: str) -> None:
        self._tables = [
            (name, parameter, _read(parameter).copy())
            for name, value in self._each_setting()
            for parameter in (_parameters_of(value) if isinstance(value, nn.Cell) else ())
        ]
        # A table of rates that has grown is the script's, like any other schedule.
        self._assign(self._parameters(), path, may_differ=[one for _, one, _ in self._tables])
        self._load_random(path)
        if self._has_seeded_ops or any(isinstance(cell, _OWN_SEEDS) for cell in self._cells):
            logger.warning(
                "the random state of nn.Dropout and of mindspore.ops is not restored; "
                "draw from NumPy"
            )

    def load_weights(self, path: str) -> None:
        self._assign(self._weights(), path)

    def roll_back(self, path: str) -> None:
        sums, counters = internals.gathered_gradients(self._cells)
        staying = {id(one) for one in (*sums, *counters, *self._going_on())}
        self._assign(
            {k: one for k, one in self._parameters().items() if id(one) not in staying}, path
        )
        for one in sums:
            ops.assign(one, ops.zeros_like(one))

    def _assign(
        self, parameters: dict[str, Any], path: str, may_differ: Sequence[Any] = ()
    ) -> None:
        """Load these parameters, and all buffers."""
        saved = ms.load_checkpoint(path)
        _assign(parameters, saved, path, may_differ)
        for name, (cell, attribute) in self._buffers().items():
            if name not in saved:  # release 0.2 saved none
                logger.warning("%s lacks the buffer %r, so set that yourself", path, name)
            elif saved[name].shape == getattr(cell, attribute).shape:
                _write(getattr(cell, attribute), _read(saved[name]))
            else:
                value = ms.Tensor(_read(saved[name])).astype(saved[name].dtype)
                cell.register_buffer(attribute, value)

    def _buffers(self) -> dict[str, tuple[Any, str]]:
        """By name, the cell and the attribute of each buffer that ``state_dict`` would have."""
        found: dict[str, tuple[Any, str]] = {}
        taken = set(self._parameters())
        for model in (one for one in self._models() if isinstance(one, nn.Cell)):
            for path, cell in model.cells_and_names():
                for attribute in internals.persistent_buffers(cell):
                    name = f"{path}.{attribute}".lstrip(".")
                    while name in taken:
                        name = f"other/{name}"
                    taken.add(name)
                    found[name] = cell, attribute
        return found

    def _going_on(self) -> list[Any]:
        """The parameters of settings, schedules and random generators."""
        owners = [
            one
            for one in self._objects.values()
            if isinstance(one, ms.Generator)
            or (hasattr(one, "optimizer") and not isinstance(one, nn.Cell))
        ]
        for optimizer in self._optimizers:
            values = _settings_of(optimizer).values()
            owners += [part for value in values for part in _of_each_group(value)]
            owners.append(getattr(optimizer, "global_step", None))
        return [parameter for owner in owners for parameter in _parameters_of(owner)]

    def device_bytes(self) -> int | None:
        is_on_cpu = ms.get_context("device_target") == "CPU"
        return None if is_on_cpu else int(ms.runtime.memory_allocated())

    def is_sharded(self) -> bool:
        return self._why_sharded() is not None

    def _why_sharded(self) -> str | None:
        return why_sharded(self._cells, list(self._parameters().values()))

    def why_unable(self, operation: str) -> str | None:
        if operation == "save_part":
            cause = self._why_sharded() or "the network is whole"
            return f"{cause}, and we cannot save MindSpore's slices; use its ModelCheckpoint"
        if operation == "gradient_norms":
            return super().why_unable(operation)
        if operation == "get" and not self._optimizers:
            return "MindSporeControls was given no optimizer"
        return None if self._parameters() else "no model was given; pass model=..."

    def _models(self) -> list[Any]:
        kinds = (nn.Cell, ms.Parameter)
        return [
            one
            for one in self._objects.values()
            if isinstance(one, kinds) and not _is_optimizer(one)
        ]

    def _weights(self) -> dict[str, Any]:
        trained = {id(one) for optimizer in self._optimizers for one in optimizer.parameters}
        gathering = [one for one in self._cells if isinstance(one, boost.GradientAccumulation)]
        state = {id(one) for cell in self._optimizers + gathering for one in _parameters_of(cell)}
        weights = {id(one) for model in self._models() for one in _parameters_of(model)}
        weights -= state - trained
        return {name: one for name, one in self._parameters().items() if id(one) in weights}

    def _parameters(self) -> dict[str, Any]:
        """Under its own name if no other has that, so that the file is a plain checkpoint."""
        found: dict[str, Any] = {}
        for owner, one in sorted(self._objects.items()):
            for parameter in _parameters_of(one):
                name = parameter.name
                while found.setdefault(name, parameter) is not parameter:
                    name = f"{owner}/{name}"
        return found

    def _random_state(self) -> dict[str, Any]:
        own = {"global": ms.get_rng_state().asnumpy().tolist(), "ops": internals.has_seeded_ops()}
        return {**super()._random_state(), **own}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        super()._set_random_state(state)
        self._has_seeded_ops = state["ops"]
        ms.set_rng_state(ms.Tensor(np.array(state["global"], np.uint8)))


class NetworkControls(MindSporeControls):
    """Of the cell that ``Model`` trains. Its own parameters, as a loss scale, are no weights."""

    def _models(self) -> list[Any]:
        return [getattr(one, "network", one) for one in self._objects.values()]

    def swapped_weights(self) -> SwappedWeights:
        return SwappedWeights(self._weights, _read, _write)


def _read(parameter: Any) -> Any:
    return (parameter.float() if parameter.dtype == ms.bfloat16 else parameter).asnumpy()


def _write(parameter: Any, array: Any) -> None:
    ops.assign(parameter, ms.Tensor(array).astype(parameter.dtype))


def _is_optimizer(one: Any) -> bool:
    return isinstance(one, nn.Optimizer) or hasattr(one, "param_groups")


def _has_schedule(optimizer: Any) -> bool:
    return any(getattr(optimizer, name, False) for name in ("dynamic_lr", "dynamic_weight_decay"))


def _optimizers_by_name(objects: Mapping[str, Any]) -> dict[str, Any]:
    """By keyword, or by the attributes that lead to one, without a last ``optimizer``."""
    found = {key: one for key, one in objects.items() if _is_optimizer(one)}
    for key, root in objects.items():
        for path, cell in root.cells_and_names() if isinstance(root, nn.Cell) else ():
            if _is_optimizer(cell):
                name = re.sub(r"(^|\.)optimizer$", "", path) or key
                if found.setdefault(name, cell) is not cell:
                    found[f"{key}.{path}"] = cell
    return found


def _of_each_group(value: Any) -> Sequence[Any]:
    return list(value) if isinstance(value, (tuple, list, nn.CellList)) else [value]


def _settings_of(optimizer: Any) -> dict[str, Any]:
    if hasattr(optimizer, "param_groups"):  # those of mint and experimental, in PyTorch's style
        return {"learning_rate": tuple(group["lr"] for group in optimizer.param_groups)}
    return {name: getattr(optimizer, name) for name in _SETTINGS if hasattr(optimizer, name)}


def _described(name: str, setting: Any) -> dict[str, Any]:
    """Return a setting as plain values. A schedule gives its arguments, or its table's checksum."""
    owner, _, key = name.rpartition(".")
    if not isinstance(setting, nn.Cell):
        return plain_settings(
            owner, {key: _read(setting) if hasattr(setting, "asnumpy") else setting}
        )
    arguments = inspect.signature(type(setting).__init__).parameters
    own = {key: value for key, value in vars(setting).items() if key in arguments}
    for table in map(_read, _parameters_of(setting)):
        own["table"] = f"{table.size} values with the checksum {zlib.crc32(table.tobytes())}"
    return plain_settings(name, {"class": type(setting).__name__, **own})


def _parameters_of(one: Any) -> list[Any]:
    if isinstance(one, nn.Cell):
        found = [*one.get_parameters(), *(each["lr"] for each in getattr(one, "param_groups", ()))]
    else:
        found = [one] if isinstance(one, ms.Parameter) else [*getattr(one, "__dict__", {}).values()]
    return [part for part in found if isinstance(part, ms.Parameter)]


def _remedy(attribute: str) -> str:
    if attribute == "learning_rate":
        return "give the optimizer a number instead of a schedule"
    return (
        f"before training, set optimizer.{attribute} = Parameter(Tensor(...), name={attribute!r})"
    )


def _assign(
    parameters: dict[str, Any], saved: dict[str, Any], path: str, may_differ: Sequence[Any]
) -> None:
    unfit = {
        name
        for name, one in parameters.items()
        if getattr(saved.get(name), "shape", 0) != one.shape
    }
    needed = sorted(name for name in unfit if id(parameters[name]) not in map(id, may_differ))
    if needed:
        raise ValueError(f"{path} lacks {needed}, or has them in another shape")
    for name in parameters.keys() - unfit:
        ops.assign(parameters[name], saved[name])
