"""A trainer's controls."""

from __future__ import annotations

import warnings
from typing import Any

from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from stepsignal.adapters.lightning import internals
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
    objects["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
    for index, loader in enumerate(internals.train_loaders(trainer)):
        objects[f"generator_{index}"] = getattr(loader, "generator", None)
    if averaging_of(trainer) is not None:
        return _AveragedControls(trainer, objects)
    return TorchControls(model=trainer.lightning_module, **objects)


def averaging_of(trainer: Any) -> Any:
    return next((one for one in trainer.callbacks if isinstance(one, WeightAveraging)), None)


class _AveragedControls(TorchControls):
    """As in Lightning's own checkpoints, the model's entry has the average, which is validated."""

    def __init__(self, trainer: Any, objects: dict[str, Any]) -> None:
        super().__init__(model=trainer.lightning_module, **objects)
        self._averaging, self._owners = averaging_of(trainer), (trainer, trainer.lightning_module)

    def _checkpoint(self) -> dict[str, Any]:
        checkpoint = {"state_dict": self._owners[1].state_dict()}
        self._averaging.on_save_checkpoint(*self._owners, checkpoint)
        return checkpoint

    def _states(self, names: list[str]) -> dict[str, Any]:
        saved = super()._states(names)
        if "model" in names:
            saved["averaging"] = {**self._checkpoint(), "callback": self._averaging.state_dict()}
            saved["model"] = saved["averaging"].pop("state_dict")
        return saved

    def _take(self, saved: dict[str, Any], names: list[str]) -> None:
        super()._take(saved, names)
        if "averaging" in saved:
            checkpoint = {**saved["averaging"], "state_dict": saved["model"]}
            self._averaging.on_load_checkpoint(*self._owners, checkpoint)
            self._averaging.load_state_dict(checkpoint["callback"])
        elif "model" in names:
            warnings.warn(
                "this snapshot has no averaged weights, so they start afresh", stacklevel=2
            )

    def load_weights(self, path: str) -> None:
        weights = self._read(path, ["model"])["model"]
        both = {"state_dict": weights, "current_model_state": weights}
        self._averaging.on_load_checkpoint(*self._owners, {**self._checkpoint(), **both})
