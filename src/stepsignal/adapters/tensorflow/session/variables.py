"""Finds which of a graph's variables are the model, and which change with it as it trains."""

from __future__ import annotations

import re
from typing import Any

from stepsignal.adapters.tensorflow.graph import data_ancestors, variables_in, writers_of
from stepsignal.adapters.tensorflow.session.settings import setting_inputs

_SAVEABLE = "saveable_objects"
_STATISTICS = re.compile(r"moving_(mean|variance)$|/ExponentialMovingAverage$")
_COUNTS_UPDATES = re.compile(r"beta\d_power|loss_scale|good_steps|ExponentialMovingAverage")


def saved_state_of(graph: Any) -> list[Any]:
    """Return all that a ``Saver`` saves by default: the variables, iterators and tables."""
    return [*graph.get_collection("variables"), *graph.get_collection(_SAVEABLE)]


def iterators_of(graph: Any) -> dict[Any, Any]:
    """Return the saveable iterators, keyed by the op of each one's handle."""
    found = ((one.specs[0].tensor.op, one) for one in graph.get_collection(_SAVEABLE))
    return {op.inputs[0].op: one for op, one in found if op.type == "SerializeIterator"}


def weights_of(graph: Any) -> dict[Any, Any]:
    """Return the model's variables, including moving statistics and averages."""
    own = {*variables_in(graph, "trainable_variables"), *variables_in(graph, "model_variables")}
    everything = variables_in(graph, "variables").items()
    return {op: variable for op, variable in everything if op in own or _STATISTICS.search(op.name)}


def trained_state_of(graph: Any) -> dict[Any, Any]:
    """Return the trainable variables, and the slots that optimizers have named after them."""
    trainable = variables_in(graph, "trainable_variables")
    names = {op.name for op in trainable}
    everything = variables_in(graph, "variables").items()
    return {
        op: variable for op, variable in everything if op in trainable or _is_slot(op.name, names)
    }


def _is_slot(name: str, weights: set[str]) -> bool:
    """Return whether a name is a slot's: any scopes, then a weight's name, then its own."""
    parts = name.split("/")[:-1]
    return any("/".join(parts[start:]) in weights for start in range(len(parts)))


def running_state_of(graph: Any) -> dict[Any, Any]:
    """Return the variables that a rollback restores: the weights, and what changes with them.

    Counters, random state, settings and their schedules are left out.
    """
    weights = weights_of(graph)
    trainable = variables_in(graph, "trainable_variables")
    inputs = setting_inputs(graph.get_operations()).values()
    settings = data_ancestors(tensor.op for tensors in inputs for tensor in tensors)

    def is_running(op: Any, variable: Any) -> bool:
        if op in weights or _COUNTS_UPDATES.search(op.name):  # a step counter may be trainable
            return bool(variable.dtype.is_floating or op not in trainable)
        if not variable.dtype.is_floating or op in settings:
            return False
        if variable.shape.ndims or any(f"{weight.name}/" in op.name for weight in weights):
            return True  # an array, or the slot of a scalar weight
        return not data_ancestors(writers_of(variable)).isdisjoint(weights)

    everything = variables_in(graph, "variables").items()
    return {op: variable for op, variable in everything if is_running(op, variable)}
