"""How actions reach the model and its optimizer."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Mapping, Sequence

from stepsignal.support import checks
from stepsignal.support.errors import logger

#: An object with any of these is taken for controls. `get` does not count, since a dict has it too.
_IDENTIFYING_OPERATIONS = ("scale", "save", "load", "load_weights")
OPERATIONS = (*_IDENTIFYING_OPERATIONS, "get", "roll_back", "gradient_norms")


class Controls:
    """The operations with which actions read, change, save and load a model and its optimizer.

    Subclass this, or pass functions. Only the operations that your actions use are needed.

    Loading must not depend on a path that was saved, because a snapshot is renamed after it is
    written. `stepsignal.testing.ControlsContract` tests your controls.
    """

    def __init__(
        self,
        *,
        scale: Callable[[str, float], object] | None = None,
        save: Callable[[str], object] | None = None,
        load: Callable[[str], object] | None = None,
        load_weights: Callable[[str], object] | None = None,
        get: Callable[[str], Any] | None = None,
        roll_back: Callable[[str], object] | None = None,
        stage: Callable[[], Callable[[str], object]] | None = None,
    ) -> None:
        given = dict(zip(OPERATIONS, (scale, save, load, load_weights, get, roll_back)))
        for name, function in {**given, "stage": stage}.items():
            if function is not None:
                checks.function(name, function)
                setattr(self, name, function)

    def scale(self, name: str, factor: float) -> None:
        """Multiply an optimizer setting. A factor of 1 checks the name when training begins."""
        raise NotImplementedError(self.why_unable("scale"))

    def save(self, path: str) -> None:
        """Write model and optimizer: to a file or folder at ``path``, or to files beside it."""
        raise NotImplementedError(self.why_unable("save"))

    def stage(self) -> Callable[[str], object]:
        """Copy what `save` would write now, and return a function that writes the copy at a path.

        That function is called on another thread, while training continues: once, or again if the
        disk was full. It has returned before this is called again, so the copies may reuse their
        memory. Without this method, the loop waits for `save`.
        """
        raise NotImplementedError(self.why_unable("stage"))

    def load(self, path: str) -> None:
        """Restore everything that `save` wrote."""
        raise NotImplementedError(self.why_unable("load"))

    def load_weights(self, path: str) -> None:
        """Restore only the model's weights from what `save` wrote."""
        raise NotImplementedError(self.why_unable("load_weights"))

    def get(self, name: str) -> Any:
        """Return an optimizer setting: a number, or an array that is still on its device."""
        raise NotImplementedError(self.why_unable("get"))

    def roll_back(self, path: str) -> None:
        """Restore the model and the optimizer's running state, but not the settings or the data.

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
        """Return the norm of an optimizer's gradients, and each layer's if ``per_layer`` is set.

        This is called before an update. Return None if there are no gradients.
        """
        raise NotImplementedError(self.why_unable("gradient_norms"))

    def why_unable(self, operation: str) -> str | None:
        """Return the reason why the method named ``operation`` cannot work, or None if it can."""
        if checks.overrides(self, Controls, operation):
            return None
        if operation == "roll_back":
            return self.why_unable("load")
        if operation == "gradient_norms":
            return "gradients are within reach only under PyTorch, its trainers and Chainer"
        return f"the controls have no {operation}"

    def watch_updates(self, function: Callable[[str], object]) -> Callable[[], object] | None:
        """Have ``function`` called with an optimizer's name before each of its updates.

        Return a function that stops the calls, or None if these controls cannot watch updates.
        """
        return None

    def device_bytes(self) -> int | None:
        """Return the memory that arrays take up on the model's devices, or None if unknown."""
        return None

    def snapshot_file_name(self) -> str:
        """Return the last part of the path that `save` is given."""
        return "model"

    def find_non_finite(self) -> Mapping[str, float] | None:
        """Return the trained weights and optimizer state that are not finite, with the value.

        None means that these controls cannot tell. The loss then decides whether a model is sound.
        """
        return None

    def has_loss_scaler(self) -> bool:
        """Return whether something skips the updates that overflow, so they need no rollback."""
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
        """Return whether each rank has only a part, so that a group must use `save_part`."""
        return False

    def save_part(self, path: str) -> None:
        """Write this rank's part, in place of `save`. All ranks call it together with one path."""
        raise NotImplementedError(self.why_unable("save_part"))

    def rank_state(self) -> bytes | None:
        """Return the state that a rank other than 0 has for itself, such as its random state."""
        return None

    def load_rank_state(self, state: bytes) -> None:
        """After `load`, restore what this rank's `rank_state` returned."""

    def keeps_position(self, data: Any) -> bool:
        """Return whether `load` restores this data's position, so that no items need skipping."""
        return False

    def before_epoch(self, skipping: bool) -> None:
        """Prepare for an epoch, in which the loop's own code may draw an order for the data.

        ``skipping`` is true if that must be the order of a pass that is being resumed.
        """

    def before_pass(self, skipping: bool) -> None:
        """Prepare for a pass over the data.

        ``skipping`` is true if the pass begins with items that were trained on before a resume.
        """

    def after_skipping(self) -> None:
        """Prepare to train, after the loop has skipped the items that were trained on before."""


_METHODS = [name for name in vars(Controls) if not name.startswith("_")]


def read_setting(controls: Controls | None, name: str) -> float | None:
    """Return a setting as a number, or None if the controls do not have it. This may wait."""
    with contextlib.suppress(LookupError, ValueError, TypeError, AttributeError):
        if controls is not None and controls.why_unable("get") is None:
            return float(controls.get(name))
    return None


def named_rates(rates: Sequence[float]) -> dict[str, float]:
    """Name one rate "lr", and several "0.lr", "1.lr" and so on."""
    if len(rates) == 1:
        return {"lr": rates[0]}
    return {f"{index}.lr": rate for index, rate in enumerate(rates)}


def as_controls(given: Any) -> Controls | None:
    """Return ``given`` as `Controls`. Any object that has some of the methods is accepted."""
    if given is None or isinstance(given, Controls):
        return given
    if isinstance(given, type) or not any(hasattr(given, name) for name in _IDENTIFYING_OPERATIONS):
        raise TypeError(f"controls must be an instance of stepsignal.Controls, got {given!r}")
    controls = Controls()
    for name in _METHODS:
        method = getattr(given, name, None)
        if method is not None and (name != "stage" or _stage_stands_for_save(given)):
            checks.function(name, method)
            setattr(controls, name, method)
    return controls


def _stage_stands_for_save(given: Any) -> bool:
    """Return False if ``stage`` is no method, or was written for a ``save`` that is overridden."""
    is_as_new = checks.depth_of(given, "stage") <= checks.depth_of(given, "save")
    return callable(given.stage) and is_as_new
