"""Saves and restores the state of Keras's own callbacks, as far as a snapshot depends on it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Sequence

from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library

_MONITORS = ("EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau")
_COUNTERS = ("wait", "cooldown_counter", "best_epoch")


class Neighbours:
    """The other callbacks of a ``fit``. A *swapper* is a ``SwapEMAWeights`` callback."""

    def __init__(self, library: Library, callbacks: Sequence[Any]) -> None:
        self._library, self._callbacks = library, callbacks
        self._swappers = self.named("SwapEMAWeights")
        for swapper in self._swappers:
            internals.check_swapper(library, swapper)
        #: Loaded state waits here, because the callbacks reset themselves when training begins.
        self._loaded: tuple[dict[str, Any], dict[str, Any]] | None = None

    def named(self, name: str) -> list[Any]:
        """Return the callbacks that are instances of ``keras.callbacks.<name>``."""
        kind = getattr(self._library.keras.callbacks, name, ())
        return [callback for callback in self._callbacks if isinstance(callback, kind)]

    @property
    def is_swapped(self) -> bool:
        """True while the model holds the averaged weights, and the optimizer the trained ones."""
        return any(map(internals.is_swapped, self._swappers))

    def match_swap_state(self, were_swapped: bool) -> None:
        """Swap the loaded weights and averages, if the swapper expects them the other way round."""
        if self._swappers and were_swapped != self.is_swapped:
            internals.swap(self._swappers[0])

    def keep_restored_weights(self) -> None:
        """Make restored weights the trained ones too, so that swapping back does not undo them."""
        if self.is_swapped:
            internals.start_average_again(self._swappers[0])

    def _monitors(self) -> dict[str, Any]:
        """Return the callbacks that watch a score, by their keys in a snapshot."""
        return {
            f"{name} {number} {callback.monitor}": callback
            for name in _MONITORS
            for number, callback in enumerate(self.named(name))
        }

    def save(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the callbacks' best scores and counters, and the best weights that they keep."""
        if self._loaded is not None:
            return self._loaded
        states, arrays = {}, {}
        for number, (key, callback) in enumerate(self._monitors().items()):
            best = getattr(callback, "best", None)
            kept = getattr(callback, "best_weights", None) or ()
            weights = {f"kept.{number}.{index}": array for index, array in enumerate(kept)}
            states[key] = {
                "best": best if best is None else float(best),
                "counters": {
                    name: getattr(callback, name) for name in _COUNTERS if hasattr(callback, name)
                },
                "weights": list(weights),
            }
            arrays.update(weights)
        return states, arrays

    def load(self, states: dict[str, Any], arrays: dict[str, Any]) -> None:
        names = [name for state in states.values() for name in state["weights"]]
        self._loaded = states, {name: arrays[name] for name in names}

    def apply_loaded(self, undo: ExitStack) -> None:
        """Give the callbacks their loaded state. Call it after their ``on_train_begin``."""
        states, arrays = self._loaded or ({}, {})
        self._loaded = None
        for key, callback in self._monitors().items():
            if key in states:
                internals.set_best(undo, callback, states[key]["best"])
                vars(callback).update(states[key]["counters"])
                if states[key]["weights"]:
                    callback.best_weights = [arrays[name] for name in states[key]["weights"]]
