"""Keras's own callbacks beside ours, as far as a snapshot depends on them."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Sequence

from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library

_MONITORS = ("EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau")
_COUNTERS = ("wait", "cooldown_counter", "best_epoch")


class Neighbours:
    def __init__(self, library: Library, callbacks: Sequence[Any]) -> None:
        self._library, self._callbacks = library, callbacks
        self._swappers = self.named("SwapEMAWeights")
        for one in self._swappers:
            internals.check_swapper(library, one)
        #: What was loaded waits, because they start afresh when training begins.
        self._loaded: tuple[dict[str, Any], dict[str, Any]] | None = None

    def named(self, name: str) -> list[Any]:
        kind = getattr(self._library.keras.callbacks, name, ())
        return [one for one in self._callbacks if isinstance(one, kind)]

    @property
    def is_swapped(self) -> bool:
        """Whether the model holds the average, and the optimizer the trained weights."""
        return any(map(internals.is_swapped, self._swappers))

    def take_back_trained_weights(self, were_swapped: bool) -> None:
        """After a load, so that the weights are where the callback believes them to be."""
        if self._swappers and were_swapped != self.is_swapped:
            internals.swap(self._swappers[0])

    def keep_restored_weights(self) -> None:
        """Or else swapping back would undo the restoring."""
        if self.is_swapped:
            internals.start_average_again(self._swappers[0])

    def _monitors(self) -> dict[str, Any]:
        return {
            f"{name} {number} {one.monitor}": one
            for name in _MONITORS
            for number, one in enumerate(self.named(name))
        }

    def save(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Their best scores and patience, and the arrays of the weights that they keep."""
        if self._loaded is not None:
            return self._loaded
        states, arrays = {}, {}
        for number, (key, one) in enumerate(self._monitors().items()):
            best = getattr(one, "best", None)
            kept = getattr(one, "best_weights", None) or ()
            weights = {f"kept.{number}.{place}": array for place, array in enumerate(kept)}
            states[key] = {
                "best": best if best is None else float(best),
                "counters": {name: getattr(one, name) for name in _COUNTERS if hasattr(one, name)},
                "weights": list(weights),
            }
            arrays.update(weights)
        return states, arrays

    def load(self, states: dict[str, Any], arrays: dict[str, Any]) -> None:
        names = [name for state in states.values() for name in state["weights"]]
        self._loaded = states, {name: arrays[name] for name in names}

    def take_up_loaded(self, undo: ExitStack) -> None:
        (states, arrays), self._loaded = self._loaded or ({}, {}), None
        for key, one in self._monitors().items():
            if key in states:
                internals.set_best(undo, one, states[key]["best"])
                vars(one).update(states[key]["counters"])
                if states[key]["weights"]:
                    one.best_weights = [arrays[name] for name in states[key]["weights"]]
