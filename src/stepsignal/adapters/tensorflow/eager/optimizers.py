"""Reads the settings of a Keras optimizer in a hand-written loop, and resets its state."""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

import tensorflow as tf

from stepsignal.adapters.moments import fit_moments_to_count
from stepsignal.adapters.tensorflow import internals

_SETTINGS = ("learning_rate", "momentum", "beta_1", "beta_2", "rho", "weight_decay", "decay")
# The names of variables that depend only on the update count, such as Nadam's momentum product.
_FOLLOWS_COUNT = re.compile(r"^(variable(_\d+)?|Variable:0)$|momentum_cache|_power")


def is_variable(item: Any) -> bool:
    return hasattr(item, "assign_add") and hasattr(item, "numpy")


def variables_of(item: Any) -> Sequence[Any]:
    variables = [item] if is_variable(item) else getattr(item, "variables", ())
    return variables() if callable(variables) else variables  # a method in older optimizers


def inner_of(optimizer: Any) -> Any:
    """Return the optimizer that a loss scaler wraps, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def setting_of(optimizer: Any, key: str) -> Any:
    """Return a setting as it was given (a variable, number, schedule or function), or None."""
    inner = inner_of(optimizer)
    return internals.given_rate(inner) if key == "learning_rate" else getattr(inner, key, None)


def reader_of(optimizer: Any, key: str) -> Callable[[], Any]:
    """Return a function that reads the value which the last update used, without a host copy."""
    count = internals.update_count(inner_of(optimizer))
    # Keras's legacy optimizers reduce the rate by `decay`, but Nadam uses that name differently.
    has_decay = key == "learning_rate" and type(inner_of(optimizer)).__name__ != "Nadam"
    has_decay &= setting_of(optimizer, "decay") is not None

    def done_before() -> Any:
        return tf.maximum(tf.convert_to_tensor(count) - 1, 0)

    def read() -> Any:
        value = setting_of(optimizer, key)
        if callable(value):
            value = value(done_before()) if hasattr(value, "get_config") else value()
        if has_decay:
            value = value / (1 + inner_of(optimizer).decay * tf.cast(done_before(), tf.float32))
        return tf.convert_to_tensor(value) if is_variable(value) else value

    return read


def setting_variables(optimizer: Any) -> dict[str, Any]:
    settings = {key: setting_of(optimizer, key) for key in _SETTINGS}
    return {key: value for key, value in settings.items() if is_variable(value)}


def kept_by_rollback(optimizer: Any) -> list[Any]:
    """Return the variables that a rollback leaves as they are: the settings and the update count.

    The count is kept because schedules read it. Adam reads it too, which `fit_moments` corrects.
    """
    count = internals.update_count(inner_of(optimizer))
    settings = list(setting_variables(optimizer).values())
    return [count, *settings] if is_variable(count) else settings


def count_of(optimizer: Any) -> int:
    count = internals.update_count(inner_of(optimizer))
    return int(count.numpy()) if is_variable(count) else 0


def fit_moments(optimizer: Any, saved_count: int) -> None:
    """Correct Adam's moments, restored from ``saved_count``, for the current update count."""
    inner = inner_of(optimizer)
    fit_moments_to_count(inner, internals.update_count(inner), saved_count)


def start_afresh(optimizer: Any, weights: Sequence[Any]) -> None:
    """Reset the optimizer to its state before the first update.

    A rollback needs this when its checkpoint was saved before the optimizer had any state.
    """
    inner = inner_of(optimizer)
    if is_variable(internals.update_count(inner)):
        internals.update_count(inner).assign(0)
    kept = set(map(id, kept_by_rollback(optimizer)))
    for variable in variables_of(inner):
        if id(variable) not in kept and not _FOLLOWS_COUNT.search(variable.name):
            is_sum = "accumulator" in variable.name and "gradient_" not in variable.name
            initial = getattr(inner, "initial_accumulator_value", 0) if is_sum else 0
            variable.assign(tf.fill(variable.shape, tf.cast(initial, variable.dtype)))
    for weight, average in internals.averages_of(inner, weights):
        average.assign(weight)
    if hasattr(optimizer, "dynamic_scale"):
        optimizer.dynamic_scale.assign(optimizer.initial_scale)
        optimizer.step_counter.assign(0)
