"""The private names of transformers that the adapter relies on."""

from __future__ import annotations

import inspect
from typing import Any, Mapping, NamedTuple

import transformers

from stepsignal.adapters.hooking import unsupported
from stepsignal.adapters.private import require_names
from stepsignal.support.callers import stack

RUN_EPOCH = "_run_epoch"
EVALUATE = "_evaluate"
SAVE_CHECKPOINT = "_save_checkpoint"
AFTER_CALLBACKS = "_maybe_log_save_evaluate"
LOAD_RANDOM_STATE = "_load_rng_state"
LOAD_BEST = "_load_best_model"
#: Before transformers 5, one method holds all of training.
HAS_EPOCH_METHOD = int(transformers.__version__.partition(".")[0]) >= 5
#: The start of the warning that the Trainer logs when an epoch has no batch.
NO_BATCH = "There seems not to be a single sample"
_COUNTERS = ["_globalstep_last_logged"]
if HAS_EPOCH_METHOD:
    _COUNTERS.append("_initial_global_step")
_TESTED = "4.57 and 5.27"


def check(trainer: Any) -> None:
    """Raise an error if this version of transformers lacks a private name that is used here."""
    methods = (EVALUATE, SAVE_CHECKPOINT, AFTER_CALLBACKS, LOAD_RANDOM_STATE, LOAD_BEST)
    require_names(transformers, _TESTED, trainer, "get_batch_samples", *methods, *_COUNTERS)
    if not HAS_EPOCH_METHOD:
        loop = inspect.unwrap(transformers.Trainer._inner_training_loop).__code__
        if "current_gradient_accumulation_steps" not in loop.co_names:
            raise unsupported(transformers, _TESTED, "Trainer.current_gradient_accumulation_steps")
        return
    require_names(transformers, _TESTED, trainer, RUN_EPOCH)
    parameters = inspect.signature(getattr(transformers.Trainer, RUN_EPOCH)).parameters
    for name in {"epoch", *mid_epoch_arguments("", 0, 0)}.difference(parameters):
        raise unsupported(transformers, _TESTED, f"the argument {name} of Trainer.{RUN_EPOCH}")


def move_counters(trainer: Any, step: int) -> None:
    """Set the Trainer's private step counters, as if it had started at ``step``."""
    for name in _COUNTERS:
        setattr(trainer, name, step)


def mid_epoch_arguments(checkpoint: str, epoch: int, batches: int) -> dict[str, Any]:
    """Return the arguments that make ``Trainer._run_epoch`` skip an epoch's first batches."""
    return {
        "resume_from_checkpoint": checkpoint,
        "epochs_trained": epoch,
        "steps_trained_in_current_epoch": batches,
    }


class RunningEvaluation(NamedTuple):
    """What the call stack shows of an evaluation that is under way."""

    trainer: Any
    description: str
    loss: Any  # the last batch's loss
    arguments: Mapping[str, Any]  # the arguments of ``evaluate``, if that began the loop


def running_evaluation() -> RunningEvaluation | None:
    """Return the evaluation whose loop is on the call stack, or None if none can be read."""
    for frame in stack():
        if frame.f_code.co_name == "evaluation_loop":
            variables = frame.f_locals
            if not {"self", "description"} <= variables.keys():
                return None  # a subclass has its own loop, with other variables
            # The batch's loss is repeated for each example, and gathered from all ranks.
            losses = variables.get("losses")
            loss = None if losses is None else losses.flatten()[0]
            return RunningEvaluation(
                variables["self"], variables["description"], loss, running_arguments()
            )
    return None


def running_arguments() -> Mapping[str, Any]:
    """Return the local variables of the outermost ``Trainer.evaluate`` on the call stack.

    With several data sets, that method calls itself for each.
    """
    code = inspect.unwrap(transformers.Trainer.evaluate).__code__
    calls = [frame.f_locals for frame in stack() if frame.f_code is code]
    return calls[-1] if calls else {}
