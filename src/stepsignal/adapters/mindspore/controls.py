"""Saves, loads and steers a MindSpore network and its optimizer."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import boost, nn, ops

from stepsignal.adapters.mindspore import internals
from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import SHORT_NAMES, constant_setting, unknown_setting
from stepsignal.adapters.swapped import SwappedWeights
from stepsignal.support.errors import logger

_OWN_SEEDS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_SETTINGS = ("learning_rate", "eps", "epsilon", "rho", "momentum", "beta1", "beta2", "weight_decay")


class MindSporeControls(ReplayingControls):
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
        self._optimizers = [cell for cell in self._cells if _is_optimizer(cell)]

    def scale(self, name: str, factor: float) -> None:
        settings = [
            (SHORT_NAMES.get(attribute, attribute), attribute, value)
            for optimizer in self._optimizers
            for attribute, value in _settings_of(optimizer).items()
        ]
        wanted = SHORT_NAMES.get(name, name)
        parameters = {}
        for attribute, value in (one[1:] for one in settings if one[0] == wanted):
            for part in value if isinstance(value, tuple) else (value,):
                if not isinstance(part, ms.Parameter):
                    raise constant_setting(name, _remedy(attribute))
                parameters[id(part)] = part
        if not parameters:
            raise unknown_setting(name, {one[0] for one in settings})
        for parameter in parameters.values():
            ops.assign(parameter, parameter * factor)  # PyNative mode would not see a set_data

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def learning_rates(self) -> Sequence[float]:
        rates = (_settings_of(optimizer)["learning_rate"] for optimizer in self._optimizers)
        rates = (rate[0] if isinstance(rate, tuple) else rate for rate in rates)
        return [float(rate) for rate in rates if isinstance(rate, ms.Parameter)]

    def find_non_finite(self) -> Mapping[str, float]:
        return non_finite_among((name, _read(one)) for name, one in self._parameters().items())

    def save(self, path: str) -> None:
        named = [{"name": name, "data": one} for name, one in self._parameters().items()]
        ms.save_checkpoint(named, path)
        self._save_random(path)

    def load(self, path: str) -> None:
        _assign(self._parameters(), path)
        self._load_random(path)
        if self._has_seeded_ops or any(isinstance(cell, _OWN_SEEDS) for cell in self._cells):
            logger.warning("the random state of nn.Dropout and of mindspore.ops is not restored")

    def load_weights(self, path: str) -> None:
        _assign(self._weights(), path)

    def why_unable(self, operation: str) -> str | None:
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


def _settings_of(optimizer: Any) -> dict[str, Any]:
    if hasattr(optimizer, "param_groups"):  # those of mint and experimental, in PyTorch's style
        return {"learning_rate": tuple(group["lr"] for group in optimizer.param_groups)}
    return {name: getattr(optimizer, name) for name in _SETTINGS if hasattr(optimizer, name)}


def _parameters_of(one: Any) -> list[Any]:
    if isinstance(one, nn.Cell):
        found = [
            *one.get_parameters(),
            *(group["lr"] for group in getattr(one, "param_groups", ())),
        ]
    else:
        found = [one] if isinstance(one, ms.Parameter) else [*getattr(one, "__dict__", {}).values()]
    return [part for part in found if isinstance(part, ms.Parameter)]


def _remedy(attribute: str) -> str:
    if attribute == "learning_rate":
        return "give the optimizer a number instead of a schedule"
    return (
        f"before training, set optimizer.{attribute} = Parameter(Tensor(...), name={attribute!r})"
    )


def _assign(parameters: dict[str, Any], path: str) -> None:
    saved = ms.load_checkpoint(path)
    unfit = [
        name
        for name, one in parameters.items()
        if getattr(saved.get(name), "shape", 0) != one.shape
    ]
    if unfit:
        raise ValueError(f"{path} lacks {unfit}, or has them in another shape")
    for name, parameter in parameters.items():
        ops.assign(parameter, saved[name])
