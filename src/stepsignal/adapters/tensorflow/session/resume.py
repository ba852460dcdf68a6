"""Looks after what a session's snapshot cannot hold, and what would undo its load."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.tensorflow import graph as structure
from stepsignal.adapters.tensorflow.data import curricula_in
from stepsignal.adapters.tensorflow.session.variables import iterators_of
from stepsignal.support.errors import logger

_ASSIGNS = ("Assign", "AssignVariableOp")
OWN_SCOPE = "stepsignal_saver"
REMEDY = "build, initialize and restore the model and its iterators before the tracker opens"


def restart_inputs(session: Any) -> None:
    """Start each curriculum at the loaded step, and warn of any other input that starts afresh."""
    graph = session.graph
    if iterators_of(graph):
        return
    curricula = curricula_in(graph)
    session.run(curricula)
    inputs = [op for op in graph.get_operations() if structure.is_input(op)]
    if sum(not op.type.startswith("Placeholder") for op in inputs) > len(curricula):
        logger.warning(
            "the input's position is not restored, since no iterator is saveable; "
            "make it so, or choose batches by the step"
        )


def warn_of_random_ops(graph: Any) -> None:
    weights = structure.variables_in(graph, "trainable_variables").values()
    updates = (op for one in weights for op in structure.writers_of(one) - {one.initializer})
    kinds = {op.type for op in structure.ancestors(updates)}
    kinds.update(node.op for one in graph.as_graph_def().library.function for node in one.node_def)
    if any(map(structure.draws_at_random, kinds)):
        logger.warning(
            "the state of the graph's random ops, as in dropout, is not restored; "
            "use stateless ops, seeded by the step"
        )


def watch_until_update(session: Any, restarted: set[Any]) -> None:
    """Raise in place of the first update, if the script has replaced weights between now and then.

    An initializer or the script's own ``Saver`` would undo a resume, and would leave the first
    snapshot with weights that were never trained. The session is watched only until that update.
    Meanwhile, ``restarted`` gets the handle of each iterator that is initialized.
    """
    graph, undo = session.graph, ExitStack()
    weights = structure.variables_in(graph, "trainable_variables")
    seen: set[frozenset[Any]] = set()
    replaced: list[str] = []

    def watch(run: Any, fetches: Any, *arguments: Any, **options: Any) -> Any:
        wanted = frozenset(structure.elements_of(graph, tf.nest.flatten(fetches)))
        if wanted in seen:
            return run(fetches, *arguments, **options)
        seen.add(wanted)
        reached = structure.ancestors(wanted)
        restarted.update(op.inputs[1].op for op in reached if op.type == "MakeIterator")
        writers = set().union(*map(structure.writers_of, weights.values()))
        writes = [op for op in reached & writers if not op.name.startswith(OWN_SCOPE)]
        sources = structure.data_ancestors(op.inputs[-1].op for op in writes)
        if sources.isdisjoint(weights) and all(op.type in _ASSIGNS for op in writes):
            replaced.extend(op.name for op in writes)
        elif any(structure.is_optimizer_op(op) or "gradient" in op.name for op in reached):
            undo.close()
            if replaced:
                raise ValueError(f"{replaced[0]!r} would overwrite a resumed model; {REMEDY}")
        return run(fetches, *arguments, **options)

    wrap(undo, session, "run", watch)
