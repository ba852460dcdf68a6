"""Finds the tensors and variables that a user has named."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from stepsignal.adapters.tensorflow.graph import ancestors, handle_of, is_fetchable, v1
from stepsignal.rows.names import flatten


def by_name(tensors: Any) -> dict[str, Any]:
    """Return the tensors as a flat dict.

    Each item of a list is named after itself, so ``"loss:0"`` is recorded as ``loss``.
    """
    if isinstance(tensors, Mapping):
        return flatten(tensors)
    return flatten(*({_short_name(item): item} for item in listed(tensors)))


def is_collection(item: Any) -> bool:
    """Return whether an item is a collection. A name or a tensor is iterable, but is one item."""
    return isinstance(item, Iterable) and not isinstance(item, (str, bytes, tf.Tensor, tf.Variable))


def listed(items: Any) -> list[Any]:
    return list(items) if is_collection(items) else [items]


def _short_name(item: Any) -> str:
    check_kind(item)
    name: str = item if isinstance(item, str) else item.name
    return name[:-2] if name.endswith(":0") else name


def check_kind(item: Any) -> None:
    if not isinstance(item, (str, tf.Tensor, tf.Variable)):
        raise TypeError(f"expected a tensor, a variable or the name of one, got {item!r}")


def resolve_all(items: Mapping[str, Any], graph: Any, trainers_loss: Any) -> dict[str, Any]:
    """Return fetchable tensors, or the variable itself where that is what is meant."""
    keys = v1.GraphKeys.LOCAL_VARIABLES, v1.GraphKeys.GLOBAL_VARIABLES
    variables = {
        handle_of(variable).name: variable for key in keys for variable in graph.get_collection(key)
    }
    resolved = {}
    for name, item in items.items():
        is_loss = isinstance(item, str) and item in ("loss", "loss:0")
        if is_loss and trainers_loss is not None and _named_loss(graph) is None:
            item = trainers_loss  # only its summary may have that name
        resolved[name] = _resolve(item, graph, variables)
    return resolved


def _resolve(item: Any, graph: Any, variables: dict[str, Any]) -> Any:
    element = find(item, graph)
    if isinstance(element, tf.Operation):
        if len(element.outputs) != 1:
            raise ValueError(f"{item!r} has {len(element.outputs)} outputs; name one, as in 'x:0'")
        element = element.outputs[0]
    if isinstance(element, tf.Variable):
        return element
    op = element.op
    source = op.inputs[0] if op.type in ("Identity", "ReadVariableOp") else element
    if not op.control_inputs and source.name in variables:
        return variables[source.name]  # a raw fetch would give a handle's bytes, or a stale value
    if element.dtype in (tf.resource, tf.variant):
        raise TypeError(f"{element.name!r} is a handle, with no value; pass the variable itself")
    return element


def find(item: Any, graph: Any) -> Any:
    """Return the graph's element for an item or its name. Raise if a session cannot fetch it."""
    if isinstance(item, str):
        try:
            item = graph.as_graph_element(item)
        except (KeyError, ValueError):
            raise _unknown_name(item, graph) from None
    owner = getattr(item, "graph", None)
    if isinstance(item, tf.Variable) and owner is graph:
        return item
    if owner is None or (owner is not graph and not owner.building_function):
        raise ValueError(
            f"{item!r} is not from the graph that is about to run; pass its name instead, "
            "or make the hook where the graph is built"
        )
    if not is_fetchable(item, graph):
        raise _inside_a_loop(item.name)
    return item


def _unknown_name(name: str, graph: Any) -> ValueError:
    wanted = name.partition(":")[0]
    for function in graph.as_graph_def().library.function:
        if any(node.name == wanted for node in function.node_def):
            return _inside_a_loop(name)
    names = [op.outputs[0].name for op in graph.get_operations() if op.outputs]
    scoped = [other for other in names if other.endswith(f"/{wanted}:0")]
    nearest = (scoped + difflib.get_close_matches(f"{wanted}:0", names, cutoff=0.5))[:3]
    return ValueError(f"the graph has no tensor named {name!r}; the nearest names are {nearest}")


def _inside_a_loop(name: str) -> ValueError:
    return ValueError(
        f"{name!r} is inside a loop, a branch or a function, where a session cannot fetch it; "
        "write it to an Outfeed there, and pass the outfeed instead"
    )


def graph_loss(graph: Any) -> Any:
    """Return the graph's loss, or None if it has none that can be identified."""
    losses = [term for term in graph.get_collection("losses") if is_fetchable(term, graph)]
    # Many scripts put the total loss last, and write a summary of it.
    summaries = [summary.op for summary in graph.get_collection(v1.GraphKeys.SUMMARIES)]
    if losses and any(op.inputs[-1] is losses[-1] for op in summaries if op.name == "loss"):
        return losses[-1]
    named = _named_loss(graph)
    if named is not None:
        return named
    if losses and {loss.op for loss in losses} <= ancestors(losses[-1:]):
        return losses[-1]
    if losses:
        names = [loss.name for loss in losses]
        warnings.warn(f"the graph has several losses, {names}; pass tensors=...", stacklevel=2)
    return None


def _named_loss(graph: Any) -> Any:
    named = [op.outputs[0] for op in graph.get_operations() if op.name == "loss" and op.outputs]
    if named and named[0].dtype.is_floating and is_fetchable(named[0], graph):
        return named[0]
    return None
