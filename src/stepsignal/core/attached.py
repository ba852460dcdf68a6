"""Holds what an adapter gives a tracker, so that a closed tracker keeps no model alive."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any, Callable, TypeVar

from stepsignal.core.controls import Controls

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


class Attached:
    """An adapter's controls, and its framework's own object. Each is read by calling it."""

    def __init__(self) -> None:
        self.set_controls(None)
        self.set_native(None)

    def set_controls(self, controls: Controls | None) -> None:
        self.controls: Callable[[], Controls | None] = _Held(controls)

    def set_native(self, native: Any) -> None:
        self.native: Callable[[], Any] = _Held(native)

    def open_run(self) -> None:
        self.set_controls(self.controls())

    def close_run(self) -> None:
        controls = self.controls()
        self.controls = getattr(controls, _REMAKE, self.controls)
        with suppress(TypeError):  # None, for one, has no weak reference
            self.native = weakref.ref(self.native())


class _Held:
    """A strong reference that is read like a weak one."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __call__(self) -> Any:
        return self._value
