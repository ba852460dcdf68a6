"""Patches a trainer's objects, to see the events that it does not show its callbacks."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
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
