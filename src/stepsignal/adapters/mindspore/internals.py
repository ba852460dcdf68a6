"""The private names of MindSpore that the adapter uses. Recording can do without each of them."""

from __future__ import annotations

import inspect
import math
import sys
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any, Iterator

import mindspore
from mindspore import boost, nn
from mindspore.train import callback, serialization

from stepsignal.adapters import private
from stepsignal.support.callers import find_caller
from stepsignal.tracker import Tracker

_TESTED = "2.7 and 2.10"
lacking = partial(private.lacking, mindspore, _TESTED)
_lack_of = partial(private.lack_of, mindspore, _TESTED)
_ITERATORS: Any = sys.modules.get("mindspore.dataset.engine.iterators")
_WAITS = "_wait_async_thread_save_ckpt", "_wait_async_process_save_ckpt"
#: For each of these operations of the controls, the attribute of an optimizer that it reads.
_OPTIMIZER_NAMES = {"get": "global_step", "roll_back": "global_step", "save": "use_parallel"}
#: For each callback that acts every so many steps, its interval and the step at which it last did.
_INTERVALS = {
    callback.ModelCheckpoint: ("_config", "_last_triggered_step"),
    callback.LossMonitor: ("_per_print_times", "_last_print_time"),
}
_PATIENCE = {
    callback.EarlyStopping: ("best", "wait"),
    callback.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
}
#: For each cell that accumulates gradients, its batches per update, its counter and its sums.
_ACCUMULATORS = {
    boost.GradientAccumulation: "_max_accumulation_step _accumulation_step _grad_accumulation",
    boost.BoostTrainOneStepCell: "max_accumulation_step accumulation_step grad_accumulation",
}


def _listed(table: dict[Any, Any], objects: Any) -> list[tuple[Any, Any]]:
    """Return each of the objects whose class is in the table, with its names."""
    return [(one, table[kind]) for one in objects for kind in table if isinstance(one, kind)]


def callback_manager(tracker: Tracker) -> Any:
    """Return the object that is calling each callback in turn, or None if there is none."""
    lack = lacking(callback, "_CallbackManager")
    if lack is None:
        return find_caller(callback._CallbackManager)
    private.refuse_actions(tracker, lack, "save", "load", "load_weights", "roll_back", "get")
    private.warn_of_lack(tracker, lack, "TrackerCallback must be the last of the callbacks")
    return None


def refuse_unable_actions(tracker: Tracker, params: Any, manager: Any) -> None:
    """Raise if an action needs the other callbacks saved or the data moved, and they cannot be."""
    callbacks, data = params.get("list_callback") or [], params.train_dataset
    for one, names in _listed(_PATIENCE, callbacks):
        private.refuse_actions(tracker, lacking(one, *names), "save", "load")
    private.refuse_actions(tracker, lacking(serialization, *_WAITS), "save")
    if not private.actions_needing(tracker, "load"):
        return
    lacks = [lacking(one, *names) for one, names in _listed(_INTERVALS, callbacks)]
    lacks.append(lacking(manager, "_stack") if manager else "no Model is calling TrackerCallback")
    if not params.get("dataset_sink_mode"):
        lack = lacking(_ITERATORS, "ITERATORS_LIST")
        if lack is None and _iterator_of(data) is None:
            lack = _lack_of("an iterator whose _Iterator__ori_dataset is the training data")
        lacks.append(lack or lacking(_iterator_of(data), "_reset"))
    elif "_dataset_helper" not in inspect.getsource(sys.modules[mindspore.Model.__module__]):
        lacks.append(_lack_of("a built dataset's _dataset_helper"))
    else:
        lacks.append(lacking(mindspore.DatasetHelper, "_reset"))
    private.refuse_actions(tracker, next(filter(None, lacks), None), "load")


def lack_for(operation: str, cells: list[Any]) -> str | None:
    """Return which private name an operation of the controls needs and the cells lack, if any."""
    name = _OPTIMIZER_NAMES.get(operation)
    lacks = [lacking(one, name) for one in cells if name and isinstance(one, nn.Optimizer)]
    if operation == "roll_back":
        lacks += [lacking(cell, *names) for cell, names in _accumulating(cells)]
    return next(filter(None, lacks), None)


