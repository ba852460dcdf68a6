"""Saves, loads and steers a MindSpore network and its optimizer."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from stepsignal.adapters.replaying import ReplayingControls, non_finite_among
from stepsignal.adapters.settings import constant_setting, unknown_setting
from stepsignal.support.errors import logger

_ALIASES = {"learning_rate": "lr", "epsilon": "eps"}
_OWN_SEEDS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_SETTINGS = ("learning_rate", "eps", "epsilon", "rho", "momentum", "beta1", "beta2", "weight_decay")


class MindSporeControls(ReplayingControls):
    """Controls over any cells, optimizers, parameters and random generators, each by name."""

    def __init__(self, **objects: Any) -> None:
        super().__init__(objects)
        self._objects = {
            name: one
            for name, one in objects.items()
            if one is not None and name not in self._generators
        }
        for name, one in self._objects.items():
            if not isinstance(one, (nn.Cell, ms.Parameter)):
                raise TypeError(f"{name} must be a Cell, a Parameter or a generator, got {one!r}")
        roots = [one for one in self._objects.values() if isinstance(one, nn.Cell)]
        self._cells = list({id(c): c for root in roots for _, c in root.cells_and_names()}.values())
        self._optimizers = [cell for cell in self._cells if isinstance(cell, nn.Optimizer)]

    def scale(self, name: str, factor: float) -> None:
        settings = [
            (_ALIASES.get(attribute, attribute), attribute, getattr(optimizer, attribute))
            for optimizer in self._optimizers
            for attribute in _SETTINGS
            if hasattr(optimizer, attribute)
        ]
        wanted = _ALIASES.get(name, name)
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
        rates = (optimizer.learning_rate for optimizer in self._optimizers)
        return [float(rate) for rate in rates if isinstance(rate, ms.Parameter)]

    def find_non_finite(self) -> Mapping[str, float]:
        named = self._parameters().items()
        floats = ((n, one.float() if one.dtype == ms.bfloat16 else one) for n, one in named)
        return non_finite_among((name, one.asnumpy()) for name, one in floats)

    def save(self, path: str) -> None:
        named = [{"name": name, "data": one} for name, one in self._parameters().items()]
        ms.save_checkpoint(named, path)
        self._save_random(path)

    def load(self, path: str) -> None:
        _assign(self._parameters(), path)
        self._load_random(path)
        if any(isinstance(cell, _OWN_SEEDS) for cell in self._cells):
            logger.warning("the random state of nn.Dropout is not restored")

    def load_weights(self, path: str) -> None:
        weights = self._weights()
        _assign({n: one for n, one in self._parameters().items() if id(one) in weights}, path)

    def why_unable(self, operation: str) -> str | None:
        return None if self._parameters() else "no model was given; pass model=..."

    def _models(self) -> list[Any]:
        return [one for one in self._objects.values() if not isinstance(one, nn.Optimizer)]

    def _weights(self) -> set[int]:
        trained = {id(one) for optimizer in self._optimizers for one in optimizer.parameters}
        state = {id(one) for cell in self._optimizers for one in cell.get_parameters()} - trained
        return {id(one) for model in self._models() for one in _parameters_of(model)} - state

    def _parameters(self) -> dict[str, Any]:
        """Under its own name if no other has that, so that the file is a plain checkpoint."""
        found: dict[str, Any] = {}
        for owner, one in sorted(self._objects.items()):
            for parameter in _parameters_of(one):
                is_free = found.get(parameter.name, parameter) is parameter
                found[parameter.name if is_free else f"{owner}/{parameter.name}"] = parameter
        return found

    def _random_state(self) -> dict[str, Any]:
        return {**super()._random_state(), "global": ms.get_rng_state().asnumpy().tolist()}

    def _set_random_state(self, state: dict[str, Any]) -> None:
        super()._set_random_state(state)
        ms.set_rng_state(ms.Tensor(np.array(state["global"], np.uint8)))


class NetworkControls(MindSporeControls):
    """Of the cell that ``Model`` trains. Its own parameters, as a loss scale, are no weights."""

    def _models(self) -> list[Any]:
        return [getattr(one, "network", one) for one in self._objects.values()]


def _parameters_of(one: Any) -> Any:
    return [one] if isinstance(one, ms.Parameter) else one.get_parameters()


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
