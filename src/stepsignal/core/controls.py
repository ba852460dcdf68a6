"""How actions reach the model and its optimizer."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from stepsignal.support import checks

OPERATIONS = ("scale", "save", "load", "load_weights")


class Controls:
    """Subclass this, or pass functions. Only what your actions use is needed."""

    def __init__(
        self,
        *,
        scale: Callable[[str, float], object] | None = None,
        save: Callable[[str], object] | None = None,
        load: Callable[[str], object] | None = None,
        load_weights: Callable[[str], object] | None = None,
    ) -> None:
        for name, function in zip(OPERATIONS, (scale, save, load, load_weights)):
            if function is not None:
                checks.function(name, function)
                setattr(self, name, function)

    def scale(self, name: str, factor: float) -> None:
        """Multiply an optimizer setting. A factor of 1 checks the name when training begins."""
        raise NotImplementedError(self.why_unable("scale"))

    def save(self, path: str) -> None:
        """Write model and optimizer: to a file or folder at ``path``, or to files beside it."""
        raise NotImplementedError(self.why_unable("save"))

    def load(self, path: str) -> None:
        """Take back everything that `save` wrote."""
        raise NotImplementedError(self.why_unable("load"))

    def load_weights(self, path: str) -> None:
        """Take back the model alone."""
        raise NotImplementedError(self.why_unable("load_weights"))

    def why_unable(self, operation: str) -> str | None:
        """Why one of the four methods above cannot work, if it cannot."""
        is_there = checks.overrides(self, Controls, operation)
        return None if is_there else f"the controls have no {operation}"

    def snapshot_file_name(self) -> str:
        """The last part of the path that `save` is given."""
        return "model"

    def find_non_finite(self) -> Mapping[str, float]:
        """By name, the weights and optimizer state that hold a NaN or an infinity, and which."""
        return {}

    def learning_rates(self) -> Sequence[float]:
        """Before any schedule, so that a resume can tell if the script has changed them."""
        return ()

    def rank_state(self) -> bytes | None:
        """In a group, what a rank other than 0 has for itself, such as its random state."""
        return None

    def load_rank_state(self, state: bytes) -> None:
        """After `load`, take back what this rank's `rank_state` gave."""

    def keeps_position(self, data: Any) -> bool:
        """Whether `load` puts this data where it was, so that none of it is to be passed over."""
        return False

    def before_epoch(self, skipping: bool) -> None:
        """The loop's own code may now draw an order; ``skipping`` if that of a resumed pass."""

    def before_pass(self, skipping: bool) -> None:
        """A pass over the data begins; ``skipping`` if with items that were trained on before."""

    def after_skipping(self) -> None:
        """The loop has passed over those items."""


_METHODS = [name for name in vars(Controls) if not name.startswith("_")]


def as_controls(given: Any) -> Controls | None:
    """Any object with some of the methods will do."""
    if given is None or isinstance(given, Controls):
        return given
    if isinstance(given, type) or not any(hasattr(given, name) for name in OPERATIONS):
        raise TypeError(f"controls must be an instance of stepsignal.Controls, got {given!r}")
    controls = Controls()
    for name in _METHODS:
        method = getattr(given, name, None)
        if method is not None:
            checks.function(name, method)
            setattr(controls, name, method)
    return controls
