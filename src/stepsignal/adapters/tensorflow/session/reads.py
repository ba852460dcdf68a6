"""Finds the ops that train, and builds those by which the hook reads values after them."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import tensorflow as tf

from stepsignal.adapters.tensorflow import graph as structure
from stepsignal.adapters.tensorflow.graph import ancestors, op_of, v1

# The keys of the hook's own fetches. The user's names are strings, so the two cannot collide.
STEP, WRITTEN, WRITTEN_AT, BUFFERS, GATE, SETTING = range(6)


class TrainingOps:
    """The ops that make a run a step. ``ring`` is that of the hook's `Outfeed`, or None."""

    def __init__(self, graph: Any, ring: Any) -> None:
        self.global_step = step = v1.train.get_global_step(graph)
        increments = set() if step is None else structure.increments_of(step)
        #: Whether the graph counts its own steps. If not, each run that trains is one step.
        self.follows_global_step = bool(increments)
        #: The ops that set the global step to some value, as a restore does.
        self.setters = set() if step is None else structure.writers_of(step) - increments
        self.ring_writes = structure.increments_of(ring.written) if ring else set()
        declared = set(map(op_of, graph.get_collection(v1.GraphKeys.TRAIN_OP)))
        #: A run that reaches one of these is a step.
        self.of_steps = increments or declared | self.ring_writes
        if step is None and not declared:
            self.of_steps.update(*map(structure.increments_of, graph.get_collection("variables")))
        #: The conditions under which the global step rises.
        self.gates = [] if ring else structure.gates_of(increments, graph)
        #: All ops that train. The hook must never add one of them to a run.
        self.all = self.of_steps | declared


class _ReadsAfter(NamedTuple):
    train_op: Any
    #: That op, and all that run before it.
    ancestors: set[Any]
    reads: dict[Any, Any]


class Reads:
    """A variable that is fetched beside the train op is often stale, so some reads wait for it."""

    def __init__(
        self,
        graph: Any,
        sources: Mapping[str, Any],
        dependencies: Sequence[Any],
        ops: TrainingOps,
        ring: Any,
    ) -> None:
        self._writes = ops.of_steps | ops.ring_writes
        variables: dict[Any, Any] = {
            name: source for name, source in sources.items() if isinstance(source, tf.Variable)
        }
        with tf.name_scope("stepsignal"), tf.control_dependencies(dependencies):
            #: The sources that are computed, and are no variables.
            self.tensors = {
                name: tf.identity(source) if dependencies else source
                for name, source in sources.items()
                if name not in variables
            }
            #: One op for all that the user wants to run before any read, or None.
            self.dependencies = tf.group(*dependencies) if dependencies else None
        if ops.global_step is not None:
            variables[STEP] = ops.global_step
        if ring is not None:
            variables[WRITTEN] = ring.written
            variables.update({(BUFFERS, name): buffer for name, buffer in ring.buffers.items()})
            if ring.steps is not None:
                variables[WRITTEN_AT] = ring.steps

        def read_all(after: Sequence[Any]) -> dict[Any, Any]:
            with tf.name_scope("stepsignal"), tf.control_dependencies(after):
                return {key: _read(variable) for key, variable in variables.items()}

        #: Reads of all variables that wait for nothing, for a run of the hook's own.
        self.variables = read_all([])
        self._after_training = [
            _ReadsAfter(op, ancestors([op]), read_all([*structure.end_of(op), *dependencies]))
            for op in ops.all
            if structure.is_fetchable(op, graph)
        ]
        self._after_training.sort(key=lambda entry: -len(entry.ancestors))
        self._without_training = read_all(dependencies)

    def variables_after(self, reached: set[Any]) -> dict[Any, Any] | None:
        """Return the reads that come after a run's writes, given its ops; or None if none do."""
        writes = self._writes & reached
        if not writes:
            return self._without_training
        for entry in self._after_training:
            if entry.train_op in reached and writes <= entry.ancestors:
                return entry.reads
        return None


def _read(variable: Any) -> Any:
    return variable.read_value() if hasattr(variable, "read_value") else tf.identity(variable)
