"""For what a trainer does not show its callbacks."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, Callable


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute on this instance alone, until ``undo`` closes."""
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = value


def wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have calls go to ``wrapper``, with the original as its first argument."""
    replace(undo, owner, name, partial(wrapper, getattr(owner, name)))


def find_caller(kind: type) -> Any:
    """The nearest object of that kind whose method is on the stack, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
