"""Patches a trainer's objects, to see the events that it does not show its callbacks."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any, Callable


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of this one object, which may be a class, until ``undo`` closes."""
    own = vars(owner)
    if isinstance(owner, type):  # its `vars` cannot be written to
        restore = partial(setattr, owner, name, own[name]) if name in own else None
        setattr(owner, name, value)
        undo.callback(restore or partial(delattr, owner, name))
        return
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send the calls of a method to ``wrapper``, with the original as its first argument."""
    replace(undo, owner, name, partial(wrapper, getattr(owner, name)))


def wrap_controls(undo: ExitStack, controls: Any, **wrappers: Callable[..., Any]) -> None:
    """Wrap each named operation as `wrap` does, if the controls are able to perform it."""
    for name, wrapper in wrappers.items():
        if controls.why_unable(name) is None:
            wrap(undo, controls, name, wrapper)


def add_to_snapshots(undo: ExitStack, controls: Any, **followers: Callable[[str], object]) -> None:
    """After ``save``, ``load`` or ``roll_back``, call the function of that name with the path."""
    running: list[str] = []

    def follow(name: str, original: Callable[[str], None], path: str) -> None:
        running.append(name)
        try:
            original(path)
        finally:
            running.pop()
        # By default `roll_back` calls `load`, and that inner call must not count as a resume.
        if name in followers and not running:
            followers[name](path)

    names = ("save", "load", "roll_back")
    wrap_controls(undo, controls, **{name: partial(follow, name) for name in names})


def unsupported(framework: ModuleType, tested: str, what: str) -> RuntimeError:
    return RuntimeError(
        f"stepsignal relies on {what}, which {framework.__name__} {framework.__version__} lacks; "
        f"it is tested with {tested}"
    )
