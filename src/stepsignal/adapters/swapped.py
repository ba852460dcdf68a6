"""For a trainer in which other code puts other weights in for an evaluation, as averaging does.

That code may take them out again before or after the adapter has its turn.
"""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Mapping

import numpy as np

from stepsignal.adapters.hooking import wrap_controls


class SwappedWeights:
    """A best snapshot gets the weights that were scored, and a restore outlasts the swap back.

    Args:
        parameters: Returns the model's, by name.
        read: Returns a parameter as a NumPy array, which may share its memory.
        write: Takes a parameter and such an array.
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
        #: What ``load_weights`` has put in. The adapter empties it when the model trains on.
        self.restored: dict[str, Any] = {}
        self._is_reporting = False

    def attach(self, controls: Any, undo: ExitStack) -> None:
        wrap_controls(undo, controls, save=self._save, load=self._load)
        wrap_controls(undo, controls, load_weights=self._load_weights, roll_back=self._roll_back)

    def note_trained(self) -> None:
        """Call it before an evaluation, if the swap back may come too late for a snapshot."""
        self.trained = self._copy()

    def note_scored(self) -> None:
        """Call it during the evaluation."""
        self.scored = self._copy()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        self._is_reporting = True
        try:
            yield
        finally:
            self._is_reporting, self.scored = False, {}

    def restore_again(self) -> None:
        """Call it once the trainer's other callbacks have run."""
        restored, self.restored = self.restored, {}
        self._exchange(restored)

    def _save(self, original: Callable[[str], None], path: str) -> None:
        scored = self.scored if self._is_reporting else {}
        replaced = self._exchange(scored)
        try:
            original(path)
        finally:
            self._exchange(replaced)
        before = {**self.trained, **replaced}.items() if scored else ()
        trained = {name: one for name, one in before if not np.array_equal(one, scored[name])}
        if trained:  # a resume goes on from these
            np.savez(_trained_file(path), **trained)
        elif os.path.exists(_trained_file(path)):
            os.remove(_trained_file(path))

    def _load(self, original: Callable[[str], None], path: str) -> None:
        original(path)
        self.load_trained(path)

    def load_trained(self, path: str) -> None:
        """After a load: training goes on from the trained weights, not from those scored."""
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
        return {name: self._read(one).copy() for name, one in self._parameters().items()}

    def _exchange(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Put these in place. Return those that they have replaced, as far as they differ."""
        replaced = {}
        for name, one in self._parameters().items() if weights else ():
            now = self._read(one)
            if name in weights and not np.array_equal(weights[name], now):
                replaced[name] = now.copy()
                self._write(one, weights[name])
        return replaced


def _trained_file(path: str) -> str:
    return f"{path}.trained.npz"
