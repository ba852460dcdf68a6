"""The private names of Keras that the adapter relies on."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Sequence

from stepsignal.adapters.hooking import replace, unsupported, wrap
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.private import require_names
from stepsignal.replay.order import is_shuffled_out_of_reach
from stepsignal.support.callers import find_local

_JAX_STATE = ("trainable_variables", "non_trainable_variables", "optimizer_variables")
_TESTED = "Keras 2.15, 3.8, 3.12 and 3.16, and tf_keras 2.22"


def _require(library: Library, owner: Any, *names: str) -> None:
    require_names(library.keras, _TESTED, owner, *names)


def _local(library: Library, name: str) -> Any:
    """Return a local variable of Keras's running loop, or raise if it has none of that name."""
    found = find_local(name)
    if found is None:
        raise unsupported(library.keras, _TESTED, f"the loop's variable {name}")
    return found


# The model


def check_model(library: Library, model: Any) -> None:
    """Raise if the model cannot be tracked, or if this Keras lacks a private name that we need."""
    if library.is_keras_2:
        _require(library, model, "_maybe_load_initial_counters_from_ckpt")
        _require(library, model, "steps_per_execution", "autotune_steps_per_execution")
        if model.autotune_steps_per_execution:
            raise ValueError("steps_per_execution='auto' cannot be tracked; give it a number")
    else:
        _require(library, model, "_initial_epoch")
        _require(library, _global_state(library), "get_global_attribute", "set_global_attribute")
    strategy = model.distribute_strategy if library.backend == "tensorflow" else None
    is_unknown = strategy and strategy.num_replicas_in_sync > 1 and not library.is_mirrored(model)
    if strategy and is_unknown and strategy.extended.worker_devices[1:]:
        raise ValueError(
            f"{type(strategy).__name__} runs several replicas in this process, whose losses "
            "cannot be tracked; use MirroredStrategy, one device, or your own loop"
        )
    if library.backend == "jax":
        _require(library, model, "_make_function", "_jax_state_synced")


def start_at_epoch(library: Library, undo: ExitStack, model: Any, epoch: int) -> None:
    if library.is_keras_2:
        replace(undo, model, "_maybe_load_initial_counters_from_ckpt", lambda *_: (epoch, 0))
    else:
        replace(undo, model, "_initial_epoch", epoch)


def all_metrics(library: Library, model: Any) -> list[Any]:
    """Return the model's metrics, with the loss metric that Keras 2 lists only after a step."""
    metrics = list(model.metrics)
    if library.is_keras_2 and model.compiled_loss is not None:
        _require(library, model.compiled_loss, "_total_loss_mean")
        metrics.append(model.compiled_loss._total_loss_mean)
    return list({id(metric): metric for metric in metrics}.values())


def has_unbuilt_metrics(library: Library, model: Any) -> bool:
    """Return whether the compiled metrics are yet to be built.

    Keras 3 on TensorFlow builds them in the first step, and cannot end an epoch without them.
    """
    compiled = None if library.is_keras_2 else getattr(model, "_compile_metrics", None)
    return compiled is not None and not compiled.built


def build_metrics(library: Library, model: Any, batch: Any) -> None:
    _require(library, model, "_symbolic_build")
    with library.scope_of(model):
        model._symbolic_build(data_batch=batch)


def evaluate_with(library: Library, function: Any) -> None:
    """Make Keras 2's running ``evaluate`` call ``function``.

    Keras 2 reads the model's test function before it calls the callbacks, so replacing that
    function is not enough.
    """
    if library.is_keras_2 and find_local("data_handler") is not None:
        runner = _local(library, "test_function_runner")
        _require(library, runner, "_function")
        runner._function = function


