"""Holds a Ctrl-C back while rows are being delivered, so that none of them is lost."""

from __future__ import annotations

import functools
import threading
from types import FrameType
from typing import Any, Callable, Iterator, TypeVar, cast

from stepsignal.process.handlers import Takeover
from stepsignal.support.callers import frames_from, stack

_Function = TypeVar("_Function", bound=Callable[..., None])

#: Its one attribute, ``ctrl_c``, is the `Takeover` of SIGINT. It exists only while a Ctrl-C waits.
_held_back = threading.local()


def uninterrupted(function: _Function) -> _Function:
    """Make the first Ctrl-C during ``function`` wait until it returns. A second acts at once."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        try:
            _shield(function, arguments, keywords)
        finally:
            if vars(_held_back) and not _is_shielded(stack()):
                vars(_held_back).pop("ctrl_c").pass_on(next(stack()))

    return cast(_Function, wrapper)


def _shield(function: Callable[..., None], arguments: Any, keywords: Any) -> None:
    """Call the function. While this frame is on the stack, a Ctrl-C is held back.

    A counter would not do, since a Ctrl-C could come between its increment and its decrement.
    """
    function(*arguments, **keywords)


def _is_shielded(frames: Iterator[FrameType]) -> bool:
    return any(frame.f_code is _shield.__code__ for frame in frames)


def on_ctrl_c(takeover: Takeover, frame: FrameType | None) -> None:
    """Pass a Ctrl-C on, or hold it back if it is the first during an `uninterrupted` function."""
    if vars(_held_back) or not _is_shielded(frames_from(frame)):
        vars(_held_back).clear()
        takeover.pass_on(frame)
    else:
        _held_back.ctrl_c = takeover
