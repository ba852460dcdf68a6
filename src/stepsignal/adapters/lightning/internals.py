"""The private parts of Lightning: its loops, its logged results and its signal handlers.

Each constant is a path of attributes from the trainer, or a tuple of such paths. Recording needs
none of them, so whatever does need one asks `lacking_in` first.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import fields
from operator import attrgetter
from typing import Any, Callable, Iterator

from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.lightning.packages import package_of
from stepsignal.adapters.private import lack_of, lacking

_TESTED = "2.4 and 2.6"
_EPOCH_LOOP = "fit_loop.epoch_loop"

#: An optimizer's closure calls this for ``training_step``. Its result has a ``loss``.
FORWARD = f"{_EPOCH_LOOP}.automatic_optimization._training_step"
#: This comes after all hooks of an epoch's end, and before plateau schedulers.
LOGGED_EPOCH = "_logger_connector.on_epoch_end"
#: This comes after a batch's callbacks, and runs a validation if one is due.
FINISH_BATCH = f"{_EPOCH_LOOP}.on_advance_end"
VALIDATE = f"{_EPOCH_LOOP}.val_loop.run"
FINISH_EPOCH = "fit_loop.on_advance_end"
BEFORE_FETCH, AFTER_FETCH = f"{_EPOCH_LOOP}._on_before_fetch", f"{_EPOCH_LOOP}._on_after_fetch"
#: This comes just before the first epoch's loaders are opened, and before ``on_train_start``.
BEFORE_LOADERS = "fit_loop._load_combined_loader_states"
START_PASS = f"{_EPOCH_LOOP}.on_run_start"
#: Unlike ``trainer.callback_metrics``, this computes nothing, which might call the other ranks.
LAST_METRICS = "_logger_connector._callback_metrics"
CLUSTER = "_accelerator_connector.cluster_environment"
ON_SIGTERM = "_signal_connector._sigterm_notifier_fn"
#: Once this is true, Lightning's loops raise after the batch, or the epoch, that they are in.
HAS_SIGTERM = "_signal_connector.received_sigterm"
ON_REQUEUE = "_signal_connector._slurm_sigusr_handler_fn"
FIT_VALIDATION_DATA = f"{_EPOCH_LOOP}.val_loop._data_source.instance"
VALIDATION_DATA = "validate_loop._data_source.instance"
_FOR_MOVING = (
    "fit_loop._restarting",
    "fit_loop.epoch_progress.total.completed",
    "fit_loop._data_fetcher.done",
    "fit_loop._data_fetcher.teardown",
    f"{_EPOCH_LOOP}._batches_that_stepped",
    f"{_EPOCH_LOOP}.batch_progress.current",
    f"{_EPOCH_LOOP}.batch_progress.is_last_batch",
    f"{_EPOCH_LOOP}.automatic_optimization.optim_progress.optimizer.step",
    f"{_EPOCH_LOOP}.manual_optimization.optim_step_progress",
)


def _root_of(trainer: Any) -> Any:
    return sys.modules[package_of(trainer).__name__.partition(".")[0]]


def lacking_in(trainer: Any, *paths: str) -> str | None:
    """Return a sentence about the first name on these paths that Lightning lacks, or None."""
    for path in paths:
        owner = trainer
        for name in path.split("."):
            if not hasattr(owner, name):
                return lacking(_root_of(trainer), _TESTED, owner, name)
            owner = getattr(owner, name)
    return None


def lack_in_error(trainer: Any, error: AttributeError) -> str:
    """Return that sentence for a name which can be checked only by reading it."""
    return lack_of(_root_of(trainer), _TESTED, str(error).rpartition(" ")[2].strip("'"))


def value_at(trainer: Any, path: str) -> Any:
    return attrgetter(path)(trainer)


def wrap_at(undo: ExitStack, trainer: Any, path: str, wrapper: Callable[..., Any]) -> str | None:
    """Wrap the method at this path, or else return what `lacking_in` says of it."""
    lack, (owner, _, name) = lacking_in(trainer, path), path.rpartition(".")
    if lack is None:
        wrap(undo, value_at(trainer, owner), name, wrapper)
    return lack


def note_sigterm(trainer: Any) -> None:
    trainer._signal_connector.received_sigterm = True


def logs_hyperparameters(owner: Any) -> bool:
    return bool(owner._log_hyperparams)


def has_restart_stages(trainer: Any) -> bool:
    """Return whether Lightning knows where in its loops a checkpoint was saved, as from 2.5 on.

    An earlier release runs a checkpoint's validation again.
    """
    return tuple(map(int, _root_of(trainer).__version__.split(".")[:2])) >= (2, 5)


def lacking_to_move(trainer: Any) -> str | None:
    """Return a sentence about a name that `move_loops` or `skip_batches` would miss, or None."""
    newer = ["fit_loop.on_iteration_done"] if has_restart_stages(trainer) else []
    return lacking_in(trainer, *_FOR_MOVING, *newer)


def move_loops(trainer: Any, step: int, epoch: int, batch: int) -> None:
    """Set the counters of Lightning's loops to the start of a resumed epoch.

    ``step`` already includes the epoch's first ``batch`` batches, but the counters of batches leave
    those for `skip_batches` to add.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit_loop.epoch_progress.reset()
    _advance(fit_loop.epoch_progress, epoch)
    epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    epoch_loop.batch_progress.reset()
    if trainer.num_training_batches == float("inf"):
        before_this_epoch = max(0, step * trainer.accumulate_grad_batches - batch)
    else:
        before_this_epoch = epoch * trainer.num_training_batches
    _advance(epoch_loop.batch_progress, before_this_epoch)
    is_automatic = trainer.lightning_module.automatic_optimization
    epoch_loop._batches_that_stepped = step if is_automatic else before_this_epoch + batch
    for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
        loop._restarting = False  # cancel any restart from one of Lightning's own checkpoints
        if has_restart_stages(trainer):
            loop.on_iteration_done()


def skip_batches(trainer: Any, fetcher: Any, count: int) -> None:
    """Draw and discard ``count`` batches, and count them as done."""
    for _ in range(count):  # a loop over the fetcher would call `iter`, which reshuffles
        next(fetcher, None)
    progress = trainer.fit_loop.epoch_loop.batch_progress
    _advance(progress, count)
    progress.is_last_batch = fetcher.done


def _advance(progress: Any, count: int) -> None:
    for counts in (progress.total, progress.current):
        for field in fields(counts):
            setattr(counts, field.name, getattr(counts, field.name) + count)


def step_metrics(trainer: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key, the metadata and the last value of each name that training has logged."""
    for key, metric in trainer.fit_loop.epoch_loop._results.items():
        yield key, metric.meta, metric._forward_cache


def epoch_metrics(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Yield the epoch's metrics of all loaders, under their names in ``callback_metrics``."""
    results = trainer._results
    for metric in results.values():
        if not metric.has_reset:
            name = results._forked_name(metric, on_step=False)[0]
            yield name, results._get_cache(metric, on_step=False)
