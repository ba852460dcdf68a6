"""Saves and restores the state of Keras's own callbacks, as far as a snapshot depends on it."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, Sequence

from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library, storable
from stepsignal.adapters.private import actions_needing
from stepsignal.layers.protocols import TrainerState

#: The callbacks that watch a score, each with what it counts.
_COUNTERS = {
    "EarlyStopping": "wait best_epoch stopped_epoch",
    "ModelCheckpoint": "",
    "ReduceLROnPlateau": "wait cooldown_counter",
}


class Neighbours(TrainerState):
    """The other callbacks of a ``fit``."""

    def __init__(self, library: Library, model: Any, callbacks: Sequence[Any]) -> None:
        self._library, self._model, self.listed = library, model, list(callbacks)
        #: Whether an ``EarlyStopping`` had ended the loaded fit, and is still as impatient.
        self.had_stopped = False
        self._is_branch = False
        #: Loaded state waits here, because the callbacks reset themselves when training begins.
        self._loaded: tuple[dict[str, Any], dict[str, Any]] | None = None

    def named(self, name: str) -> list[Any]:
        """Return the callbacks that are instances of ``keras.callbacks.<name>``."""
        kind = getattr(self._library.keras.callbacks, name, ())
        return [callback for callback in self.listed if isinstance(callback, kind)]

    def check_decay(self, name: str) -> None:
        is_rate = name.rpartition(".")[2] in ("lr", "learning_rate")
        if is_rate and self.named("LearningRateScheduler"):
            raise ValueError(f"LearningRateScheduler would overwrite {name!r}; use one of the two")

    @contextmanager
    def swapped_back(self, tracker: Any, epoch: int) -> Iterator[None]:
        """Have the trained weights in the model at an epoch's end, if they may be saved or loaded.

        With ``swap_on_epoch``, ``SwapEMAWeights`` would put them back only as the next one begins.
        """
        is_needed = self.named("BackupAndRestore") or actions_needing(
            tracker, "save", "load_weights"
        )
        swappers = [one for one in self.named("SwapEMAWeights") if is_needed and one.swap_on_epoch]
        for swapper in swappers:
            swapper.on_epoch_begin(epoch + 1)
        yield
        for swapper in swappers if self._model.stop_training else ():
            swapper.on_epoch_end(epoch)  # the fit ends as it would without us

    def _monitors(self) -> Iterator[tuple[str, Any, str]]:
        """Yield each callback that watches a score, after its key and before its counters."""
        for name, counters in _COUNTERS.items():
            for number, callback in enumerate(self.named(name)):
                yield f"{name} {number} {callback.monitor}", callback, counters

    def needs(self, operation: str) -> Iterator[internals.Need]:
        for _, callback, counters in self._monitors() if operation in ("save", "load") else ():
            yield callback, f"best monitor_op {counters}"
            if callback.monitor_op is None:
                yield callback, "_set_monitor_op"
            if getattr(callback, "restore_best_weights", False):
                yield callback, "best_weights"

    def save(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the callbacks' best scores and counters, and the best weights that they keep."""
        states, arrays = self._loaded or ({}, {})
        for number, (key, callback, counters) in enumerate(() if states else self._monitors()):
            own = vars(callback)  # it may not have begun, and so lack some of these
            best, kept = own.get("best"), enumerate(own.get("best_weights") or ())
            weights = {f"kept.{number}.{index}": storable(array) for index, array in kept}
            states[key] = {
                "best": best if best is None else float(best),
                "counters": {name: own[name] for name in counters.split() if name in own},
                "weights": list(weights),
            }
            arrays.update(weights)
        return states, arrays

    def load(self, states: dict[str, Any], arrays: dict[str, Any]) -> None:
        names = [name for state in states.values() for name in state["weights"]]
        self._loaded = states, {name: arrays[name] for name in names}
        for key, callback, _ in self._monitors():
            counters = states.get(key, {}).get("counters", {})
            if counters.get("stopped_epoch") and counters["wait"] >= callback.patience:
                self.had_stopped = True

    def restore(self, operation: str, path: str) -> None:
        if operation == "branch":
            self._loaded, self.had_stopped, self._is_branch = None, False, True

    def replay_schedulers(self, epochs: range) -> None:
        """In a branch, run the schedulers for the parent's epochs. A rate may follow the last."""
        for epoch in epochs if self._is_branch else ():
            for scheduler in self.named("LearningRateScheduler"):
                scheduler.on_epoch_begin(epoch)

    def apply_loaded(self, undo: ExitStack) -> None:
        """Give the callbacks their loaded state. Call it after their ``on_train_begin``."""
        (states, arrays), self._loaded = self._loaded or ({}, {}), None
        for key, callback, _ in self._monitors():
            if key in states:
                internals.set_best(undo, callback, states[key]["best"])
                vars(callback).update(states[key]["counters"])
                if states[key]["weights"]:
                    callback.best_weights = [arrays[name] for name in states[key]["weights"]]
