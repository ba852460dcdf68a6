"""Saves, loads and steers a MindSpore network and its optimizer."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import boost, nn, ops

from stepsignal.adapters.mindspore import group, internals, optimizers
from stepsignal.adapters.mindspore.checkpoint import copies_of, entries_of, write_checkpoint
from stepsignal.adapters.mindspore.optimizers import each_setting, is_optimizer, settings_named
from stepsignal.adapters.mindspore.tensors import assign_saved, parameters_of, read, write
from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.scored import ScoredWeights
from stepsignal.adapters.settings import constant_setting
from stepsignal.layers.protocols import Branches, ExpectsPosition, KnowsWeights, Position
from stepsignal.staging.buffers import HostBuffers
from stepsignal.staging.controls import Staged, StagingControls
from stepsignal.support.errors import logger

_OWN_SEEDS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_NOT_RESTORED = "the random state of nn.Dropout and of mindspore.ops is not restored; use NumPy's"


class MindSporeControls(
    ReplayingControls, StagingControls, KnowsWeights, Branches, ExpectsPosition
):
    """Controls over cells, optimizers, parameters and random generators, each given by name.

    It also accepts a ``ParameterTuple``, and any object that keeps its state in parameters, such
    as a loss scaler or a scheduler.

    A snapshot's ``model.ckpt`` is an ordinary checkpoint. It does not pass through MindIO. Keep an
    average of the weights in the network, or give its cell to the controls.

    To decay a setting other than "lr", make it a parameter first, as in ``optimizer.epsilon =
    Parameter(Tensor(1e-6), name="epsilon")``. Graph mode allows that for Adam, but not for Adadelta
    or RMSProp.

    In a branch, the optimizer must have the same parameters as the parent's. If the parent had no
    scheduler, step the branch's in ``before_load``.
    """

    def __init__(self, **objects: Any) -> None:
        super().__init__(objects)
        for name, one in self._objects.items():
            if not (isinstance(one, nn.Cell) or parameters_of(one)):
                raise TypeError(f"{name} must be a Cell, a generator or hold a Parameter: {one!r}")
        roots = [one for one in self._objects.values() if isinstance(one, nn.Cell)]
        self._cells = list({id(c): c for root in roots for _, c in root.cells_and_names()}.values())
        self._has_seeded_ops = False
        #: Whether the next load is of a later stage, whose model may have grown since this one.
        self._is_in_later_stage = False
        #: The parameters of the schedules, each with what it held before the last load.
        self._tables: list[tuple[str, Any, Any]] = []
        plain = (one for one in self._objects.values() if not isinstance(one, nn.Cell))
        self._schedulers = [one for one in plain if hasattr(one, "optimizer")]
        #: Each scheduler that a branch has left as the script made it, with the steps that it lags.
        self._lags: list[tuple[Any, int]] = []
        self._optimizers = [cell for cell in self._cells if is_optimizer(cell)]
        self._named_optimizers = optimizers.by_name(self._objects)
        #: The monitors' functions, and the names that `TrackerCallback` calls them with.
        self.before_update: dict[Callable[[str], object], list[str]] = {}

    def get(self, name: str) -> Any:
        optimizer, _, value = settings_named(name, self._named_optimizers)[0]
        if isinstance(value, nn.Cell):  # a schedule: its value at the last update
            value = value(ops.maximum(optimizer.global_step - 1, 0).to(ms.int32))
        return value.reshape(()) if getattr(value, "ndim", 0) else value

    def watch_updates(self, function: Callable[[str], object]) -> Callable[[], object] | None:
        if any(isinstance(value, nn.Cell) for _, value in each_setting(self._named_optimizers)):
            return None  # `get` gives a schedule's last value, which is right in a data sink too
        self.before_update[function] = list(self._named_optimizers)
        return lambda: self.before_update.pop(function, None)

    def scale(self, name: str, factor: float) -> None:
        parameters = {}
        for _, attribute, value in settings_named(name, self._named_optimizers):
            if not isinstance(value, ms.Parameter):
                raise constant_setting(name, optimizers.remedy_for_constant(attribute))
            parameters[id(value)] = value
        for parameter in parameters.values():
            write(parameter, parameter * factor)

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def learning_rates(self) -> Sequence[float]:
        rates = (
            optimizers.settings_of(optimizer)["learning_rate"] for optimizer in self._optimizers
        )
        rates = (rate[0] if isinstance(rate, tuple) else rate for rate in rates)
        return [float(rate) for rate in rates if isinstance(rate, ms.Parameter)]

    def optimizer_settings(self) -> Mapping[str, Any]:
        named = self._named_optimizers.items()
        found = {f"{name}.class": type(optimizer).__name__ for name, optimizer in named}
        for name, value in each_setting(self._named_optimizers):
            found.update(optimizers.described(name, value))
        return found

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Set the named settings that are parameters, and the tables of the named schedules.

        A snapshot holds only parameters, so the other settings already are as the script has set
        them.
        """
        for name, value in each_setting(self._named_optimizers):
            if isinstance(value, ms.Parameter) and name in settings:
                write(value, np.full(value.shape, settings[name]))
        for name, parameter, table in self._tables:
            if any(key.startswith(f"{name}.") for key in settings):
                write(parameter, table)
        while self._lags:  # most schedulers compute each rate from the one before
            scheduler, steps = self._lags.pop(0)
            for _ in range(steps):
                scheduler.step()

    def weight_objects(self) -> Iterable[object]:
        return self._weights().values()

    def find_non_finite(self) -> Mapping[str, float]:
        return non_finite_among((name, read(one)) for name, one in self._trained().items())

    def _trained(self) -> dict[str, Any]:
        """Return the trained weights and the optimizers' parameters, by name."""
        of_optimizers = {id(one) for cell in self._optimizers for one in parameters_of(cell)}
        named = self._parameters().items()
        return {name: one for name, one in named if one.requires_grad or id(one) in of_optimizers}

    def has_loss_scaler(self) -> bool:
        kinds = nn.TrainOneStepWithLossScaleCell, ms.amp.LossScaler
        return any(isinstance(one, kinds) for one in (*self._cells, *self._objects.values()))

    def save(self, path: str) -> None:
        write_checkpoint(_with_ending(path), entries_of(self._tensors()))
        _names_file(path).write_text(json.dumps(self._weight_names()))
        self._save_random(path)

    def copy_state(self, buffers: HostBuffers) -> Staged:
        copies, write_random = copies_of(self._tensors(), buffers), self._copy_random()
        trained_names, weight_names = set(self._trained()), self._weight_names()

        def write_copy(path: str) -> None:
            write_checkpoint(_with_ending(path), copies)
            _names_file(path).write_text(json.dumps(weight_names))
            write_random(path)

        def check_copy() -> Mapping[str, float]:
            trained = (entry for entry in copies if entry.name in trained_names)
            return non_finite_among((entry.name, entry.floats()) for entry in trained)

        return Staged(write_copy, check_copy)

    def _tensors(self) -> dict[str, Any]:
        """Return all that a checkpoint holds, by name."""
        buffers = {name: getattr(*place) for name, place in self._buffers().items()}
        return {**self._parameters(), **buffers}

    def _weight_names(self) -> dict[str, list[str]]:
        """Return the names of the weights and buffers that each of the given objects holds.

        A checkpoint does not tell these from the optimizers' state.
        """
        weights, buffers, found = self._weights(), self._buffers(), {}
        for owner, one in self._objects.items():
            cells = [cell for _, cell in one.cells_and_names()] if isinstance(one, nn.Cell) else []
            held = set(map(id, (*parameters_of(one), *cells)))
            found[owner] = [name for name, weight in weights.items() if id(weight) in held]
            found[owner] += [name for name, (cell, _) in buffers.items() if id(cell) in held]
        return found

    def _check_is_whole(self, path: str) -> None:
        """Raise if a load would leave out a saved weight of one of the given objects."""
        if not _names_file(path).exists():  # releases 0.1 and 0.2 wrote none
            return
        saved, tensors = json.loads(_names_file(path).read_text()), self._tensors()
        for owner in self._objects:
            extra = [name for name in saved.get(owner, ()) if name not in tensors]
            if extra:
                raise ValueError(f"{path} has {extra}, which {owner!r} lacks")

    def expect_position(self, position: Position) -> None:
        self._is_in_later_stage = position.is_in_later_stage

    def load(self, path: str) -> None:
        if not self._is_in_later_stage:
            self._check_is_whole(path)
        self._load(self._parameters(), path)

    def branch(self, path: str) -> None:
        self._check_is_whole(path)
        own = {id(parameter) for one in self._schedulers for parameter in parameters_of(one)}
        named = self._parameters().items()
        saved = self._load({name: one for name, one in named if id(one) not in own}, path)
        self._lags = [(one, optimizers.lag_of(one, saved)) for one in self._schedulers]

    def _load(self, parameters: dict[str, Any], path: str) -> dict[str, Any]:
        """Load these parameters and the random state, and return all that the checkpoint holds."""
        self._tables = [
            (name, parameter, read(parameter).copy())
            for name, value in each_setting(self._named_optimizers)
            if isinstance(value, nn.Cell)
            for parameter in parameters_of(value)
        ]
        # A setting that has changed in kind or in size keeps the script's value.
        values = (value for _, value in each_setting(self._named_optimizers))
        saved = self._assign(
            parameters, path, [one for own in values for one in parameters_of(own)]
        )
        self._load_random(path)
        if self._has_seeded_ops or any(isinstance(cell, _OWN_SEEDS) for cell in self._cells):
            logger.warning(_NOT_RESTORED)
        return saved

    def load_weights(self, path: str) -> None:
        self._assign(self._weights(), path)

    def roll_back(self, path: str) -> None:
        sums, counters = internals.gathered_gradients(self._cells)
        staying = {id(parameter) for parameter in (*sums, *counters, *self._kept_in_rollback())}
        named = self._parameters().items()
        self._assign({name: one for name, one in named if id(one) not in staying}, path)
        for total in sums:
            write(total, ops.zeros_like(total))

    def _assign(
        self, parameters: dict[str, Any], path: str, may_differ: Any = ()
    ) -> dict[str, Any]:
        """Load these parameters and all buffers, and return all that the checkpoint holds."""
        saved: dict[str, Any] = ms.load_checkpoint(_with_ending(path))
        assign_saved(parameters, saved, path, may_differ)
        for name, (cell, attribute) in self._buffers().items():
            if name not in saved:  # snapshots of release 0.2 have no buffers
                logger.warning("%s lacks the buffer %r, so set that yourself", path, name)
            elif saved[name].shape == getattr(cell, attribute).shape:
                write(getattr(cell, attribute), saved[name])
            else:
                value = ms.Tensor(read(saved[name])).to(saved[name].dtype)
                cell.register_buffer(attribute, value)
        return saved

    def _buffers(self) -> dict[str, tuple[Any, str]]:
        """Return, by name, the cell and attribute of each buffer that ``state_dict`` would have."""
        found: dict[str, tuple[Any, str]] = {}
        taken = set(self._parameters())
        for model in (one for one in self._models() if isinstance(one, nn.Cell)):
            for path, cell in model.cells_and_names():
                own = [attribute for attribute, _ in cell.named_buffers(recurse=False)]
                for attribute in [one for one in own if one in cell.state_dict()]:
                    name = f"{path}.{attribute}".lstrip(".")
                    while name in taken:
                        name = f"other/{name}"
                    taken.add(name)
                    found[name] = cell, attribute
        return found

    def _kept_in_rollback(self) -> list[Any]:
        """Return the parameters of settings, schedules and generators, which a rollback keeps."""
        plain = [one for one in self._objects.values() if not isinstance(one, nn.Cell)]
        owners = [one for one in plain if isinstance(one, ms.Generator)]
        owners += self._schedulers
        owners += [value for _, value in each_setting(self._named_optimizers)]
        owners += [getattr(optimizer, "global_step", None) for optimizer in self._optimizers]
        return [parameter for owner in owners for parameter in parameters_of(owner)]

    def device_bytes(self) -> int | None:
        is_on_cpu = ms.get_context("device_target") == "CPU"
        return None if is_on_cpu else int(ms.runtime.memory_allocated())

    def is_sharded(self) -> bool:
        return group.why_sharded(self._cells, self._parameters()) is not None

    def why_unable(self, operation: str) -> str | None:
        if operation == "save_part":
            cause = group.why_sharded(self._cells, self._parameters()) or "the network is whole"
            return f"{cause}, and we cannot save MindSpore's slices; use its ModelCheckpoint"
        if operation == "gradient_norms":
            return super().why_unable(operation)
        if operation == "get" and not self._optimizers:
            return "MindSporeControls was given no optimizer"
        lack = internals.lack_for(operation, self._cells)
        return lack if lack or self._parameters() else "no model was given; pass model=..."

    def _models(self) -> list[Any]:
        kinds, objects = (nn.Cell, ms.Parameter, tuple, list), self._objects.values()
        return [one for one in objects if isinstance(one, kinds) and not is_optimizer(one)]

    def _weights(self) -> dict[str, Any]:
        """Return the models' parameters by name, without optimizer or accumulation state."""
        trained = {id(one) for optimizer in self._optimizers for one in optimizer.parameters}
        gathering = [one for one in self._cells if isinstance(one, boost.GradientAccumulation)]
        state = {id(one) for cell in self._optimizers + gathering for one in parameters_of(cell)}
        weights = {id(one) for model in self._models() for one in parameters_of(model)}
        weights -= state - trained
        return {name: one for name, one in self._parameters().items() if id(one) in weights}

    def _parameters(self) -> dict[str, Any]:
        """Return all parameters, by their names in a snapshot.

        A parameter keeps its own name unless another has taken it, so that the file is a plain
        MindSpore checkpoint.
        """
        found: dict[str, Any] = {}
        for owner, one in sorted(self._objects.items()):
            for parameter in parameters_of(one):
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

    def scored_weights(self) -> ScoredWeights:
        return ScoredWeights(self._weights, read, write)


def _names_file(path: str) -> Path:
    return Path(path).with_name("weight_names.json")


def _with_ending(path: str | os.PathLike[str]) -> str:
    """Return the path with the ending that MindSpore gives a checkpoint, and demands of one."""
    return os.fspath(path) if os.fspath(path).endswith("ckpt") else f"{os.fspath(path)}.ckpt"
