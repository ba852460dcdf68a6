"""How actions reach the model and its optimizer."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Mapping, Sequence

from stepsignal.support import checks
from stepsignal.support.errors import logger

_FIRST_OPERATIONS = ("scale", "save", "load", "load_weights")  # a dict has `get` too
OPERATIONS = (*_FIRST_OPERATIONS, "get", "roll_back", "gradient_norms")


class Controls:
    """Subclass this, or pass functions. Only what your actions use is needed."""

    def __init__(
        self,
        *,
        scale: Callable[[str, float], object] | None = None,
        save: Callable[[str], object] | None = None,
        load: Callable[[str], object] | None = None,
        load_weights: Callable[[str], object] | None = None,
        get: Callable[[str], Any] | None = None,
        roll_back: Callable[[str], object] | None = None,
    ) -> None:
        for name, function in zip(OPERATIONS, (scale, save, load, load_weights, get, roll_back)):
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

    def get(self, name: str) -> Any:
        """An optimizer setting: a number, or an array that is still on its device."""
        raise NotImplementedError(self.why_unable("get"))

    def roll_back(self, path: str) -> None:
        """Take back the model and the optimizer's running state. Settings and data go on.

        By default this is `load`, after which the rate is scaled back to what `get` gave before.
        """
        can_scale = self.why_unable("scale") is None
        rate = self._rate() if can_scale else None
        self.load(path)
        loaded = self._rate()
        if rate is not None and loaded:
            self.scale("lr", rate / loaded)
        elif can_scale:
            logger.warning("the rate is what `load` has left; give the controls get or roll_back")

    def _rate(self) -> float | None:
        return read_setting(self, "lr")

    def gradient_norms(
        self, optimizer: str, per_layer: bool
    ) -> tuple[Any, Mapping[str, Any]] | None:
        """Before an update, if there are gradients: their norm, and if asked for each layer's."""
        raise NotImplementedError(self.why_unable("gradient_norms"))

    def why_unable(self, operation: str) -> str | None:
        """Why one of the methods above cannot work, if it cannot."""
        if checks.overrides(self, Controls, operation):
            return None
        if operation == "roll_back":
            return self.why_unable("load")
        if operation == "gradient_norms":
            return "gradients are within reach only under PyTorch, its trainers and Chainer"
        return f"the controls have no {operation}"

    def watch_updates(self, function: Callable[[str], object]) -> Callable[[], object] | None:
        """Call ``function`` with an optimizer's name before each of its updates, if that can be.

        Return what ends it.
        """
        return None

    def device_bytes(self) -> int | None:
        """The memory that arrays take up on the model's devices, if the framework tells."""
        return None

    def snapshot_file_name(self) -> str:
        """The last part of the path that `save` is given."""
        return "model"

    def find_non_finite(self) -> Mapping[str, float] | None:
        """Return the trained weights and optimizer state that are not finite, with the value.

        None means that these controls cannot tell. The loss then decides whether a model is sound.
        """
        return None

    def has_loss_scaler(self) -> bool:
        """Whether something skips the updates that overflow, so that those need no rollback."""
        return False

    def learning_rates(self) -> Sequence[float]:
        """Return the rates before any schedule, so that a resume notices a changed script."""
        return ()

    def optimizer_settings(self) -> Mapping[str, Any]:
        """Return the settings of the optimizers and schedulers by name, as JSON-safe values.

        `Resume` compares them with those that the run began with. By default they are the
        `learning_rates`, or else what `get` gives for "lr".
        """
        rates: list[float | None] = list(self.learning_rates()) or [self._rate()]
        return named_rates([float(rate) for rate in rates if rate is not None])

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """After `load`, give some of the `optimizer_settings` other values.

        By default this scales "lr", and so it can only change all rates by the same factor.
        """
        loaded = Controls.optimizer_settings(self)
        factors = [settings.get(name, rate) / rate for name, rate in loaded.items() if rate]
        if not all(math.isclose(factor, factors[0], rel_tol=1e-6) for factor in factors):
            raise ValueError(
                "these controls can change the rates only by one factor for all; "
                "give them set_optimizer_settings"
            )
        if factors and not math.isclose(factors[0], 1):
            if self.why_unable("scale") is not None:
                raise ValueError(f"the rate cannot be changed: {self.why_unable('scale')}")
            self.scale("lr", factors[0])

    def is_sharded(self) -> bool:
        """Whether each rank has only a part, so that a group must use `save_part`."""
        return False

    def save_part(self, path: str) -> None:
        """In place of `save`: all ranks call it together, with the same path."""
        raise NotImplementedError(self.why_unable("save_part"))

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


def read_setting(controls: Controls | None, name: str) -> float | None:
    """Return a setting as a number, or None if the controls do not have it. This may wait."""
    with contextlib.suppress(LookupError, ValueError, TypeError, AttributeError):
        if controls is not None and controls.why_unable("get") is None:
            return float(controls.get(name))
    return None


def named_rates(rates: Sequence[float]) -> dict[str, float]:
    """Name one rate "lr", and several "0.lr", "1.lr" and so on."""
    return {f"{place}.lr" if rates[1:] else "lr": rate for place, rate in enumerate(rates)}


def as_controls(given: Any) -> Controls | None:
    """Any object with some of the methods will do."""
    if given is None or isinstance(given, Controls):
        return given
    if isinstance(given, type) or not any(hasattr(given, name) for name in _FIRST_OPERATIONS):
        raise TypeError(f"controls must be an instance of stepsignal.Controls, got {given!r}")
    controls = Controls()
    for name in _METHODS:
        method = getattr(given, name, None)
        if method is not None:
            checks.function(name, method)
            setattr(controls, name, method)
    return controls
