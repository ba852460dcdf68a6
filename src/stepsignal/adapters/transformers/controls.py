"""Saves, loads and steers a transformers ``Trainer``."""

from __future__ import annotations

import os
from typing import Any

import torch
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState

from stepsignal.adapters.torch.intervals import EACH_STEP, note_interval
from stepsignal.adapters.torch_trainers import TrainerControls
from stepsignal.adapters.transformers.internals import TOKENS_OF_TRL
from stepsignal.layers.protocols import Position

# The fields of `TrainerState` that a snapshot holds. The best ones tell the Trainer which of its
# own checkpoints to keep.
_BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")
_STATE_FIELDS = (*_BEST_FIELDS, "num_input_tokens_seen", "total_flos")


def _unsupported_sharding(trainer: Any) -> str | None:
    """Return the name of a kind of sharding that puts the weights out of reach.

    Return None if the weights are whole on each rank, or are DTensors.
    """
    layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    found = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP version 1": trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) == 1,
        "XLA's FSDP": getattr(trainer, "is_fsdp_xla_enabled", False),
        "pipeline parallelism": (getattr(layout, "pp_size", None) or 1) > 1,
    }
    return next((name for name, is_used in found.items() if is_used), None)


class TransformersControls(TrainerControls):
    """The controls of a Trainer's model, optimizer, scheduler, loss scaler and callbacks."""

    def __init__(self, trainer: Any) -> None:
        super().__init__(
            model=trainer.model,
            optimizer=getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            scheduler=getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler),
            scaler=trainer.accelerator.scaler,
        )
        self._trainer = trainer
        for scheduler in self._schedulers:
            note_interval(scheduler, EACH_STEP)
        self._unsupported_sharding = _unsupported_sharding(trainer)
        if trainer.args.n_gpu > 1:  # the Trainer wraps the model in DataParallel
            kind = trainer.args.device.type
            self._replica_devices = [
                torch.device(kind, index) for index in range(trainer.args.n_gpu)
            ]

    def _callbacks(self) -> dict[str, Any]:
        """Return the Trainer's callbacks that have state to save, by the names of their classes."""
        callbacks = self._trainer.callback_handler.callbacks
        return {
            type(callback).__name__: callback
            for callback in callbacks
            if isinstance(callback, ExportableState)
        }

    def trainer_state(self) -> dict[str, Any]:
        saved = {
            name: callback.state().get("attributes", {})
            for name, callback in self._callbacks().items()
        }
        if hasattr(self._trainer, TOKENS_OF_TRL):
            saved["Trainer"] = {TOKENS_OF_TRL: getattr(self._trainer, TOKENS_OF_TRL)}
        state = self._trainer.state
        return {**saved, "TrainerState": {name: getattr(state, name) for name in _STATE_FIELDS}}

    def state_for_branch(self, saved: dict[str, Any], position: Position | None) -> dict[str, Any]:
        callbacks = self._callbacks().items()
        stoppers = [name for name, one in callbacks if isinstance(one, EarlyStoppingCallback)]
        fields = saved.get("TrainerState", {})
        return {
            **{name: state for name, state in saved.items() if name not in stoppers},
            "TrainerState": {name: fields[name] for name in fields if name not in _BEST_FIELDS},
        }

    def load_trainer_state(self, saved: dict[str, Any]) -> None:
        own = {"Trainer": self._trainer, "TrainerState": self._trainer.state}
        for name, owner in {**self._callbacks(), **own}.items():
            vars(owner).update(saved.get(name, {}))
        state = self._trainer.state
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
