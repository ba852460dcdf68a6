"""Collects what a module has passed to ``self.log``, without waiting for the device."""

from __future__ import annotations

from typing import Any

import torch

from stepsignal.adapters.lightning import internals
from stepsignal.adapters.lightning.packages import package_of


class StepValues:
    """Tells newly logged values from old ones, since Lightning keeps each name's last for ever."""

    def __init__(self) -> None:
        self._seen: dict[str, Any] = {}

    def fresh(self, trainer: Any) -> dict[str, Any]:
        """Return the per-step values that have been logged since the previous call."""
        values = {}
        for key, metadata, value in internals.step_metrics(trainer):
            # The module's on_train_batch_end runs after ours, so its values are a batch old.
            if value is not self._seen.get(key) and metadata.fx != "on_train_batch_end":
                self._seen[key] = value
                if metadata.on_step and isinstance(value, torch.Tensor):
                    values[metadata.name] = value
        return values


def epoch_values(trainer: Any) -> dict[str, Any]:
    metrics = internals.epoch_metrics(trainer)
    return {name: value for name, value in metrics if isinstance(value, torch.Tensor)}


def may_recompute_loss(trainer: Any) -> bool:
    """Return True if a step may compute its loss several times, as under LBFGS or SAM."""
    module = trainer.lightning_module
    if not module.automatic_optimization:
        return False
    own_step = type(module).optimizer_step is not package_of(trainer).LightningModule.optimizer_step
    return own_step or any(
        isinstance(optimizer, torch.optim.LBFGS)
        or not type(optimizer).__module__.startswith("torch.optim")
        for optimizer in trainer.optimizers
    )


def loss_in(outputs: Any) -> Any:
    """Return the loss in a step's outputs as a scalar tensor, or None if they have none."""
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        return None
    return loss.reshape(()) if loss.ndim else loss
