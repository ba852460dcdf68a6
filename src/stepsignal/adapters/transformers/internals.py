"""The private names of transformers that the adapter relies on."""

from __future__ import annotations

import inspect
from typing import Any

import transformers

from stepsignal.adapters.hooking import require_names, unsupported

RUN_EPOCH, EVALUATE, SAVE_CHECKPOINT = "_run_epoch", "_evaluate", "_save_checkpoint"
AFTER_CALLBACKS, LOAD_RANDOM_STATE = "_maybe_log_save_evaluate", "_load_rng_state"
_COUNTERS = ("_globalstep_last_logged", "_initial_global_step")
_TESTED = "5.27"


def check(trainer: Any) -> None:
    methods = (RUN_EPOCH, EVALUATE, SAVE_CHECKPOINT, AFTER_CALLBACKS, LOAD_RANDOM_STATE)
    require_names(transformers, _TESTED, trainer, *methods, *_COUNTERS)
    taken = inspect.signature(getattr(transformers.Trainer, RUN_EPOCH)).parameters
    for name in {"epoch", *inside_epoch("", 0, 0)}.difference(taken):
        raise unsupported(transformers, _TESTED, f"the argument {name} of Trainer.{RUN_EPOCH}")


def move_counters(trainer: Any, step: int) -> None:
    for name in _COUNTERS:
        setattr(trainer, name, step)


def inside_epoch(checkpoint: str, epoch: int, batches: int) -> dict[str, Any]:
    """The arguments with which an epoch passes over its first batches."""
    return {
        "resume_from_checkpoint": checkpoint,
        "epochs_trained": epoch,
        "steps_trained_in_current_epoch": batches,
    }
