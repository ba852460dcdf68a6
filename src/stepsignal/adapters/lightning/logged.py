"""What a module has passed to ``self.log``, taken without reading the device."""

from __future__ import annotations

from typing import Any

import torch

from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.packages import package_of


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


def may_pass_twice(trainer: Any) -> bool:
    """Whether a step may compute its loss several times, as under LBFGS or SAM."""
    module = trainer.lightning_module
    if not module.automatic_optimization:
        return False
    own_step = type(module).optimizer_step is not package_of(trainer).LightningModule.optimizer_step
    return own_step or any(
        isinstance(one, torch.optim.LBFGS) or not type(one).__module__.startswith("torch.optim")
        for one in trainer.optimizers
    )


def loss_in(outputs: Any) -> Any:
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        return None
    return loss.reshape(()) if loss.ndim else loss
