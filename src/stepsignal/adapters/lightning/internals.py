"""The private parts of Lightning that the adapter relies on: its loops, and its logged results."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, Callable, Iterator, Mapping

from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.lightning.packages import package_of
from stepsignal.adapters.private import require_names

Wrapper = Callable[..., Any]
_TESTED = "2.4 and 2.6"


def check(trainer: Any) -> None:
    """Raise an error if this version of Lightning lacks a private name that is used here."""

    def require(owner: Any, names: str) -> None:
        require_names(root, _TESTED, owner, *names.split())

    root = sys.modules[package_of(trainer).__name__.partition(".")[0]]
    require(trainer, "_results _logger_connector _signal_connector _accelerator_connector")
    require(trainer._signal_connector, "_sigterm_notifier_fn _slurm_sigusr_handler_fn")
    require(trainer._signal_connector, "received_sigterm")
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    require(trainer._logger_connector, "on_epoch_end")
    require(fit_loop, "on_advance_end epoch_progress _restarting")
    require(fit_loop, "_combined_loader _load_combined_loader_states")
    require(epoch_loop, "on_run_start on_advance_end val_loop batch_progress")
    require(epoch_loop, "_results _batches_that_stepped _num_ready_batches_reached")
    require(epoch_loop, "_on_before_fetch _on_after_fetch")
    require(epoch_loop, "automatic_optimization manual_optimization")
    require(epoch_loop.automatic_optimization, "_training_step")
    require(epoch_loop.val_loop, "_on_evaluation_epoch_end")
    require(epoch_loop._results, "_get_cache _forked_name")
    result = sys.modules[type(epoch_loop._results).__module__]
    require(result, "_ResultMetric _Metadata")
    metric = result._ResultMetric(result._Metadata("training_step", "name"), is_tensor=True)
    require(metric, "_forward_cache has_reset")


def wrap_loops(
    undo: ExitStack,
    trainer: Any,
    *,
    start_pass: Wrapper,
    finish_batch: Wrapper,
    validate: Wrapper,
    finish_epoch: Wrapper,
) -> None:
    """Wrap the start of an epoch's data, the end of a batch, a validation and the end of an epoch.

    The end of a batch comes after its callbacks, and runs a validation if one is due.
    """
    epoch_loop = trainer.fit_loop.epoch_loop
    wrap(undo, epoch_loop, "on_run_start", start_pass)
    wrap(undo, epoch_loop, "on_advance_end", finish_batch)
    wrap(undo, epoch_loop.val_loop, "run", validate)
    wrap(undo, trainer.fit_loop, "on_advance_end", finish_epoch)


def around_fetch(undo: ExitStack, trainer: Any, before: Wrapper, after: Wrapper) -> None:
    """Call ``before`` and ``after`` around the fetch of each training batch from its loader."""
    wrap(undo, trainer.fit_loop.epoch_loop, "_on_before_fetch", lambda hook: (hook(), before()))
    wrap(undo, trainer.fit_loop.epoch_loop, "_on_after_fetch", lambda hook: (after(), hook()))


def wrap_before_loaders(undo: ExitStack, trainer: Any, wrapper: Wrapper) -> None:
    """Wrap a call that comes just before the first epoch's loaders are opened.

    It comes before any callback hears that training has started.
    """
    wrap(undo, trainer.fit_loop, "_load_combined_loader_states", wrapper)


def wrap_scoring_end(undo: ExitStack, trainer: Any, wrapper: Wrapper) -> None:
    """Wrap the call that follows a validation's last batch and runs the hooks of its end."""
    wrap(undo, trainer.fit_loop.epoch_loop.val_loop, "_on_evaluation_epoch_end", wrapper)


def wrap_training_step(undo: ExitStack, trainer: Any, wrapper: Wrapper) -> None:
    """Wrap each call of ``training_step`` by an optimizer's closure. Its result has a ``loss``."""
    wrap(undo, trainer.fit_loop.epoch_loop.automatic_optimization, "_training_step", wrapper)


def wrap_logged_epoch(undo: ExitStack, trainer: Any, wrapper: Wrapper) -> None:
    """Wrap a call that comes after all hooks of an epoch's end, and before plateau schedulers."""
    wrap(undo, trainer._logger_connector, "on_epoch_end", wrapper)


def wrap_signal_handlers(undo: ExitStack, trainer: Any, sigterm: Wrapper, requeue: Wrapper) -> None:
    wrap(undo, trainer._signal_connector, "_sigterm_notifier_fn", sigterm)
    wrap(undo, trainer._signal_connector, "_slurm_sigusr_handler_fn", requeue)


def logged_hyperparameters(owner: Any) -> Mapping[str, Any]:
    """Return a module's or data module's hyperparameters, unless it keeps them from loggers."""
    return owner.hparams if getattr(owner, "_log_hyperparams", False) else {}


def validation_source(trainer: Any) -> list[Any]:
    """Return the loaders that the running call validates on, or the module that makes them."""
    is_fit = trainer.state.fn == "fit"
    loop = trainer.fit_loop.epoch_loop.val_loop if is_fit else trainer.validate_loop
    source = getattr(getattr(loop, "_data_source", None), "instance", None)
    if isinstance(source, (list, tuple, dict)):
        return list(source.values() if isinstance(source, dict) else source)
    return [] if source is None else [source]


def cluster_environment(trainer: Any) -> Any:
    return trainer._accelerator_connector.cluster_environment


def note_sigterm(trainer: Any) -> None:
    """Make Lightning's loops raise after the batch, or the epoch, that they are in."""
    trainer._signal_connector.received_sigterm = True


def train_loaders(trainer: Any) -> list[Any]:
    return list(getattr(trainer.fit_loop._combined_loader, "flattened", ()))


def has_seen_all_batches(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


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
        if hasattr(loop, "on_iteration_done"):  # from 2.5 on, this clears more restart flags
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


def finish_batch(trainer: Any, fetcher: Any) -> None:
    trainer.fit_loop.epoch_loop.on_advance_end(fetcher)


def last_metrics(trainer: Any) -> dict[str, Any]:
    """Return ``callback_metrics`` without computing any, which might call the other ranks."""
    return trainer._logger_connector._callback_metrics  # type: ignore[no-any-return]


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
