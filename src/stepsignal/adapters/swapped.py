"""Handles weights that other code swaps in for an evaluation, as weight averaging does.

That code may swap the trained weights back before or after the adapter has its turn.
"""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from stepsignal.adapters.hooking import wrap_controls


class SwappedWeights:
    """Gives a best snapshot the scored weights, and makes a restore outlast the swap back.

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
        self.scored: dict[str, Any] = {}
        self.trained: dict[str, Any] = {}
        #: The weights that an action has restored. The adapter empties it when training continues.
        self.restored: dict[str, Any] = {}
        self._is_reporting = False

    def attach(self, controls: Any, undo: ExitStack) -> None:
        wrap_controls(undo, controls, save=self._save, load=self._load)
        wrap_controls(undo, controls, load_weights=self._load_weights, roll_back=self._roll_back)

    def note_trained(self) -> None:
        """Copy the trained weights before an evaluation.

        Call it if the swap back may come too late for a snapshot.
        """
        self.trained = self._copy()

    def note_scored(self) -> None:
        """Copy the weights that are being scored. Call it during the evaluation."""
        self.scored = self._copy()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Give the scored weights to any snapshot that is saved inside this block."""
        self._is_reporting = True
        try:
            yield
        finally:
            self._is_reporting = False
            self.scored = {}

    def restore_again(self) -> None:
        """Put restored weights in again, in case a swap back has overwritten them.

        Call it once the trainer's other callbacks have run.
        """
        restored, self.restored = self.restored, {}
        self._exchange(restored)

    def _save(self, original: Callable[[str], None], path: str) -> None:
        """Save the scored weights, and in a second file the trained ones that differ from them."""
        scored = self.scored if self._is_reporting else {}
        replaced = self._exchange(scored)
        try:
            original(path)
        finally:
            self._exchange(replaced)
        before = {**self.trained, **replaced}.items() if scored else ()
        trained = {name: array for name, array in before if not np.array_equal(array, scored[name])}
        if trained:  # a resumed run trains from these
            np.savez(_trained_file(path), **trained)
        elif os.path.exists(_trained_file(path)):
            os.remove(_trained_file(path))

    def _load(self, original: Callable[[str], None], path: str) -> None:
        original(path)
        self.load_trained(path)

    def load_trained(self, path: str) -> None:
        """Replace the scored weights of a loaded snapshot by the trained ones, to resume from."""
        self.restored = {}
        if os.path.exists(_trained_file(path)):
            with np.load(_trained_file(path), allow_pickle=False) as trained:
                self._exchange(dict(trained))

    def _load_weights(self, original: Callable[[str], None], path: str) -> None:
        original(path)
        self.restored, self.trained = self._copy(), {}

    def _roll_back(self, original: Callable[[str], None], path: str) -> None:
        self._load(original, path)
        self.restored, self.trained = self._copy(), {}

    def _copy(self) -> dict[str, Any]:
        return {
            name: self._read(parameter).copy() for name, parameter in self._parameters().items()
        }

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
