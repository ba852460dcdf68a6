"""The private names of Keras that the adapter relies on."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import keras

from stepsignal.adapters.hooking import replace, require_names
from stepsignal.replay.loaders import is_shuffled_out_of_reach
from stepsignal.support.callers import find_local

_JAX_STATE = ("trainable_variables", "non_trainable_variables", "optimizer_variables")
_TESTED = "3.16"


def check(model: Any, optimizer: Any) -> None:
    require_names(keras, _TESTED, model, "_initial_epoch")
    if isinstance(optimizer, keras.optimizers.Optimizer):
        require_names(keras, _TESTED, optimizer, "_iterations", "_learning_rate")
    if keras.backend.backend() == "jax":
        require_names(keras, _TESTED, model, "_make_function", "_jax_state_synced")


def start_at_epoch(undo: ExitStack, model: Any, epoch: int) -> None:
    replace(undo, model, "_initial_epoch", epoch)


def training_data() -> tuple[Any, bool]:
    """The running ``fit``'s data adapter, and whether one pass over it spans several epochs."""
    epochs = find_local("epoch_iterator")
    data: Any = getattr(epochs, "data_adapter", None)
    steps = getattr(epochs, "steps_per_epoch", None)
    return data, bool(steps and steps != data.num_batches)


def skip_epochs(data: Any, count: int) -> None:
    """Arrays and a ``PyDataset`` are shuffled by their own count of epochs."""
    if type(data).__name__ in ("ArrayDataAdapter", "PyDatasetAdapter"):
        require_names(keras, _TESTED, data, "_epoch")
        data._epoch += count


def is_shuffled_by_tf_data(data: Any) -> bool:
    return type(data).__name__ == "TFDatasetAdapter" and is_shuffled_out_of_reach(data._dataset)


def batches_taken(optimizer: Any) -> Any:
    """The public ``iterations`` counts only the updates."""
    return getattr(optimizer, "_iterations", 0)


def has_adjustable_rate(optimizer: Any) -> bool:
    return isinstance(optimizer._learning_rate, keras.Variable)


def keep_every_steps_logs(undo: ExitStack, model: Any) -> None:
    """On JAX, for the functions that are made until ``undo`` closes."""
    replace(undo, model, "_make_function", partial(model._make_function, concatenate_outputs=True))


def note_jax_state(model: Any, state: Any) -> None:
    model._jax_state = dict(zip(_JAX_STATE, state[:-1]), metrics_variables=state[-1])
