"""The private names of TensorFlow that the adapter relies on."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import tensorflow as tf
from tensorflow.python.eager import context

from stepsignal.adapters.hooking import require_names

_TESTED = "1.15, 2.15 and 2.22"


def check(graph: Any) -> None:
    require_names(tf, _TESTED, graph, "_unsafe_unfinalize")
    require_names(tf, _TESTED, tf.Operation, "_get_control_flow_context")


@contextmanager
def reopened(graph: Any) -> Iterator[None]:
    """Let ops be added to a graph that a session has made final."""
    was_final = graph.finalized
    graph._unsafe_unfinalize()
    try:
        with graph.as_default():
            yield
    finally:
        if was_final:
            graph.finalize()


def eager_seeds() -> tuple[int, Any] | None:
    """The global seed, if one is set, and the generator that gives each eager op its own."""
    eager = context.context()
    require_names(tf, _TESTED, eager, "_seed")
    if eager._seed is None:
        return None
    require_names(tf, _TESTED, eager, "_rng")
    return int(eager._seed), eager._rng


def control_flow_context(op: Any) -> Any:
    return op._get_control_flow_context()


def read_only_inputs(op: Any) -> Any:
    try:
        return op.get_attr("_read_only_resource_inputs")
    except ValueError:
        return ()
