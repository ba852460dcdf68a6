"""Holds the controls, and what an adapter attaches, so that a closed tracker keeps no model."""

from __future__ import annotations

import weakref
from contextlib import ExitStack, suppress
from typing import Any, Callable, Sequence, TypeVar

from stepsignal.controls import Controls
from stepsignal.core.layer import Layer, Opener
from stepsignal.layers.protocols import TrainerState

_Controls = TypeVar("_Controls", bound=Controls)
_REMAKE = "_stepsignal_remake"


def remade_later(controls: _Controls, make: Callable[..., Controls], **objects: Any) -> _Controls:
    """Let a closed tracker drop these controls, and make others while the first object lives.

    ``make`` is then given those of the objects that are left. That serves an evaluation between
    two trainings, and a user who loads the best model afterwards.
    """
    references = {name: weakref.ref(one) for name, one in objects.items() if one is not None}

    def remake() -> Controls | None:
        alive = {name: reference() for name, reference in references.items()}
        if next(iter(alive.values())) is None:
            return None
        alive = {name: one for name, one in alive.items() if one is not None}
        return remade_later(make(**alive), make, **alive)

    vars(controls)[_REMAKE] = remake
    return controls


class Attached(Layer):
    """What an adapter gives is held strongly during a run, and weakly between runs."""

    def __init__(self, own_controls: Controls | None) -> None:
        #: The controls that the tracker was made with. They take the place of any adapter's.
        self.own_controls = own_controls
        self.set_controls(None)
        self.set_native(None)
        #: What the latest trainer adds to snapshots. It stays until the tracker's training ends,
        #: which inside ``with tracker:`` is after the trainer's.
        self.trainer_states: Sequence[TrainerState] = ()
        self._update_native: Callable[[], object] | None = None

    @property
    def controls(self) -> Controls | None:
        return self._adapters_controls() if self.own_controls is None else self.own_controls

    def set_controls(self, controls: Controls | None) -> None:
        self._adapters_controls: Callable[[], Controls | None] = _StrongReference(controls)

    @property
    def native(self) -> Any:
        """The framework's own object, such as its trainer."""
        if self._update_native is not None:
            self._update_native()
        return self._native()

    def set_native(self, native: Any) -> None:
        self._native: Callable[[], Any] = _StrongReference(native)

    def keep_native_current(self, update: Callable[[], object], undo: ExitStack) -> None:
        """Until ``undo`` is closed, call ``update`` before `native` is read. The first stays."""
        if self._update_native is None:
            self._update_native = update
            undo.callback(setattr, self, "_update_native", None)

    # Hooks

    def run_opening(self, tracker: Any, phase_name: str, opener: Opener) -> None:
        # The adapter in a new `with tracker:` block brings its own, perhaps of another model.
        is_new_block = phase_name == "train" and opener is Opener.BLOCK
        self.set_controls(None if is_new_block else self._adapters_controls())

    def training_ended(self, succeeded: bool) -> None:
        self.trainer_states = ()

    def run_closed(self, errors: list[BaseException], error: BaseException | None) -> None:
        self.trainer_states = ()
        controls = self._adapters_controls()
        self._adapters_controls = getattr(controls, _REMAKE, self._adapters_controls)
        with suppress(TypeError):  # None, for one, has no weak reference
            self._native = weakref.ref(self._native())


class _StrongReference:
    """A strong reference that is read by calling it, as a weak one is."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value
