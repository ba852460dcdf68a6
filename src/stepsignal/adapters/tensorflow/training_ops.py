"""Finds the ops of a graph that make a run a training step."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.tensorflow import graph as structure
from stepsignal.adapters.tensorflow.graph import op_of, v1


class TrainingOps:
    """``ring`` is the buffer of an `Outfeed` that this graph writes, or None."""

    def __init__(self, graph: Any, ring: Any) -> None:
        self.global_step = step = v1.train.get_global_step(graph)
        increments = set() if step is None else structure.increments_of(step)
        #: Whether the graph counts its own steps. If not, each run that trains is one step.
        self.follows_global_step = bool(increments)
        #: The ops that set the global step to some value, as a restore does.
        self.setters = set() if step is None else structure.writers_of(step) - increments
        self.ring_writes = structure.increments_of(ring.written) if ring else set()
        #: A run that reaches one of these is a step.
        self.of_steps = increments or structure.training_ops(graph, step) | self.ring_writes
        #: The conditions under which the global step rises.
        self.gates = [] if ring else structure.gates_of(increments, graph)
        declared = graph.get_collection(v1.GraphKeys.TRAIN_OP)
        #: All ops that train. The hook must never add one of them to a run.
        self.all = self.of_steps | set(map(op_of, declared))
