"""Finds the loss of an ``EstimatorSpec``, which has no name of its own in the graph."""

from __future__ import annotations

from typing import Any

from stepsignal.adapters.tensorflow.graph import v1, writers_of


def estimators_loss(graph: Any) -> Any:
    """Return the last of the losses in training, and in an evaluation the last metric's input."""
    if not graph.get_collection(v1.GraphKeys.EVAL_STEP):
        return next(reversed(graph.get_collection(v1.GraphKeys.LOSSES)), None)
    for total in graph.get_collection(v1.GraphKeys.METRIC_VARIABLES)[-2:-1]:
        for op in writers_of(total):
            is_mean = total.op.name.startswith("mean") and op.type.startswith("AssignAdd")
            if is_mean and op.inputs[1].op.type == "Sum":
                return op.inputs[1].op.inputs[0]
    return None
