"""The private names of transformers that the adapter relies on."""

from __future__ import annotations

import inspect
from typing import Any, Mapping, NamedTuple

import transformers

from stepsignal.adapters.private import lack_of, lacking, warn_of_lack
from stepsignal.support.callers import stack
from stepsignal.tracker import Tracker

RUN_EPOCH = "_run_epoch"
AFTER_CALLBACKS = "_maybe_log_save_evaluate"
LOAD_RANDOM_STATE = "_load_rng_state"
LOAD_BEST = "_load_best_model"
#: The count behind the ``num_tokens`` that TRL's trainers log.
TOKENS_OF_TRL = "_total_train_tokens"
#: Before transformers 5, one method holds all of training.
HAS_EPOCH_METHOD = int(transformers.__version__.partition(".")[0]) >= 5
#: The start of the warning that the Trainer logs when an epoch has no batch.
NO_BATCH = "There seems not to be a single sample"
_COUNTERS = ["_globalstep_last_logged", *(["_initial_global_step"] if HAS_EPOCH_METHOD else [])]
_TESTED = "4.57 and 5.27"


def lack_in(trainer: Any, *names: str) -> str | None:
    """Return a sentence about the first of these names that the Trainer lacks, or None."""
    return lacking(transformers, _TESTED, trainer, *names)


def lack_for_resuming(trainer: Any) -> str | None:
    """Return a sentence about a name without which the Trainer cannot be moved, or None."""
    method = RUN_EPOCH if HAS_EPOCH_METHOD else "_inner_training_loop"
    lack = lack_in(trainer, method, "get_batch_samples", LOAD_RANDOM_STATE, *_COUNTERS)
    if lack is not None:
        return lack
    code = inspect.unwrap(getattr(transformers.Trainer, method)).__code__
    needed = ["epoch", *mid_epoch_arguments("", 0, 0)]
    if not HAS_EPOCH_METHOD:
        needed = ["current_gradient_accumulation_steps", "skip_first_batches"]
    absent = [name for name in needed if name not in (*code.co_varnames, *code.co_names)]
    return lack_of(transformers, _TESTED, f"{absent[0]} in Trainer.{method}") if absent else None


def methods_of_loop(trainer: Any) -> list[str]:
    """Return the method that runs an epoch, or without one, each method that the loop calls."""
    own = ["get_batch_samples", "training_step", "evaluate", AFTER_CALLBACKS]
    others = ["callback_handler.call_event", "accelerator.clip_grad_norm_", "optimizer.step"]
    return [RUN_EPOCH] if hasattr(trainer, RUN_EPOCH) else own + others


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


def running_evaluation(tracker: Tracker) -> RunningEvaluation | None:
    """Return the evaluation whose loop is on the call stack, or None if none can be read."""
    for frame in stack():
        if frame.f_code.co_name == "evaluation_loop":
            variables = frame.f_locals
            if "self" not in variables or "description" not in variables:
                return None  # a subclass has its own loop, with other variables
            if "losses" not in variables:
                lack = lack_of(transformers, _TESTED, "the variable losses in evaluation_loop")
                warn_of_lack(tracker, lack, "an evaluation's first batch has no loss")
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
