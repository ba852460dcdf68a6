"""Saves, loads and steers a MindSpore network and its optimizer."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import nn, ops

from stepsignal.adapters.settings import constant_setting, unknown_setting
from stepsignal.core.controls import Controls

_ALIASES = {"learning_rate": "lr", "epsilon": "eps"}
_SETTINGS = ("learning_rate", "eps", "epsilon", "rho", "momentum", "beta1", "beta2", "weight_decay")


class MindSporeControls(Controls):
    def __init__(self, train_network: Any) -> None:
        self._network = train_network
        cells = (cell for _, cell in train_network.cells_and_names())
        self._optimizers = [cell for cell in cells if isinstance(cell, nn.Optimizer)]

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

    def save(self, path: str) -> None:
        named = [{"name": name, "data": one} for name, one in self._parameters().items()]
        ms.save_checkpoint(named, path)

    def load(self, path: str) -> None:
        _assign(self._parameters(), path)

    def load_weights(self, path: str) -> None:
        # The training cell's own parameters, such as a loss scale, are no weights.
        model = getattr(self._network, "network", self._network)
        trained = {one.name for optimizer in self._optimizers for one in optimizer.parameters}
        state = {one.name for cell in self._optimizers for one in cell.get_parameters()} - trained
        _assign({one.name: one for one in model.get_parameters() if one.name not in state}, path)

    def _parameters(self) -> dict[str, Any]:
        return {parameter.name: parameter for parameter in self._network.get_parameters()}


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
