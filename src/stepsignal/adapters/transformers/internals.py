"""The private names of transformers that the adapter relies on."""

from __future__ import annotations

import inspect
from typing import Any, Mapping, NamedTuple

import transformers

from stepsignal.adapters.hooking import require_names, unsupported
from stepsignal.support.callers import stack

RUN_EPOCH, EVALUATE, SAVE_CHECKPOINT = "_run_epoch", "_evaluate", "_save_checkpoint"
AFTER_CALLBACKS, LOAD_RANDOM_STATE = "_maybe_log_save_evaluate", "_load_rng_state"
LOAD_BEST = "_load_best_model"
#: Before transformers 5, one method holds all of training.
HAS_EPOCH_METHOD = int(transformers.__version__.partition(".")[0]) >= 5
#: How the Trainer's log begins when an epoch has no batch.
NO_BATCH = "There seems not to be a single sample"
_COUNTERS = ("_globalstep_last_logged", *["_initial_global_step"] * HAS_EPOCH_METHOD)
_TESTED = "4.57 and 5.27"


def check(trainer: Any) -> None:
    methods = (EVALUATE, SAVE_CHECKPOINT, AFTER_CALLBACKS, LOAD_RANDOM_STATE, LOAD_BEST)
    require_names(transformers, _TESTED, trainer, "get_batch_samples", *methods, *_COUNTERS)
    if not HAS_EPOCH_METHOD:
        loop = inspect.unwrap(transformers.Trainer._inner_training_loop).__code__
        if "current_gradient_accumulation_steps" not in loop.co_names:
            raise unsupported(transformers, _TESTED, "Trainer.current_gradient_accumulation_steps")
        return
    require_names(transformers, _TESTED, trainer, RUN_EPOCH)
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


class RunningEvaluation(NamedTuple):
    trainer: Any
    description: str
    loss: Any  # of the last batch
    arguments: Mapping[str, Any]  # of the call of ``evaluate``, if that began it


def running_evaluation() -> RunningEvaluation | None:
    """Describe the loop over batches that has called us."""
    for frame in stack():
        if frame.f_code.co_name == "evaluation_loop":
            own = frame.f_locals
            if not {"self", "description"} <= own.keys():
                return None  # a subclass's loop, of another make
            losses = own.get("losses")  # repeated for each example, and gathered from the ranks
            loss = None if losses is None else losses.flatten()[0]
            return RunningEvaluation(own["self"], own["description"], loss, running_arguments())
    return None


def running_arguments() -> Mapping[str, Any]:
    """Return the variables of the outermost ``Trainer.evaluate``. Each data set has a call too."""
    code = inspect.unwrap(transformers.Trainer.evaluate).__code__
    return next(iter([one.f_locals for one in stack() if one.f_code is code][-1:]), {})