def layers_of(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def has_unsaved_randomness(library: Library, model: Any) -> bool:
    """Return whether the model has Keras 2's random layers, whose state is hidden in an op."""
    kinds = ("Dropout", "GaussianNoise", "Random")
    names = (type(layer).__name__ for layer in layers_of(model) if library.is_keras_2)
    return any(kind in name for name in names for kind in kinds)


def global_seed(library: Library, make: bool = False) -> Any:
    """Return the variable that ``keras.random`` uses when it is given no seed, or None.

    Keras makes that variable at the first such call. With ``make``, it is made here if need be.
    """
    if library.is_keras_2:
        return None
    global_state = _global_state(library)
    name = "global_seed_generator"
    if make and global_state.get_global_attribute(name) is None:
        # Without a seed, the new generator would draw one from Python's generator.
        global_state.set_global_attribute(name, library.keras.random.SeedGenerator(0))
    return getattr(global_state.get_global_attribute(name), "state", None)


def _global_state(library: Library) -> Any:
    return inspect.getmodule(library.keras.backend.clear_session)


def keep_every_steps_logs(undo: ExitStack, model: Any) -> None:
    """Have the JAX functions that are made until ``undo`` closes return every step's logs."""
    replace(undo, model, "_make_function", partial(model._make_function, concatenate_outputs=True))


def note_jax_state(model: Any, state: Any) -> None:
    """Store the state that a JAX step has returned where ``jax_state_sync`` will find it."""
    model._jax_state = dict(zip(_JAX_STATE, state[:-1]), metrics_variables=state[-1])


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


def note_jax_prediction(model: Any, state: Any) -> None:
    """Store the state that a JAX prediction has returned.

    Older releases of Keras return only the list of the non-trainable variables.
    """
    model._jax_state = dict(zip(_JAX_STATE, state if isinstance(state, tuple) else (None, state)))


# Optimizers. An optimizer that has `_slots` is one of Keras 2's legacy optimizers.


def check_optimizer(library: Library, optimizer: Any) -> None:
    if not library.is_keras_2:
        _require(library, optimizer, "_iterations", "_learning_rate", "_var_key")
        _require(library, optimizer, "_trainable_variables_indices", "_trainable_variables")
        if optimizer.built and optimizer.gradient_accumulation_steps:
            _require(library, optimizer, "_accumulated_gradients")
        if optimizer.built and optimizer.use_ema:
            _require(library, optimizer, "_model_variables_moving_average")
    elif hasattr(optimizer, "_slots"):
        _require(library, optimizer, "_create_all_weights", "_hyper", "_initial_decay")
    else:
        _require(
            library, optimizer, "_learning_rate", "_var_key", "_build_index_dict", "_iterations"
        )


def batch_count(optimizer: Any) -> Any:
    """Return the variable that counts the optimizer's batches.

    Under accumulation, the public ``iterations`` counts only the updates.
    """
    return optimizer.iterations if hasattr(optimizer, "_slots") else optimizer._iterations


def given_rate(optimizer: Any) -> Any:
    """Return the learning rate as the optimizer keeps it: a variable, a schedule or a function."""
    return optimizer.learning_rate if hasattr(optimizer, "_slots") else optimizer._learning_rate


def rate_variable(optimizer: Any) -> Any:
    rate = given_rate(optimizer)
    return rate if hasattr(rate, "assign") else None


def schedule_of(library: Library, optimizer: Any) -> Any:
    """Return the learning rate as a function of `batch_count`, or None if it has no schedule."""
    rate = given_rate(optimizer)
    decay = getattr(optimizer, "_initial_decay", 0)
    is_schedule = isinstance(rate, library.keras.optimizers.schedules.LearningRateSchedule)
    if not hasattr(optimizer, "_slots") or not (is_schedule or decay):
        return rate if is_schedule else None

    def legacy(count: Any) -> Any:
        count = library.ops.cast(count, "float32")
        return (rate(count) if is_schedule else rate) / (1 + decay * count)

    return legacy


def accumulators(optimizer: Any) -> list[Any]:
    return [
        total for total in vars(optimizer).get("_accumulated_gradients", ()) if total is not None
    ]


def weights_and_averages(optimizer: Any) -> list[tuple[Any, Any]]:
    averages = vars(optimizer).get("_model_variables_moving_average", ())
    pairs = zip(getattr(optimizer, "_trainable_variables", ()), averages)
    return [(weight, average) for weight, average in pairs if average is not None]


def unbuilt_copy(optimizer: Any) -> Any:
    """Return a new, unbuilt optimizer with the same config.

    Its learning rate is a plain number, since a user's schedule may have no config.
    """
    with ExitStack() as undo:
        if hasattr(optimizer, "_slots"):
            replace(undo, optimizer, "_hyper", {**optimizer._hyper, "learning_rate": 1.0})
        else:
            replace(undo, optimizer, "_learning_rate", 1.0)
        return type(optimizer).from_config(optimizer.get_config())


def trained_indices(optimizer: Any, weights: Sequence[Any]) -> list[int]:
    """Return the indices in ``weights`` of the weights that the optimizer is built for.

    They are in the optimizer's own order. The list is empty if the optimizer is not built.
    """
    if hasattr(optimizer, "_slots"):
        keys = optimizer._slots
        indices = {weight._unique_id: n for n, weight in enumerate(weights)}
    else:
        own = vars(optimizer)
        keys = own.get("_trainable_variables_indices") or own.get("_index_dict") or {}
        indices = {optimizer._var_key(weight): n for n, weight in enumerate(weights)}
    return [indices[key] for key in keys if key in indices]


def build(optimizer: Any, weights: Sequence[Any]) -> None:
    if hasattr(optimizer, "_slots"):
        optimizer._create_all_weights(weights)
    else:
        optimizer.build(weights)


def loss_scale_variables(optimizer: Any) -> list[Any]:
    """Return a dynamic loss scaler's variables, which Keras 2 leaves out of the optimizer's."""
    if not getattr(optimizer, "dynamic", False):
        return []
    return [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]


# The data of the running `fit`


def validation_inputs() -> list[Any]:
    """Return the inputs and targets that the running ``fit`` validates on, if any."""
    given = find_local("validation_data")
    pair = given[:2] if isinstance(given, (tuple, list)) else [given]
    return [part for one in pair for part in _parts(one)]


def evaluated_inputs() -> list[Any]:
    """Return the inputs and targets of the running ``evaluate``."""
    return _parts(find_local("x")) + _parts(find_local("y"))


def _parts(inputs: Any) -> list[Any]:
    if isinstance(inputs, (tuple, list, dict)):
        return list(inputs.values() if isinstance(inputs, dict) else inputs)
    return [] if inputs is None else [inputs]


def epoch_iterator(library: Library) -> Any:
    """Return the running loop's data iterator, or None if the callback is called by hand."""
    return find_local("data_handler" if library.is_keras_2 else "epoch_iterator")


def first_epoch_of_data() -> int:
    """Return the epoch that the data would serve first if the run were not resumed."""
    return int(find_local("initial_epoch") or 0)


def spans_epochs(library: Library, epochs: Any) -> bool:
    """Return whether each epoch continues in the data where the previous epoch stopped."""
    if library.is_keras_2:
        _require(library, epochs, "_adapter", "_steps_per_epoch")
        steps, data = epochs._steps_per_epoch, epochs._adapter
        return bool(steps and steps != data.get_size() and not data.should_recreate_iterator())
    return bool(epochs.steps_per_epoch not in (None, epochs.data_adapter.num_batches))


def keras_2_iterator(library: Library) -> Any:
    return _local(library, "iterator")


def stacks_executions(library: Library) -> bool:
    """Return whether one JAX data item holds all the batches of a call, as in newer releases."""
    method = epoch_iterator(library).data_adapter.get_jax_iterator
    return "super_batch" in inspect.signature(method).parameters


def skip_epochs(library: Library, epochs: Any, count: int) -> None:
    """Advance the data's own count of epochs, if it has one.

    Newer releases of Keras shuffle arrays and a ``PyDataset`` by that count.
    """
    data: Any = getattr(epochs, "data_adapter", None)
    if type(data).__name__ not in ("ArrayDataAdapter", "PyDatasetAdapter"):
        return
    if tuple(map(int, library.keras.__version__.split(".")[:2])) >= (3, 16):
        _require(library, data, "_epoch")
    if hasattr(data, "_epoch"):
        data._epoch += count


def unrestorable_shuffle(library: Library, epochs: Any) -> str | None:
    """Return a description of the data if its shuffled order cannot be saved, and else None."""
    data = epochs._adapter if library.is_keras_2 else epochs.data_adapter
    if type(data).__name__ in ("TFDatasetAdapter", "DatasetAdapter"):
        return "a shuffled tf.data.Dataset" if is_shuffled_out_of_reach(data._dataset) else None
    is_shuffled = any(vars(data).get(name) for name in ("_shuffle", "shuffle", "_shuffle_sequence"))
    if is_shuffled and library.backend == "tensorflow" and not hasattr(data, "_epoch"):
        return f"data that Keras {library.keras.__version__} shuffles on TensorFlow"
    return None


# Keras's own callbacks


def check_swapper(library: Library, swapper: Any) -> None:
    _require(library, swapper, "_ema_weights_in_model", "_swap_variables", "_finalize_ema_values")


def is_swapped(swapper: Any) -> bool:
    return bool(swapper._ema_weights_in_model)


def swap(swapper: Any) -> None:
    swapper._swap_variables()


def start_average_again(swapper: Any) -> None:
    """Overwrite the trained weights, which the optimizer holds, with the model's weights."""
    swapper._finalize_ema_values()


def set_best(undo: ExitStack, monitor: Any, best: Any) -> None:
    """Set a callback's best score, and keep it set.

    Some callbacks reset the score when they first work out whether higher is better.
    """

    def work_out(original: Any) -> None:
        original()
        monitor.best = best

    monitor.best = best
    if best is not None and hasattr(monitor, "_set_monitor_op"):
        wrap(undo, monitor, "_set_monitor_op", work_out)


def intercept_saves(
    library: Library, undo: ExitStack, saver: Any, wrapper: Callable[..., Any]
) -> None:
    """Send the saves of a ``ModelCheckpoint`` or a ``BackupAndRestore`` through ``wrapper``."""
    is_backup = isinstance(saver, library.keras.callbacks.BackupAndRestore)
    name = "_backup" if library.is_keras_2 and is_backup else "_save_model"
    _require(library, saver, name)
    wrap(undo, saver, name, wrapper)
