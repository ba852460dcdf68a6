"""What a module has passed to ``self.log``, taken without reading the device."""

from __future__ import annotations

import re
from typing import Any

import torch

from stepsignal.adapters.lightning import internals


class StepValues:
    """Lightning keeps a name's last value for ever, so this notes which ones it has seen."""

    def __init__(self) -> None:
        self._seen: dict[str, Any] = {}

    def fresh(self, trainer: Any) -> dict[str, Any]:
        values = {}
        for key, about, value in internals.step_metrics(trainer):
            # The module's on_train_batch_end comes after ours: its values are the last step's.
            if value is not self._seen.get(key) and about.fx != "on_train_batch_end":
                self._seen[key] = value
                if about.on_step and isinstance(value, torch.Tensor):
                    values[about.name] = value
        return values


def epoch_values(trainer: Any) -> dict[str, Any]:
    metrics = internals.epoch_metrics(trainer)
    return {name: value for name, value in metrics if isinstance(value, torch.Tensor)}


def without_prefix(metrics: dict[str, Any]) -> dict[str, Any]:
    short = {name: re.sub(r"^(val|valid|validation|eval)[_/](?=.)", "", name) for name in metrics}
    unique = len(set(short.values())) == len(short)
    return {short[name] if unique else name: value for name, value in metrics.items()}


def loss_in(outputs: Any) -> Any:
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        return None
    return loss.reshape(()) if loss.ndim else loss
