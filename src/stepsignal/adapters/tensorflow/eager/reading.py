"""Reads a checkpoint into objects whose optimizers may differ from the saved ones.

A fixed rate is a variable and a schedule is not. So an optimizer does not match the checkpoint if
the script has replaced one with the other. An optimizer of another class may match it only by
chance, since the variables are saved by their numbers.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

import tensorflow as tf

from stepsignal.adapters.settings import kind_of_state
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.eager.optimizers import (
    count_of,
    inner_of,
    is_variable,
    setting_of,
)


def described(optimizers: Mapping[str, Any]) -> str:
    """Return the text for `optimizers_file`: each optimizer's kind and count of updates."""
    named = optimizers.items()
    return json.dumps({name: [kind_of_state(inner_of(one)), count_of(one)] for name, one in named})


def optimizers_file(path: str) -> Path:
    return Path(path).with_name("optimizers.json")


def read(
    objects: Mapping[str, Any], optimizers: Mapping[str, Any], models: Mapping[str, Any], path: str
) -> None:
    """Load the objects, which include these optimizers and models."""
    file = optimizers_file(path)
    saved = json.loads(file.read_bytes()) if file.exists() else {}  # release 0.2 wrote none
    counts = {
        name: count
        for name, (kind, count) in saved.items()
        if name in optimizers and kind != kind_of_state(inner_of(optimizers[name]))
    }
    same_kind = {name: one for name, one in optimizers.items() if name not in counts}
    shifted = _with_other_kind_of_rate(same_kind, path)
    others = objects.keys() - counts.keys() - shifted.keys()
    checkpoint = tf.train.Checkpoint(**{name: objects[name] for name in others})
    for name, count in counts.items():
        if id(optimizers[name]) in map(id, tf.train.TrackableView(checkpoint).descendants()):
            raise ValueError(f"{name!r} is of another class now; do not compile the model with it")
        if callable(setting_of(optimizers[name], "learning_rate")):  # a schedule needs the count
            internals.update_count(inner_of(optimizers[name])).assign(count)
    # Variables that only the first step makes, such as an optimizer's slots, are restored then.
    checkpoint.read(path).expect_partial().assert_existing_objects_matched()
    for name, optimizer in shifted.items():
        _load_without_rate(name, optimizer, models, path)


def _with_other_kind_of_rate(optimizers: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return the optimizers of which either the saved or the present rate is a variable."""
    view = tf.train.CheckpointView(path)
    found = {}
    for name, optimizer in optimizers.items():
        parts = _saved_parts(view, name)
        had_variable = not parts.keys().isdisjoint(internals.SAVED_RATES)
        has_variable = is_variable(setting_of(optimizer, "learning_rate"))
        if not parts.keys().isdisjoint(internals.SAVED_COUNTS) and had_variable != has_variable:
            found[name] = optimizer
    return found


def _saved_parts(view: Any, name: str) -> dict[str, int]:
    """Return the checkpoint's nodes below an optimizer, or below the one that it wraps."""
    node = view.children(0).get(name)
    parts: dict[str, int] = {} if node is None else view.children(node)
    return view.children(parts["inner_optimizer"]) if "inner_optimizer" in parts else parts


def _load_without_rate(name: str, optimizer: Any, models: Mapping[str, Any], path: str) -> None:
    """Load an optimizer's count and running state, and leave its rate as it is."""
    inner = inner_of(optimizer)
    if not isinstance(inner.variables, list) or callable(inner.variables):
        # Keras 2 keeps the rate apart from the other variables, so those match as they are.
        tf.train.Checkpoint(**models, **{name: optimizer}).read(path).expect_partial()
        return
    # Keras 3 saves one list, which has the count, then any rate, and then the running state.
    # All of them must be made now, since a delayed restore would go by the wrong indices.
    view = tf.train.CheckpointView(path)
    nodes = view.children(_saved_parts(view, name)[internals.SAVED_WEIGHTS])
    if nodes and not optimizer.built:
        weights = view.match(tf.train.Checkpoint(**models))
        optimizer.build([weights[nodes[str(index)]] for index in range(len(nodes))])
    count, *rest = inner.variables
    has_rate = is_variable(setting_of(optimizer, "learning_rate"))
    as_saved = [count, *rest[1:]] if has_rate else [count, tf.Variable(0.0), *rest]
    stand_in = internals.as_saved_optimizer(as_saved)
    if inner is not optimizer:
        own = optimizer.variables[: -len(inner.variables)]
        stand_in = internals.as_saved_optimizer(own, inner_optimizer=stand_in)
    status = tf.train.Checkpoint(**{name: stand_in}).read(path)
    status.expect_partial().assert_existing_objects_matched()
