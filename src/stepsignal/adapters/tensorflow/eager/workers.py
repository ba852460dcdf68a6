"""Helps the controls to save and load when several workers train one model."""

from __future__ import annotations

import io
import os
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Mapping

import tensorflow as tf

from stepsignal.adapters.tensorflow import internals


def is_read_together(variable: Any) -> bool:
    """Return whether a read waits for the other workers to read too, as a metric's total does."""
    strategy = getattr(variable, "distribute_strategy", None)
    return (
        isinstance(variable, tf.Variable)
        and variable.synchronization == tf.VariableSynchronization.ON_READ
        and variable.aggregation != tf.VariableAggregation.ONLY_FIRST_REPLICA
        and internals.rank_and_size(strategy)[1] > 1
    )


def pack(random_state: bytes, objects: Mapping[str, Any]) -> bytes:
    """Return a zip archive of the random state and a checkpoint of this worker's own objects."""
    data = io.BytesIO()
    with TemporaryDirectory() as folder, zipfile.ZipFile(data, "w") as archive:
        tf.train.Checkpoint(**objects).write(os.path.join(folder, "own"))
        archive.writestr("random.json", random_state)
        for file in Path(folder).iterdir():
            archive.write(file, file.name)
    return data.getvalue()


def unpack(data: bytes, objects: Mapping[str, Any]) -> bytes:
    """Restore the objects from what `pack` made, and return the random state.

    Data that is not a zip archive is taken to be the random state by itself.
    """
    if not data.startswith(b"PK"):
        return data
    with TemporaryDirectory() as folder, zipfile.ZipFile(io.BytesIO(data)) as archive:
        archive.extractall(folder)
        tf.train.Checkpoint(**objects).read(os.path.join(folder, "own")).expect_partial()
        return archive.read("random.json")
