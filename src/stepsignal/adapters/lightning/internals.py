"""The private parts of Lightning that the adapter relies on: its loops, and its logged results."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable, Iterator

import lightning
from lightning.pytorch.trainer.connectors.logger_connector import result

from stepsignal.adapters.hooking import require_names, wrap

Wrapper = Callable[..., Any]
_TESTED = "2.6"


def check(trainer: Any) -> None:
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    require_names(lightning, _TESTED, result, "_ResultCollection", "_ResultMetric", "_Metadata")
    metric = result._ResultMetric(result._Metadata("training_step", "name"), is_tensor=True)
    for owner, names in (
        (trainer, "_results"),
        (fit_loop, "on_advance_end on_iteration_done epoch_progress"),
        (fit_loop, "_combined_loader _load_combined_loader_states"),
        (fit_loop.epoch_progress, "increment_by"),
        (epoch_loop, "on_run_start on_advance_end val_loop batch_progress"),
        (epoch_loop, "_results _batches_that_stepped _num_ready_batches_reached"),
        (result._ResultCollection, "valid_items _get_cache _forked_name"),
        (metric, "_forward_cache"),
    ):
        require_names(lightning, _TESTED, owner, *names.split())


def wrap_loops(
    undo: ExitStack,
    trainer: Any,
    *,
    start_pass: Wrapper,
    finish_batch: Wrapper,
    validate: Wrapper,
    finish_epoch: Wrapper,
) -> None:
    """A batch is finished, after its callbacks, by a validation if one is due."""
    epoch_loop = trainer.fit_loop.epoch_loop
    wrap(undo, epoch_loop, "on_run_start", start_pass)
    wrap(undo, epoch_loop, "on_advance_end", finish_batch)
    wrap(undo, epoch_loop.val_loop, "run", validate)
    wrap(undo, trainer.fit_loop, "on_advance_end", finish_epoch)


def wrap_first_order(undo: ExitStack, trainer: Any, wrapper: Wrapper) -> None:
    """This comes just before the first epoch's loaders are opened, and before any callback."""
    wrap(undo, trainer.fit_loop, "_load_combined_loader_states", wrapper)


def train_loaders(trainer: Any) -> list[Any]:
    return list(getattr(trainer.fit_loop._combined_loader, "flattened", ()))


def has_seen_all_batches(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def move_loops(trainer: Any, step: int, epoch: int, batch: int) -> None:
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit_loop.epoch_progress.reset()
    fit_loop.epoch_progress.increment_by(epoch)
    epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    epoch_loop._batches_that_stepped = step
    epoch_loop.batch_progress.reset()
    size, per_step = trainer.num_training_batches, trainer.accumulate_grad_batches
    before_this_epoch = max(0, step * per_step - batch) if size == float("inf") else epoch * size
    epoch_loop.batch_progress.increment_by(before_this_epoch)
    fit_loop.on_iteration_done()  # forgets a restart from one of Lightning's own checkpoints


def skip_batches(trainer: Any, fetcher: Any, count: int) -> None:
    for _ in range(count):  # not over the fetcher: `iter` would draw another order
        next(fetcher, None)
    trainer.fit_loop.epoch_loop.batch_progress.increment_by(count, is_last_batch=fetcher.done)


def finish_batch(trainer: Any, fetcher: Any) -> None:
    trainer.fit_loop.epoch_loop.on_advance_end(fetcher)


def step_metrics(trainer: Any) -> Iterator[tuple[str, Any, Any]]:
    """The key, the description and the last value of each name that training has logged."""
    for key, metric in trainer.fit_loop.epoch_loop._results.items():
        yield key, metric.meta, metric._forward_cache


def epoch_metrics(trainer: Any) -> Iterator[tuple[str, Any]]:
    results = trainer._results
    for _, metric in results.valid_items():
        name = results._forked_name(metric, on_step=False)[0]
        yield name, results._get_cache(metric, on_step=False)
