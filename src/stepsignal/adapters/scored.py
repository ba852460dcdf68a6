"""Gives a best snapshot the weights that were scored, if they are not the trained ones.

A trainer's callback may swap an average of the weights in for a validation. The validation is
reported once the trainer is at rest, and by then the trained weights are back.
"""

from __future__ import annotations

import os
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from stepsignal.layers.protocols import TrainerState


class ScoredWeights(TrainerState):
    """Saves the scored weights as the model, and beside it the trained ones, to resume from.

    Args:
        parameters: Returns the model's parameters, by name.
        read: Returns a parameter as a NumPy array, which may share its memory.
        write: Takes a parameter and such an array, and assigns the array to the parameter.
    """

    def __init__(
        self,
        parameters: Callable[[], Mapping[str, Any]],
        read: Callable[[Any], Any],
        write: Callable[[Any, Any], object],
    ) -> None:
        self._parameters, self._read, self._write = parameters, read, write
        #: The copy that `note` has made, until the validation has been reported.
        self.scored: dict[str, Any] = {}

    def note(self) -> None:
        """Copy the weights that are being scored. Call it during the validation."""
        parameters = self._parameters().items()
        self.scored = {name: self._read(parameter).copy() for name, parameter in parameters}

    def forget(self) -> None:
        """Drop that copy. Call it after the validation's report, and before the next safe point."""
        self.scored = {}

    @contextmanager
    def saving(self, path: str) -> Iterator[Callable[[], object] | None]:
        trained = self._exchange(self.scored)
        try:
            yield partial(np.savez, _trained_file(path), **trained) if trained else None
        finally:
            self._exchange(trained)

    def restore(self, operation: str, path: str) -> None:
        if operation != "load_weights" and os.path.exists(_trained_file(path)):
            with np.load(_trained_file(path), allow_pickle=False) as trained:
                self._exchange(dict(trained))

    def _exchange(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Put these weights into the model, and return the old values of the ones that changed."""
        if not weights:
            return {}
        replaced = {}
        for name, parameter in self._parameters().items():
            current = self._read(parameter)
            if name in weights and not np.array_equal(weights[name], current):
                replaced[name] = current.copy()
                self._write(parameter, weights[name])
        return replaced


def _trained_file(path: str) -> str:
    return f"{path}.trained.npz"
