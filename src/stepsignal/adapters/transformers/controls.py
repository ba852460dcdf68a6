"""A trainer's controls."""

from __future__ import annotations

import os
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from stepsignal.adapters.torch_trainers import TrainerControls

# The first three say which of the Trainer's own checkpoints it must keep.
_OF_STATE = (
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
    "num_input_tokens_seen",
    "total_flos",
)


def _closed_sharding(trainer: Any) -> str | None:
    """None if the weights are whole on each rank, or DTensors."""
    layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    found = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP version 1": trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) == 1,
        "XLA's FSDP": getattr(trainer, "is_fsdp_xla_enabled", False),
        "pipeline parallelism": (getattr(layout, "pp_size", None) or 1) > 1,
    }
    return next(filter(found.get, found), None)


class TransformersControls(TrainerControls):
    def __init__(self, trainer: Any) -> None:
        super().__init__(
            model=trainer.model,
            optimizer=getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            scheduler=getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler),
            scaler=trainer.accelerator.scaler,
        )
        self._trainer, self._closed_sharding = trainer, _closed_sharding(trainer)
        if trainer.args.n_gpu > 1:  # it wraps the model in DataParallel
            kind = trainer.args.device.type
            self._of_replicas = [torch.device(kind, index) for index in range(trainer.args.n_gpu)]

    def _callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(one).__name__: one for one in callbacks if isinstance(one, ExportableState)}

    def trainers_state(self) -> dict[str, Any]:
        saved = {name: one.state().get("attributes", {}) for name, one in self._callbacks().items()}
        state = self._trainer.state
        return {**saved, "TrainerState": {name: getattr(state, name) for name in _OF_STATE}}

    def load_trainers_state(self, saved: dict[str, Any]) -> None:
        for name, owner in {**self._callbacks(), "TrainerState": self._trainer.state}.items():
            vars(owner).update(saved.get(name, {}))
        state = self._trainer.state
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
