"""Analyses a graph's structure: which ops a fetch runs, and which ops train."""

from __future__ import annotations

import re
from typing import Any, Callable, Collection, Iterable, NamedTuple

import tensorflow as tf

from stepsignal.adapters.tensorflow import internals

v1 = tf.compat.v1

_FORWARDS = re.compile(r"(Ref)?(Enter|Switch|Identity)$")
_UPDATES = re.compile(
    r"Assign|(Resource)?(Sparse)?Apply(?!Man)|(Resource)?Scatter(?!Nd$)|CountUpTo"
)
_APPLY = re.compile(r"(Resource)?(Sparse)?Apply")
_CALLS = frozenset({"While", "If", "Case", "StatefulPartitionedCall", "XlaLaunch"})
_INPUTS = re.compile(r"Placeholder(V2)?$|(MultiDevice)?IteratorGetNext|QueueDequeue|ReaderRead")
_BRANCHES = frozenset({"If", "StatelessIf"})
_RANDOM = re.compile(  # the last is Ascend's dropout
    r"Random(?!Dataset)|(Parameterized)?TruncatedNormal$|Multinomial$|SampleDistortedBoundingBox"
    r"|DropOutGenMask"
)
_READS = re.compile(r"Identity$|ReadVariableOp$")
_JOINS = frozenset({"LogicalAnd", "Identity", "Squeeze"})
_CHECKS = re.compile(r"Is(Finite|Nan|Inf)$|NPU.*FloatStatus")


def op_of(element: Any) -> Any:
    return element if isinstance(element, tf.Operation) else element.op


def elements_of(graph: Any, items: Iterable[Any]) -> list[Any]:
    """Return the graph's ops and tensors for the fetches, or the keys of the feeds, of a run."""
    found = []
    for item in items:
        try:
            found.append(graph.as_graph_element(item))
        except (TypeError, ValueError, KeyError):  # it is sparse, or the session will refuse it
            parts = tf.nest.flatten(item, expand_composites=True)
            found += [part for part in parts if isinstance(part, tf.Tensor)]
    return found


def _reach(start: Iterable[Any], next_to: Callable[[Any], Iterable[Any]]) -> set[Any]:
    """Return the ops in ``start``, and all that can be reached from them through ``next_to``."""
    found = set()
    waiting = list(start)
    while waiting:
        op = waiting.pop()
        if op not in found:
            found.add(op)
            waiting += next_to(op)
    return found


def _needs(op: Any, fed: Collection[str]) -> list[Any]:
    """Return the ops that ``op`` directly waits for, when the tensors named in ``fed`` are fed."""
    return [*op.control_inputs, *(tensor.op for tensor in op.inputs if tensor.name not in fed)]


def ancestors(elements: Iterable[Any], fed: Collection[str] = ()) -> set[Any]:
    """Return the ops that run to fetch ``elements``, when the tensors named in ``fed`` are fed."""
    return _reach(
        (op_of(element) for element in elements if element.name not in fed),
        lambda op: _needs(op, fed),
    )


def data_ancestors(ops: Iterable[Any]) -> set[Any]:
    """Return ``ops`` and the ops whose values flow into them, ignoring control dependencies."""
    return _reach(ops, lambda op: [tensor.op for tensor in op.inputs])


def descendants(roots: Iterable[Any], among: set[Any], fed: Collection[str]) -> set[Any]:
    """Return ``roots``, and the ops in ``among`` that cannot run without one of them."""
    users: dict[Any, list[Any]] = {}
    for op in among:
        for needed in _needs(op, fed):
            users.setdefault(needed, []).append(op)
    return _reach(roots, lambda op: users.get(op, ()))


def trains_or_takes_input(tensor: Any) -> bool:
    """Return whether fetching the tensor by itself would train, or take a batch."""
    return any(is_input(op) or updates_a_variable(op) for op in ancestors([tensor]))


def draws_at_random(op_type: str) -> bool:
    """Return whether such an op draws from a random counter that no checkpoint holds."""
    return bool(_RANDOM.match(op_type))


def is_input(op: Any) -> bool:
    return bool(_INPUTS.match(op.type))


def is_optimizer_op(op: Any) -> bool:
    return bool(_APPLY.match(op.type))


