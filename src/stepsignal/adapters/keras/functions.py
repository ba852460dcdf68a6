"""Stands in for a model's compiled functions, so that each of their calls is recorded."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.taps import JaxTap, Tap, TorchTap
from stepsignal.adapters.private import warn_of_lack
from stepsignal.layers.attached import Attached
from stepsignal.layers.ranks import Ranks

_PHASES = {"train": ("train",), "test": ("eval", "test"), "predict": ("predict",)}


class TappedFunctions:
    """The functions that one callback has replaced. Their *kind* is a key of `_PHASES`."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._tracker = adapter, adapter.tracker
        #: The stand-in for each function and what undoes it, by the model's id and the kind.
        self._taps: dict[tuple[int, str], tuple[Any, ExitStack]] = {}
        self._has_warned = False

    def tap(self, model: Any, kind: str, run: Callable[..., Any]) -> bool:
        """Have the function's calls go to ``run(tap, *args)``, and return whether they do.

        Another callback may make a new function at any time, which then has to be tapped too.
        """
        key, name = (id(model), kind), internals.FUNCTIONS[kind]
        if key in self._taps and getattr(model, name) is self._taps[key][0]:
            return True
        library, undo = Library(model), ExitStack()
        lack = internals.lack(library, internals.needs_of_tap(library, model, kind))
        if lack is not None:
            warn_of_lack(self._tracker, lack, "only the batches of training are recorded")
            return False
        self._untap(model, kind)
        self._adapter.undo.callback(self._untap, model, kind)
        sync = partial(library.synced, model)
        Attached.of(self._tracker).keep_native_current(sync, self._adapter.undo)
        tap = getattr(model, name)  # a prediction has no loss, so its own function will do
        if kind != "predict":
            tap = self._tap_for(library, model, kind)(library, model, kind, undo)
        wrap(undo, model, name, partial(self._call, _PHASES[kind], partial(run, tap)))
        self._taps[key] = getattr(model, name), undo
        return True

    def check_training(self, library: Library, model: Any) -> None:
        """Raise if the model's training cannot be recorded."""
        self._tap_for(library, model, "train")
        lack = internals.lack(library, internals.needs_of_tap(library, model, "train"))
        if lack is not None:
            raise RuntimeError(lack)

    def _tap_for(self, library: Library, model: Any, kind: str) -> type[Tap]:
        if library.backend != "tensorflow":
            return {"torch": TorchTap, "jax": JaxTap}[library.backend]
        from stepsignal.adapters.keras.tensorflow_tap import tap_for

        return tap_for(library, model, kind == "train" and Ranks.of(self._tracker).is_together)

    def _untap(self, model: Any, kind: str) -> None:
        """Put the model's own function back, unless another callback has made a newer one."""
        if (id(model), kind) in self._taps:
            ours, undo = self._taps.pop((id(model), kind))
            current = getattr(model, internals.FUNCTIONS[kind])
            undo.close()
            if current is not ours:
                setattr(model, internals.FUNCTIONS[kind], current)

    def _call(self, phases: Any, run: Callable[..., Any], original: Any, *args: Any) -> Any:
        if self._tracker.phase not in phases:  # another callback is running its own evaluation
            return original(*args)
        try:
            return run(*args)
        except BaseException as error:
            # Keras tells its callbacks nothing of an error, and itself handles the data's end.
            if not isinstance(error, StopIteration) and type(error).__name__ != "OutOfRangeError":
                self._adapter.end_phases(error)
            raise

    def values_of(self, logs: dict[str, Any], losses: Any) -> dict[str, Any]:
        """Return the losses by name, or if they are unknown, Keras's logs as ``logged/...``."""
        if losses is not None:
            return {"loss": losses}
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "this model's step does not update a Mean metric named 'loss', so its own loss "
                "is unknown; its logs, which may be running means, are recorded as 'logged/...'",
                stacklevel=2,
            )
        return self._adapter.recordable({f"logged/{name}": logs[name] for name in logs})
