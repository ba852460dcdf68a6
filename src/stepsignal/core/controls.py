"""How actions reach the model and its optimizer."""

from __future__ import annotations

from typing import Any, Callable

from stepsignal.core import checks

_OPERATIONS = ("scale", "save", "load", "load_weights")


class Controls:
    """Subclass this, or pass functions. Only what your actions use is needed."""

    #: The last part of the path that `save` is given.
    _file_name = "model"
    #: Whether the loop may still change the saved objects after it has recorded a step.
    _settles_late = False

    def __init__(
        self,
        *,
        scale: Callable[[str, float], object] | None = None,
        save: Callable[[str], object] | None = None,
        load: Callable[[str], object] | None = None,
        load_weights: Callable[[str], object] | None = None,
    ) -> None:
        for name, function in zip(_OPERATIONS, (scale, save, load, load_weights)):
            if function is not None:
                checks.function(name, function)
                setattr(self, name, function)

    def scale(self, name: str, factor: float) -> None:
        """Multiply an optimizer setting. A factor of 1 checks the name when training begins."""
        raise NotImplementedError(self._lack_of("scale"))

    def save(self, path: str) -> None:
        """Write model and optimizer: to a file or folder at ``path``, or to files beside it."""
        raise NotImplementedError(self._lack_of("save"))

    def load(self, path: str) -> None:
        """Take back everything that `save` wrote."""
        raise NotImplementedError(self._lack_of("load"))

    def load_weights(self, path: str) -> None:
        """Take back the model alone."""
        raise NotImplementedError(self._lack_of("load_weights"))

    def _lack_of(self, operation: str) -> str | None:
        """Why the operation cannot be done, if it cannot."""
        method = getattr(getattr(self, operation), "__func__", None)
        return f"the controls have no {operation}" if method is vars(Controls)[operation] else None

    def _before_pass(self, skipping: bool) -> None:
        """`Tracker.steps` is about to iterate; ``skipping`` if over items trained on before."""

    def _after_skipping(self) -> None:
        """It has passed over those items."""


def as_controls(given: Any) -> Controls | None:
    if given is None or isinstance(given, Controls):
        return given
    functions = {name: getattr(given, name) for name in _OPERATIONS if hasattr(given, name)}
    if not functions or isinstance(given, type):
        raise TypeError(f"controls must be an instance of stepsignal.Controls, got {given!r}")
    return Controls(**functions)


def unknown_setting(name: str, known: Any) -> ValueError:
    return ValueError(f"the optimizer has no setting {name!r} to decay; it has {sorted(known)}")


def constant_setting(name: str, remedy: str) -> ValueError:
    return ValueError(f"{name!r} is compiled into a constant, so it cannot decay; {remedy}")
