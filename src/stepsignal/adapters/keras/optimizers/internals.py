"""The private names of Keras's optimizers. A *legacy* optimizer is one of Keras 2's older kind."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Iterator, Sequence

from stepsignal.adapters.hooking import replace
from stepsignal.adapters.keras.internals import Need
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.moments import names_of_moments


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(optimizer, "get_slot")


def needs_of_optimizer(library: Library, leaf: Any, operation: str) -> Iterator[Need]:
    """Yield the names that an operation of the controls needs of an optimizer."""
    uses_files = operation not in ("scale", "get")
    if _is_legacy(leaf):
        yield leaf, "_slots _create_all_weights _hyper" if uses_files else "_initial_decay"
        return
    yield leaf, "_learning_rate"
    if uses_files:
        yield leaf, f"_var_key {_index_of(library)}"
    if leaf.use_ema and uses_files and operation != "save":
        yield leaf, "_model_variables_moving_average"
    if operation == "roll_back":
        yield leaf, " ".join(names_of_moments(leaf))
        if getattr(leaf, "gradient_accumulation_steps", None):
            yield leaf, "_accumulated_gradients"


def needs_of_keras_2(optimizers: Sequence[Any], weights: Sequence[Any]) -> Iterator[Need]:
    """Yield the names that saving needs of Keras 2's loss scalers, and of TensorFlow's weights."""
    yield from ((one, "_loss_scale") for one in optimizers if getattr(one, "dynamic", False))
    yield from ((weight, "_unique_id") for weight in weights[:1])


def _index_of(library: Library) -> str:
    return "_index_dict" if library.is_keras_2 else "_trainable_variables_indices"


def given_rate(optimizer: Any) -> Any:
    """Return the learning rate as the optimizer keeps it: a variable, a schedule or a function."""
    return optimizer.learning_rate if _is_legacy(optimizer) else optimizer._learning_rate


def rate_variable(optimizer: Any) -> Any:
    rate = given_rate(optimizer)
    return rate if hasattr(rate, "assign") else None


def schedule_of(library: Library, optimizer: Any) -> Any:
    """Return the learning rate as a function of the batches so far, or None without a schedule."""
    rate = given_rate(optimizer)
    is_schedule = isinstance(rate, library.keras.optimizers.schedules.LearningRateSchedule)
    if not (_is_legacy(optimizer) and (is_schedule or optimizer._initial_decay)):
        return rate if is_schedule else None

    def legacy(count: Any) -> Any:
        count = library.ops.cast(count, "float32")
        return (rate(count) if is_schedule else rate) / (1 + optimizer._initial_decay * count)

    return legacy


def accumulators(optimizer: Any) -> list[Any]:
    """Return the sums of pending gradients. Only a built optimizer that accumulates has any."""
    return [one for one in vars(optimizer).get("_accumulated_gradients", ()) if one is not None]


def averages(optimizer: Any) -> Sequence[Any]:
    """Return the average of each of its `places`. Only a built optimizer with EMA has any."""
    return list(vars(optimizer).get("_model_variables_moving_average", ()))


def places(library: Library, optimizer: Any, weights: Sequence[Any]) -> list[int | None]:
    """Return the index in ``weights`` of each weight that the optimizer is built for, or None."""
    if _is_legacy(optimizer):
        indices = {weight._unique_id: index for index, weight in enumerate(weights)}
        return list(map(indices.get, optimizer._slots))
    indices = {optimizer._var_key(weight): index for index, weight in enumerate(weights)}
    return list(map(indices.get, vars(optimizer).get(_index_of(library)) or ()))


def unbuilt_copy(optimizer: Any) -> Any:
    """Return a new optimizer with the same config, but a plain rate: a schedule may have none."""
    with ExitStack() as undo:
        if _is_legacy(optimizer):
            replace(undo, optimizer, "_hyper", {**optimizer._hyper, "learning_rate": 1.0})
        else:
            replace(undo, optimizer, "_learning_rate", 1.0)
        return type(optimizer).from_config(optimizer.get_config())


def build(optimizer: Any, weights: Sequence[Any]) -> None:
    if _is_legacy(optimizer):
        optimizer._create_all_weights(weights)
    else:
        optimizer.build(weights)


def loss_scale_variables(optimizer: Any) -> list[Any]:
    """Return a dynamic loss scaler's variables, which Keras 2 leaves out of the optimizer's."""
    if not getattr(optimizer, "dynamic", False):
        return []
    return [optimizer._loss_scale.current_loss_scale, optimizer.dynamic_counter]
