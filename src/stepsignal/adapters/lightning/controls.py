"""A trainer's controls."""

from __future__ import annotations

from typing import Any

from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from stepsignal.adapters.torch.controls import TorchControls


def controls_for(trainer: Any) -> TorchControls | None:
    """None for a sharded model, of which no one rank holds the whole."""
    strategy = trainer.strategy
    is_whole = isinstance(strategy, (SingleDeviceStrategy, DDPStrategy))
    if not is_whole or isinstance(strategy, DeepSpeedStrategy):
        return None
    objects = {f"optimizer_{index}": one for index, one in enumerate(trainer.optimizers)}
    for index, config in enumerate(trainer.lr_scheduler_configs):
        objects[f"scheduler_{index}"] = config.scheduler
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return TorchControls(model=trainer.lightning_module, scaler=scaler, **objects)
