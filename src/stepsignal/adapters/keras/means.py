"""Keeps Keras's running means of an epoch right across a resume and a rollback."""

from __future__ import annotations

from typing import Any

import numpy as np

from stepsignal.adapters.keras.library import Library


class RunningMeans:
    def __init__(self, library: Library, model: Any) -> None:
        self._library, self._model = library, model
        #: Whether the means may hold batches that a rollback has undone.
        self.have_undone_batches = False
        #: False while the model's metrics hold an evaluation's values instead of the epoch's.
        self.are_of_training = True
        self._loaded: dict[str, Any] = {}

    def _metrics(self) -> list[Any]:
        return self._library.metrics_of(self._library.synced(self._model))

    @property
    def are_built(self) -> bool:
        """False on TensorFlow until Keras 3's first step. It cannot end an epoch before that."""
        return self._library.is_keras_2 or all(getattr(m, "built", True) for m in self._metrics())

    def reset_non_finite(self) -> None:
        """Reset the metrics that hold a NaN or an infinity, after a rollback.

        Call it only before a batch. An epoch that ended with an empty mean would report a loss of
        0, which would count as the best.
        """
        self.have_undone_batches = False
        for metric in self._metrics():
            values = map(self._library.to_numpy, metric.variables)
            if not all(np.isfinite(value).all() for value in values):
                metric.reset_state()

    def save(self) -> dict[str, Any]:
        variables = self._variables() if self.are_of_training else {}
        return self._loaded or {key: self._library.to_storable(variables[key]) for key in variables}

    def load(self, arrays: dict[str, Any]) -> None:
        """Keep the saved values for `restore`, since Keras resets the metrics for each epoch."""
        self._loaded = {key: arrays[key] for key in arrays if key.startswith("metric.")}

    def restore(self, batches: int, size: int | None) -> dict[str, Any]:
        """Put back the means of an epoch's first batches. If those are all, return its logs."""
        loaded, self._loaded = self._loaded, {}
        if not (loaded and batches):
            return {}
        for key, variable in self._variables().items():
            if key in loaded and loaded[key].shape == tuple(variable.shape):
                self._library.assign(variable, loaded[key])
        logs: dict[str, Any] = {}
        listed = {id(metric) for metric in self._model.metrics}
        for metric in self._metrics() if batches == size else ():
            result = metric.result() if metric.variables else {}
            logs.update(result if isinstance(result, dict) else {metric.name: result})
            if id(metric) not in listed:  # Keras 2 resets this metric only once a step has run
                metric.reset_state()
        return logs

    def _variables(self) -> dict[str, Any]:
        return {
            f"metric.{metric.name}.{number}": variable
            for metric in reversed(self._metrics())
            for number, variable in enumerate(metric.variables)
        }
