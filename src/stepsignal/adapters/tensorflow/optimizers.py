"""A Keras optimizer in a hand-written loop: its settings, and its running state."""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

import tensorflow as tf

from stepsignal.adapters.moments import fit_moments_to_count
from stepsignal.adapters.tensorflow import internals

_SETTINGS = ("learning_rate", "momentum", "beta_1", "beta_2", "rho", "weight_decay", "decay")
_FOLLOWS_COUNT = re.compile(r"^(variable(_\d+)?|Variable:0)$|momentum_cache|_power")  # as Nadam's


def is_variable(one: Any) -> bool:
    return hasattr(one, "assign_add") and hasattr(one, "numpy")


def variables_of(one: Any) -> Sequence[Any]:
    variables = [one] if is_variable(one) else getattr(one, "variables", ())
    return variables() if callable(variables) else variables  # a method in older optimizers


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def setting_of(optimizer: Any, key: str) -> Any:
    """As it was given: a variable, a number, a schedule or a function. None if there is none."""
    inner = _inner(optimizer)
    return internals.given_rate(inner) if key == "learning_rate" else getattr(inner, key, None)


def reader_of(optimizer: Any, key: str) -> Callable[[], Any]:
    """What gives the value that the last update used, and leaves it on its device."""
    count = internals.update_count(_inner(optimizer))
    # Keras's legacy optimizers divide the rate by it, but Nadam has another use for that name.
    has_decay = key == "learning_rate" and type(_inner(optimizer)).__name__ != "Nadam"
    has_decay &= setting_of(optimizer, "decay") is not None

    def done_before() -> Any:
        return tf.maximum(tf.convert_to_tensor(count) - 1, 0)

    def read() -> Any:
        value = setting_of(optimizer, key)
        if callable(value):
            value = value(done_before()) if hasattr(value, "get_config") else value()
        if has_decay:
            value = value / (1 + _inner(optimizer).decay * tf.cast(done_before(), tf.float32))
        return tf.convert_to_tensor(value) if is_variable(value) else value

    return read


def setting_variables(optimizer: Any) -> dict[str, Any]:
    settings = {key: setting_of(optimizer, key) for key in _SETTINGS}
    return {key: one for key, one in settings.items() if is_variable(one)}


def going_on(optimizer: Any) -> list[Any]:
    """The variables that a rollback leaves alone. Schedules go by the count, as Adam does."""
    count = internals.update_count(_inner(optimizer))
    return [*[count] * is_variable(count), *setting_variables(optimizer).values()]


def count_of(optimizer: Any) -> int:
    count = internals.update_count(_inner(optimizer))
    return int(count.numpy()) if is_variable(count) else 0


def fit_moments(optimizer: Any, saved_count: int) -> None:
    inner = _inner(optimizer)
    fit_moments_to_count(inner, internals.update_count(inner), saved_count)


def start_afresh(optimizer: Any, weights: Sequence[Any]) -> None:
    """Make its state what it is before the first update, when no checkpoint holds it yet."""
    inner = _inner(optimizer)
    if is_variable(internals.update_count(inner)):
        internals.update_count(inner).assign(0)
    kept = set(map(id, going_on(optimizer)))
    for variable in variables_of(inner):
        if id(variable) not in kept and not _FOLLOWS_COUNT.search(variable.name):
            is_sum = "accumulator" in variable.name and "gradient_" not in variable.name
            first = getattr(inner, "initial_accumulator_value", 0) if is_sum else 0
            variable.assign(tf.fill(variable.shape, tf.cast(first, variable.dtype)))
    for weight, average in internals.averages_of(inner, weights):
        average.assign(weight)
    if hasattr(optimizer, "dynamic_scale"):
        optimizer.dynamic_scale.assign(optimizer.initial_scale)
        optimizer.step_counter.assign(0)
