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
    """Controls over cells, optimizers, parameters and random generators, each given by name.

    It also accepts any object that keeps its state in parameters, such as a loss scaler or a
    scheduler.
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
        """Return the optimizer, the attribute and the value of each setting that ``name`` means."""
        optimizers, setting = chosen_optimizers(name, self._named_optimizers)
        known = [
            (SHORT_NAMES.get(attribute, attribute), (optimizer, attribute, part))
            for optimizer in optimizers
            for attribute, value in _settings_of(optimizer).items()
            for part in _of_each_group(value)
        ]
        found = [entry for short, entry in known if short == SHORT_NAMES.get(setting, setting)]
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
            return (
                None  # `get` gives the last update's value, which is right under data sinking too
            )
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
            f"{name}.class": type(optimizer).__name__
            for name, optimizer in self._named_optimizers.items()
        }
        for name, value in self._each_setting():
            found.update(_described(name, value))
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Set the named settings that are parameters, and the tables of the named schedules.

        A snapshot holds only parameters, so the other settings already are as the script has set
        them.
        """
        for name, value in self._each_setting():
            if isinstance(value, ms.Parameter) and name in settings:
                _write(value, np.full(value.shape, settings[name]))
        for name, parameter, table in self._tables:
            if any(key.startswith(f"{name}.") for key in settings):
                _write(parameter, table)

    def _each_setting(self) -> Iterator[tuple[str, Any]]:
        for owner, optimizer in self._named_optimizers.items():
            for attribute, value in _settings_of(optimizer).items():
                parts = _of_each_group(value)
                short = SHORT_NAMES.get(attribute, attribute)
                for index, part in enumerate(parts):
                    prefix = f"{owner}.{index}" if len(parts) > 1 else owner
                    yield f"{prefix}.{short}", part

    def weight_objects(self) -> Iterable[object]:
        return self._weights().values()

    def find_non_finite(self) -> Mapping[str, float]:
        of_optimizers = {
            id(parameter)
            for optimizer in self._optimizers
            for parameter in _parameters_of(optimizer)
        }
        return non_finite_among(
            (name, _read(parameter))
            for name, parameter in self._parameters().items()
            if parameter.requires_grad or id(parameter) in of_optimizers
        )

    def has_loss_scaler(self) -> bool:
        kinds = nn.TrainOneStepWithLossScaleCell, ms.amp.LossScaler
        return any(isinstance(one, kinds) for one in (*self._cells, *self._objects.values()))

    def save(self, path: str) -> None:
        named = [
            {"name": name, "data": parameter} for name, parameter in self._parameters().items()
        ]
        named += [
            {"name": name, "data": getattr(cell, attribute)}
            for name, (cell, attribute) in self._buffers().items()
        ]
        ms.save_checkpoint(named, path)
        # MindSpore makes the file read-only, and Windows neither syncs nor deletes such files.
        os.chmod(path, 0o600)
        self._save_random(path)

    def load(self, path: str) -> None:
        self._tables = [
            (name, parameter, _read(parameter).copy())
            for name, value in self._each_setting()
            if isinstance(value, nn.Cell)
            for parameter in _parameters_of(value)
        ]
        # If a table of rates has changed in size, the script's table is kept, as any schedule is.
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
        staying = {id(parameter) for parameter in (*sums, *counters, *self._kept_in_rollback())}
        self._assign(
            {
                k: parameter
                for k, parameter in self._parameters().items()
                if id(parameter) not in staying
            },
            path,
        )
        for total in sums:
            ops.assign(total, ops.zeros_like(total))

    def _assign(
        self, parameters: dict[str, Any], path: str, may_differ: Sequence[Any] = ()
    ) -> None:
        """Load these parameters, and all buffers."""
        saved = ms.load_checkpoint(path)
        _assign(parameters, saved, path, may_differ)
        for name, (cell, attribute) in self._buffers().items():
            if name not in saved:  # snapshots of release 0.2 have no buffers
                logger.warning("%s lacks the buffer %r, so set that yourself", path, name)
            elif saved[name].shape == getattr(cell, attribute).shape:
                _write(getattr(cell, attribute), _read(saved[name]))
            else:
                value = ms.Tensor(_read(saved[name])).astype(saved[name].dtype)
                cell.register_buffer(attribute, value)

    def _buffers(self) -> dict[str, tuple[Any, str]]:
        """Return, by name, the cell and attribute of each buffer that ``state_dict`` would have."""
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

    def _kept_in_rollback(self) -> list[Any]:
        """Return the parameters of settings, schedules and generators, which a rollback keeps."""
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
        """Return the models' parameters by name, without optimizer or accumulation state."""
        trained = {id(one) for optimizer in self._optimizers for one in optimizer.parameters}
        gathering = [one for one in self._cells if isinstance(one, boost.GradientAccumulation)]
        state = {id(one) for cell in self._optimizers + gathering for one in _parameters_of(cell)}
        weights = {id(one) for model in self._models() for one in _parameters_of(model)}
        weights -= state - trained
        return {name: one for name, one in self._parameters().items() if id(one) in weights}

    def _parameters(self) -> dict[str, Any]:
        """Return all parameters, by their names in a snapshot.

        A parameter keeps its own name unless another has taken it, so that the file is a plain
        MindSpore checkpoint.
        """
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
    """Controls over the cell that ``Model`` trains, which wraps the user's network.

    The wrapper's own parameters, such as a loss scale, do not count as weights.
    """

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
    """Return the optimizers among and inside the objects, by name.

    The name is the object's keyword, or the path of attributes that leads to the optimizer, without
    a final ``optimizer``.
    """
    found = {key: one for key, one in objects.items() if _is_optimizer(one)}
    for key, root in objects.items():
        if not isinstance(root, nn.Cell):
            continue
        for path, cell in root.cells_and_names():
            if _is_optimizer(cell):
                name = re.sub(r"(^|\.)optimizer$", "", path) or key
                if found.setdefault(name, cell) is not cell:
                    found[f"{key}.{path}"] = cell
    return found


def _of_each_group(value: Any) -> Sequence[Any]:
    """Return a setting's value for each parameter group, or its single value in a list."""
    return list(value) if isinstance(value, (tuple, list, nn.CellList)) else [value]


def _settings_of(optimizer: Any) -> dict[str, Any]:
    if hasattr(optimizer, "param_groups"):  # PyTorch-style optimizers, from mint or experimental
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


def _parameters_of(owner: Any) -> list[Any]:
    if isinstance(owner, nn.Cell):
        found = [
            *owner.get_parameters(),
            *(group["lr"] for group in getattr(owner, "param_groups", ())),
        ]
    elif isinstance(owner, ms.Parameter):
        found = [owner]
    else:
        found = [*getattr(owner, "__dict__", {}).values()]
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
    """Assign the saved values to the parameters.

    Raise if a value is missing or has another shape. A parameter in ``may_differ`` is left as it is
    instead.
    """
    unfit = {
        name
        for name, parameter in parameters.items()
        if getattr(saved.get(name), "shape", 0) != parameter.shape
    }
    needed = sorted(name for name in unfit if id(parameters[name]) not in map(id, may_differ))
    if needed:
        raise ValueError(f"{path} lacks {needed}, or has them in another shape")
    for name in parameters.keys() - unfit:
        ops.assign(parameters[name], saved[name])
