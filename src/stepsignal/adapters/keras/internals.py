"""The private names of Keras's models, loops and callbacks that the adapter relies on.

Each group of names has a function that lists them as *needs*, for `lack` to check. A need is an
object with some of its names, separated by spaces. The optimizers have their own internals.py.
"""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, Iterable, Iterator, Tuple

from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.private import lacking
from stepsignal.support.callers import stack

Need = Tuple[Any, str]
#: The attributes in which a model keeps its compiled functions.
FUNCTIONS = {"train": "train_function", "test": "test_function", "predict": "predict_function"}
_JAX_STATE = ("trainable_variables", "non_trainable_variables", "optimizer_variables")
_TESTED = "Keras 2.15, 3.8, 3.12 and 3.16, and tf_keras 2.22"


def lack(library: Library, needs: Iterable[Need]) -> str | None:
    """Return a sentence about the first of these names that Keras lacks, or None."""
    for owner, names in needs:
        for name in names.split():
            if not (hasattr(owner, name) or _is_set_later(owner, name)):
                return lacking(library.keras, _TESTED, owner, name)
    return None


def _is_set_later(owner: Any, name: str) -> bool:
    """Return whether a method of the object uses this attribute, as ``build`` may to set it."""
    members = (member for kind in type(owner).__mro__ for member in vars(kind).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any(name in method.__code__.co_names for method in filter(inspect.isfunction, methods))


def running(library: Library, method: str) -> Any:
    """Return the arguments and variables of Keras's running ``fit`` or ``evaluate``, or None."""
    for frame in stack():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if (package, frame.f_code.co_name) == (library.keras.__name__, method):
            unset = dict.fromkeys(frame.f_code.co_varnames)
            return SimpleNamespace(**{**unset, **frame.f_locals, "__name__": method})
    return None


# Recording


def needs_of_tap(library: Library, model: Any, kind: str) -> Iterator[Need]:
    yield model, FUNCTIONS[kind]
    if library.backend == "jax" and kind != "predict" and model.steps_per_execution > 1:
        yield model, "_make_function"
    call = running(library, "evaluate") if library.is_keras_2 and kind == "test" else None
    if call is not None:
        yield call, "test_function_runner"
        yield call.test_function_runner, "_function"


def evaluate_with(library: Library, undo: ExitStack, function: Any) -> None:
    """Make Keras 2's ``evaluate`` call ``function``, although it has read the model's already."""
    call = running(library, "evaluate") if library.is_keras_2 else None
    if call is not None:
        replace(undo, call.test_function_runner, "_function", function)


def keep_every_steps_logs(undo: ExitStack, model: Any) -> None:
    """Have the JAX functions that are made until ``undo`` closes return every step's logs."""
    replace(undo, model, "_make_function", partial(model._make_function, concatenate_outputs=True))


def note_jax_state(model: Any, state: Any) -> None:
    """Store the state that a JAX step has returned where `Library.synced` will find it."""
    model._jax_state = dict(zip(_JAX_STATE, state[:-1]), metrics_variables=state[-1])


def note_jax_prediction(model: Any, state: Any) -> None:
    """Store the state of a JAX prediction, which older releases give as non-trainables alone."""
    model._jax_state = dict(zip(_JAX_STATE, state if isinstance(state, tuple) else (None, state)))


# The controls


def needs_of_model(library: Library, model: Any, operation: str) -> Iterator[Need]:
    yield model, "_flatten_layers"
    if library.backend == "jax":
        yield model, "_jax_state _jax_state_synced"
    if operation in ("save", "load") and not library.is_keras_2:
        yield _global_state(library), "get_global_attribute set_global_attribute"
        yield inspect.getmodule(library.keras.random.SeedGenerator), "global_seed_generator"


def layers_of(model: Any) -> list[Any]:
    """Return the model and all its layers. If Keras does not list them, no action is allowed."""
    return list(model._flatten_layers()) if hasattr(model, "_flatten_layers") else [model]


def current_value(library: Library, model: Any, variable: Any) -> Any:
    """Return the current value of an optimizer's variable.

    Under JAX it is read from the loop's state, since syncing all variables would slow each step.
    """
    if library.backend == "jax" and not model._jax_state_synced:
        values = (getattr(model, "_jax_state", None) or {}).get("optimizer_variables", ())
        for candidate, value in zip(model.optimizer.variables, values):
            if candidate is variable:
                return value
    return variable if library.is_keras_2 else variable.value


def global_seed(library: Library, make: bool = False) -> Any:
    """Return the variable that ``keras.random`` uses when it is given no seed, or None.

    Keras makes that variable at the first such call. With ``make``, it is made here if need be.
    """
    global_state, name = _global_state(library), "global_seed_generator"
    if library.is_keras_2 or not hasattr(global_state, "get_global_attribute"):
        return None  # Keras 2 has none, and otherwise saving is refused
    if make and global_state.get_global_attribute(name) is None:
        # Without a seed, the new generator would draw one from Python's generator.
        global_state.set_global_attribute(name, library.keras.random.SeedGenerator(0))
    return getattr(global_state.get_global_attribute(name), "state", None)


def _global_state(library: Library) -> Any:
    return inspect.getmodule(library.keras.backend.clear_session)


def set_best(undo: ExitStack, monitor: Any, best: Any) -> None:
    """Set a callback's best score, which some reset when they work out whether higher is better."""

    def work_out(original: Any) -> None:
        original()
        monitor.best = best

    monitor.best = best
    if best is not None and monitor.monitor_op is None:
        wrap(undo, monitor, "_set_monitor_op", work_out)


# Moving a resumed `fit`


def needs_of_resume(library: Library, model: Any) -> Iterator[Need]:
    fit = running(library, "fit")
    if library.is_keras_2:
        yield model, "_maybe_load_initial_counters_from_ckpt"
        if fit is not None:
            yield fit, "data_handler iterator"
            yield fit.data_handler, "_adapter _steps_per_epoch inferred_steps"
            yield fit.data_handler._adapter, "get_size should_recreate_iterator"
        return
    yield model, "_initial_epoch _symbolic_build"
    if fit is not None:
        yield fit, "epoch_iterator"
        yield fit.epoch_iterator, "data_adapter catch_stop_iteration"
        yield fit.epoch_iterator.data_adapter, "num_batches get_jax_iterator"
        if is_shuffled_by_keras(library, fit) and library.version >= (3, 16):
            yield fit.epoch_iterator.data_adapter, "_epoch"


def start_at_epoch(library: Library, undo: ExitStack, model: Any, epoch: int) -> None:
    if library.is_keras_2:
        replace(undo, model, "_maybe_load_initial_counters_from_ckpt", lambda *_: (epoch, 0))
    else:
        replace(undo, model, "_initial_epoch", epoch)


def build_metrics(library: Library, model: Any, batch: Any) -> None:
    with library.scope_of(model):
        model._symbolic_build(data_batch=batch)


def is_shuffled_by_keras(library: Library, fit: Any) -> bool:
    """Return whether ``fit`` shuffles its data, as it can arrays and a ``PyDataset``."""
    data = fit.data_handler._adapter if library.is_keras_2 else fit.epoch_iterator.data_adapter
    return any(value for name, value in vars(data).items() if "shuffle" in name)


def spans_epochs(library: Library, fit: Any) -> bool:
    """Return whether each epoch continues in the data where the previous epoch stopped."""
    if library.is_keras_2:
        steps, data = fit.data_handler._steps_per_epoch, fit.data_handler._adapter
        return bool(steps and steps != data.get_size() and not data.should_recreate_iterator())
    return fit.steps_per_epoch not in (None, fit.epoch_iterator.data_adapter.num_batches)


def counts_epochs(library: Library, fit: Any) -> bool:
    """Return whether the data counts its epochs, as it does to shuffle in newer releases."""
    return not library.is_keras_2 and hasattr(fit.epoch_iterator.data_adapter, "_epoch")


def skip_epochs(library: Library, fit: Any, count: int) -> None:
    if counts_epochs(library, fit):
        fit.epoch_iterator.data_adapter._epoch += count


def stacks_executions(library: Library) -> bool:
    """Return whether one JAX data item holds all the batches of a call, as in newer releases."""
    method = running(library, "fit").epoch_iterator.data_adapter.get_jax_iterator
    return len(inspect.signature(method).parameters) > 0