def updates_a_variable(op: Any) -> bool:
    return any(_writes(op, index) for index in range(len(op.inputs)))


def _writes(op: Any, index: int) -> bool:
    """Return whether ``op`` writes to the variable that is its input number ``index``."""
    if op.type not in _CALLS:
        return index == 0 and bool(_UPDATES.match(op.type))
    return op.inputs[index].dtype == tf.resource and index not in internals.read_only_inputs(op)


def end_of(op: Any) -> list[Any]:
    """Return what a read must wait for in order to see an op's writes.

    A branch's own op counts as done too early, so its outputs are waited for too.
    """
    return [op, *map(tf.identity, op.outputs)] if op.type in ("If", "Case") else [op]


def handle_of(variable: Any) -> Any:
    """Return the tensor through which ops reach a variable, or a mirrored one's first copy."""
    variable = getattr(variable, "values", [variable])[0]
    return variable.op.outputs[0]


def variables_in(graph: Any, collection: str) -> dict[Any, Any]:
    """Return the variables of a collection, keyed by the op of each one's handle."""
    return {handle_of(variable).op: variable for variable in graph.get_collection(collection)}


def writers_of(variable: Any) -> set[Any]:
    """Return the ops that write to a variable, including those in loops and branches."""
    return _writers_through(handle_of(variable))


def _writers_through(handle: Any) -> set[Any]:
    found = set()
    waiting = [handle]
    while waiting:
        tensor = waiting.pop()
        for op in tensor.consumers():
            is_copy = op.type == "Identity" and tensor.dtype != tf.resource
            if any(_writes(op, i) for i, given in enumerate(op.inputs) if given is tensor):
                found.add(op)
            elif _FORWARDS.match(op.type) and not is_copy:
                waiting += op.outputs
    return found


def increments_of(variable: Any) -> set[Any]:
    """Return the writers whose result depends on the old value, unlike a restore's."""
    source = handle_of(variable).op
    return {
        op
        for op in writers_of(variable)
        if op.type not in ("Assign", "AssignVariableOp") or source in ancestors([op.inputs[1]])
    }


def is_fetchable(element: Any, graph: Any) -> bool:
    """Return whether an element is in this graph, and outside any loop, branch or function."""
    op = op_of(element)
    return op.graph is graph and graph.is_fetchable(op) and not op.type.endswith("Enter")


class Gate(NamedTuple):
    """A condition that decides whether a run of the train op moves the global step."""

    tensor: Any
    #: True if it checks values, as a loss scaler does. False if it counts, as accumulation does.
    checks_values: bool


def gates_of(increments: Iterable[Any], graph: Any) -> list[Gate]:
    """Return the fetchable conditions on which these increments of the global step depend."""
    weights = variables_in(graph, "trainable_variables")
    found = _conditions(op for op in increments if op.type not in _CALLS - _BRANCHES)
    return [Gate(one, _checks_values(one, weights)) for one in found if is_fetchable(one, graph)]


def follows_skippable_update(read: Any) -> bool:
    """Return whether a read of the global step waits for an increment that a check may skip."""
    before = _reach([read.op], lambda op: () if "NextIteration" in op.type else _needs(op, ()))
    while read.dtype != tf.resource and _READS.match(read.op.type):
        read = read.op.inputs[0]
    conditions = _conditions(_writers_through(read) & before)
    return bool(conditions) and all(_checks_values(condition, ()) for condition in conditions)


def _checks_values(condition: Any, weights: Collection[Any]) -> bool:
    return any(op in weights or _CHECKS.match(op.type) for op in data_ancestors([condition.op]))


def _conditions(ops: Iterable[Any]) -> list[Any]:
    """Return the nearest boolean scalars that the values of these ops depend on."""
    found = []
    seen = set()
    waiting = list(ops)
    while waiting:
        op = waiting.pop()
        inputs = [op.inputs[0]] if op.type in _BRANCHES else op.inputs  # a branch's condition
        for tensor in inputs:
            if tensor.name in seen:
                continue
            seen.add(tensor.name)
            is_flag = tensor.dtype == tf.bool and tensor.shape.ndims in (0, None)
            if is_flag and tensor.op.type not in _JOINS | {"Switch"}:
                found.append(tensor)
            else:
                waiting.append(tensor.op)
    return found