def with_patience(params: Any) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Yield each callback that has patience, between its label and the names of its state."""
    for one, names in _listed(_PATIENCE, params.get("list_callback") or []):
        yield f"{type(one).__name__}({one.monitor})", one, names


def wait_for_checkpoints() -> None:
    """Wait until the checkpoints that are being saved with ``async_save`` are written."""
    for name in _WAITS:
        # A thread that training is just starting cannot be joined. MindSpore starts it only after
        # the one before it has finished, and it saves a later step.
        with suppress(RuntimeError):
            getattr(serialization, name)()


def end_training(manager: Any, run_context: Any) -> None:
    """Leave ``Model``'s loop, which would obey a stop only after all of an epoch's hooks.

    The error that does it is swallowed before any callback's ``__exit__`` could see it.
    """
    manager.on_train_end(run_context)
    manager._stack.enter_context(suppress(StopIteration))
    raise StopIteration


def _iterator_of(data: Any) -> Any:
    """Return the iterator over the data, which ``Model`` makes before any callback runs."""
    live = [reference() for reference in reversed(_ITERATORS.ITERATORS_LIST)]
    return next((one for one in live if getattr(one, "_Iterator__ori_dataset", None) is data), None)


def place_iterator(data: Any, passes: int, batches: int) -> None:
    """Move the running iterator past whole passes and further batches, in its shuffled order."""
    iterator, size = _iterator_of(data), data.get_dataset_size()
    if not mindspore.dataset.config.get_debug_mode():  # which has no reset
        placed = min(batches, size - 1)  # one more would already be the start of the next pass
        iterator._reset(data.get_init_step() + passes * size + placed, size)
        batches -= placed
    next(islice(iterator, batches, batches), None)


def place_sink(data: Any, batches: int, undo: ExitStack) -> None:
    """Make a data sink begin so many batches later, also if ``Model.build`` has started it."""
    undo.callback(data.set_init_step, data.get_init_step())
    data.set_init_step(data.get_init_step() + batches)
    if batches and hasattr(data, "_dataset_helper"):
        data._dataset_helper._reset(data.get_init_step(), data.get_dataset_size())


def stride_of(params: Any) -> int:
    """Return the number of steps from one call of the callbacks to the next."""
    is_graph = mindspore.get_context("mode") == mindspore.GRAPH_MODE
    return params.batch_num if is_graph and params.get("dataset_sink_mode") else 1


def skip_intervals(params: Any, has_finished: bool) -> None:
    """Tell each callback that acts every so many steps when it would last have acted.

    Otherwise it would act at once after a resume, and count its intervals from there.
    """
    stride = stride_of(params)
    for one, (interval_name, last_name) in _listed(_INTERVALS, params.get("list_callback") or []):
        interval = getattr(one, interval_name)
        interval = 1 if has_finished else getattr(interval, "save_checkpoint_steps", interval)
        if interval:
            since = params.cur_step_num % (math.ceil(interval / stride) * stride)
            setattr(one, last_name, params.cur_step_num - since)


def _accumulating(cells: list[Any]) -> Iterator[tuple[Any, list[str]]]:
    """Yield each cell that is not known to update after every batch, with its three names."""
    for cell, names in _listed(_ACCUMULATORS, cells):
        if getattr(cell, names.split()[0], None) != 1:
            yield cell, names.split()


def accumulator(cells: list[Any]) -> tuple[int, Any, str | None]:
    """Return the batches in an update, and the parameter that counts them, or what is lacking."""
    for cell, (size, counter, _) in _accumulating(cells):
        lack = lacking(cell, size, counter)
        if lack is not None:
            return 1, None, lack
        if not isinstance(getattr(cell, "optimizer", None), boost.FreezeOpt):  # that never gathers
            return getattr(cell, size), getattr(cell, counter), None
    return 1, None, None


def gathered_gradients(cells: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the sums of gradients that await an update, and the counters of their batches."""
    found = list(_accumulating(cells))
    sums = [total for cell, names in found for total in getattr(cell, names[2])]
    return sums, [getattr(cell, names[1]) for cell, names in found]


def has_seeded_ops() -> bool:
    """Return whether a random op other than an initializer may have advanced its seed."""
    seeds = sys.modules[mindspore.set_seed.__module__]  # a function hides the module's name
    counts = getattr(seeds, "_KERNEL_SEED", None)
    return counts is None or any(op != "init" and n != seed for (op, seed), n in counts.items())
