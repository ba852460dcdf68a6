"""Finds an optimizer's settings in a graph: the variables that set them, and the values in use."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, Iterable, Iterator

import tensorflow as tf

from stepsignal.adapters.settings import SHORT_NAMES, constant_setting, unknown_setting
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.graph import (
    ancestors,
    data_ancestors,
    increments_of,
    is_fetchable,
    is_input,
    is_optimizer_op,
    variables_in,
)

_ALIASES = {"alpha": "lr", **SHORT_NAMES}
_SETTINGS = ("lr", "eps", "rho", "momentum", "beta1", "beta2", "l1", "l2")
_PASSES_ON = re.compile(r"(Ref)?(Enter|Switch)$|(Identity|Cast|ReadVariableOp)$")


def setting_inputs(ops: Iterable[Any]) -> dict[str, list[Any]]:
    """Return, by setting, the tensors from which the optimizer ops among ``ops`` take it."""
    inputs = defaultdict(list)
    for op in filter(is_optimizer_op, ops):
        for argument, tensor in zip(op.op_def.input_arg, op.inputs):
            setting = _ALIASES.get(argument.name, argument.name)
            if setting in _SETTINGS:
                inputs[setting].append(tensor)
    return inputs


def _adjustable(graph: Any) -> dict[Any, Any]:
    """Return the possible settings: float scalar variables, neither trained nor incremented."""
    trainable = variables_in(graph, "trainable_variables")
    return {
        op: variable
        for op, variable in variables_in(graph, "variables").items()
        if op not in trainable
        if variable.dtype.is_floating and variable.shape.ndims == 0 and not increments_of(variable)
    }


def variables_behind(graph: Any, name: str) -> list[Any]:
    """Return the variables to scale in order to scale a setting. Raise if that is not clear."""
    adjustable = _adjustable(graph)
    named = {_ALIASES.get(op.name, op.name): op for op in adjustable}
    inputs = setting_inputs(graph.get_operations())
    wanted = _ALIASES.get(name, name)
    if wanted not in inputs and wanted not in named:
        raise unknown_setting(name, {*inputs, *named})
    # A control dependency, as on the loss, says nothing of where a value comes from.
    uses = [data_ancestors([one.op]).intersection(adjustable) for one in set(inputs[wanted])]
    if not all(uses):
        if any(map(is_input, data_ancestors(one.op for one in inputs[wanted]))):
            raise ValueError(
                f"{name!r} is fed, so it cannot decay; give the optimizer the placeholder times a "
                "tf.Variable(1.0, trainable=False)"
            )
        raise constant_setting(name, "give the optimizer a tf.Variable(..., trainable=False)")
    if all(named.get(wanted) in use for use in uses):
        return [adjustable[named[wanted]]]
    found = set().union(*uses)
    if any(len(use) > 1 for use in uses):
        names = sorted(op.name for op in found)
        raise ValueError(f"{name!r} depends on the variables {names}; name one of them")
    return [adjustable[op] for op in found]


def given_settings(graph: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that are constants, and those that come from a variable, by name."""
    constants, variables = {}, {}
    adjustable = _adjustable(graph)
    for setting, tensors in setting_inputs(graph.get_operations()).items():
        behind = data_ancestors(tensor.op for tensor in tensors).intersection(adjustable)
        for op in behind:
            variables[f"{op.name}.{setting}" if len(behind) > 1 else setting] = adjustable[op]
        values = map(_constant, dict.fromkeys(tensors))
        known = sorted({float(value) for value in values if value is not None and not value.shape})
        if known and not behind:
            constants[setting] = known if len(known) > 1 else known[0]
    return constants, variables


def sources_of(graph: Any, name: str) -> dict[Any, Any]:
    """Return, for each op that uses a setting, the tensor to fetch beside it, or the constant.

    If ``name`` is a variable's and not an optimizer's setting, the only key is None.
    """
    wanted = _ALIASES.get(name, name)
    variables = variables_in(graph, "variables")
    if wanted not in _SETTINGS:
        return {None: graph.as_graph_element(variables_behind(graph, name)[0])}
    sources = {}
    for op in graph.get_operations():
        for tensor in setting_inputs(_with_inner(op))[wanted][:1]:
            sources[op] = _outside(tensor, graph, variables)
    if not sources or any(source is None for source in sources.values()):
        lack = next(filter(None, map(internals.lack_for_inner_graphs, graph.get_operations())), "")
        raise ValueError(
            f"{name!r} cannot be read, since no op of tf.train's optimizers takes it from outside "
            f"a loop or a branch; give its tensor to the hook, as in tensors={{{name!r}: ...}}, "
            f"or write it to an Outfeed. {lack}".strip()
        )
    return sources


def fixed_source_of(graph: Any, name: str) -> Any:
    """Return a setting's tensor or constant, if a run of its own gives what the last step used."""
    source, variables = (
        next(iter(sources_of(graph, name).values())),
        variables_in(graph, "variables"),
    )
    if not tf.is_tensor(source) or _constant(source) is not None:
        return _constant(source) if tf.is_tensor(source) else source
    source = _origin(source)  # the optimizer's own read may wait for the loss
    needed = ancestors([source])
    if any(is_input(op) or (op in variables and increments_of(variables[op])) for op in needed):
        raise ValueError(f"{name!r} is fed or scheduled; fetch it in the step's run, and record it")
    return variables.get(source.op, source)


def _origin(tensor: Any) -> Any:
    return _origin(tensor.op.inputs[0]) if _PASSES_ON.match(tensor.op.type) else tensor


def _constant(tensor: Any) -> Any:
    """Return a constant's value, or None. ``tf.get_static_value`` would forbid feeding it."""
    op = _origin(tensor).op
    return tf.make_ndarray(op.get_attr("value"))[()] if op.type == "Const" else None


def _with_inner(op: Any) -> Iterator[Any]:
    """Yield an op, and all the ops inside its branches or its loop body."""
    yield op
    for graph in internals.inner_graphs(op):
        for inner in graph.get_operations():
            yield from _with_inner(inner)


def _outside(tensor: Any, graph: Any, variables: dict[Any, Any]) -> Any:
    """Follow a tensor out of loops and branches to a fetchable one or a constant, or give None."""
    while not is_fetchable(tensor, graph):
        if tensor.op.type == "Const":
            return _constant(tensor)
        captures = getattr(tensor.graph, "captures", ())
        outer = [outer for outer, inner in captures if inner is tensor]
        if not (outer or _PASSES_ON.match(tensor.op.type)):
            return None
        tensor = outer[0] if outer else tensor.op.inputs[0]
    return graph.as_graph_element(variables.get(tensor.op, tensor))
