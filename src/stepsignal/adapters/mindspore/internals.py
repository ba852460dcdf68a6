"""The private names of MindSpore that the adapter relies on."""

from __future__ import annotations

import math
import sys
from itertools import islice
from typing import Any

import mindspore
from mindspore import boost
from mindspore.dataset.engine import iterators
from mindspore.train import callback

from stepsignal.adapters.private import require_names
from stepsignal.support.callers import find_caller, find_local

_TESTED = "2.7 and 2.10"


def check(callbacks: list[Any]) -> None:
    require_names(mindspore, _TESTED, callback, "_CallbackManager")
    require_names(mindspore, _TESTED, iterators, "ITERATORS_LIST")
    for listener in callbacks:
        if isinstance(listener, callback.ModelCheckpoint):
            require_names(mindspore, _TESTED, listener, "_config", "_last_triggered_step")
        elif isinstance(listener, callback.LossMonitor):
            require_names(mindspore, _TESTED, listener, "_per_print_times", "_last_print_time")


def callback_manager() -> Any:
    """Return the object that is calling each callback in turn, or None if there is none."""
    return find_caller(callback._CallbackManager)


def validation_frequency() -> Any:
    """Return how often the running ``fit`` validates, or None if it does not.

    ``Model`` shows callbacks neither the data nor the frequency before the first validation.
    """
    data, frequency, *_ = find_local("valid_infos") or (None, None)
    return None if data is None else frequency


def skip_batches(dataset: Any, count: int) -> None:
    """Advance the running iterator over ``dataset`` by ``count`` batches.

    ``Model`` makes that iterator before any callback runs and does not expose it, so it is looked
    up in MindSpore's list of iterators.
    """
    for reference in reversed(iterators.ITERATORS_LIST):
        iterator = reference()
        if getattr(iterator, "_Iterator__ori_dataset", None) is dataset:
            next(islice(iterator, count, count), None)
            return
    raise RuntimeError("cannot resume inside an epoch with this dataset; snapshot at epochs' ends")


def skip_intervals(listener: Any, params: Any) -> None:
    """Tell a callback that acts every so many steps when it would last have acted.

    Otherwise it would act at once after a resume, and count its intervals from there.
    """
    is_graph = mindspore.get_context("mode") == mindspore.GRAPH_MODE
    stride = params.batch_num if is_graph and params.get("dataset_sink_mode") else 1

    def last_multiple(period: int) -> int:
        return int(
            params.cur_step_num - params.cur_step_num % (math.ceil(period / stride) * stride)
        )

    if isinstance(listener, callback.ModelCheckpoint) and listener._config.save_checkpoint_steps:
        listener._last_triggered_step = last_multiple(listener._config.save_checkpoint_steps)
    elif isinstance(listener, callback.LossMonitor) and listener._per_print_times:
        listener._last_print_time = last_multiple(listener._per_print_times)


def accumulator(network: Any) -> tuple[Any, int, str]:
    """Return the cell that accumulates gradients, its batches per update and its counter's name."""
    for _, cell in network.cells_and_names():
        if isinstance(cell, boost.GradientAccumulation):
            names = "_max_accumulation_step", "_accumulation_step", "_grad_accumulation"
            require_names(mindspore, _TESTED, cell, *names)
            return cell, cell._max_accumulation_step, "_accumulation_step"
        if isinstance(cell, boost.BoostTrainOneStepCell):
            require_names(mindspore, _TESTED, cell, "max_accumulation_step", "accumulation_step")
            if cell.max_accumulation_step > 1 and not cell.freeze:
                return cell, cell.max_accumulation_step, "accumulation_step"
    return None, 1, ""


def gathered_gradients(cells: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the sums of gradients that await an update, and the counters of their batches."""
    sums: list[Any] = []
    counters = []
    for cell in cells:
        if isinstance(cell, (boost.GradientAccumulation, boost.BoostTrainOneStepCell)):
            prefix = "_" if isinstance(cell, boost.GradientAccumulation) else ""
            sums += getattr(cell, f"{prefix}grad_accumulation", ())
            counters.append(getattr(cell, f"{prefix}accumulation_step"))
    return sums, counters


def has_seeded_ops() -> bool:
    """Return whether a random op other than an initializer has taken a seed and advanced it."""
    seeds = sys.modules[mindspore.set_seed.__module__]  # a function hides the module's name
    require_names(mindspore, _TESTED, seeds, "_KERNEL_SEED")
    counts = seeds._KERNEL_SEED.items()
    return any(kernel != "init" and now != first for (kernel, first), now in counts)


def persistent_buffers(cell: Any) -> list[str]:
    """Return the names of a cell's own buffers that its ``state_dict`` has."""
    transient = getattr(cell, "_non_persistent_buffers_set", ())
    return [name for name, _ in cell.named_buffers(recurse=False) if name not in transient]
