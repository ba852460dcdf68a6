"""Holds a Ctrl-C back until the rows that are on their way have arrived."""

from __future__ import annotations

import functools
import threading
from types import FrameType
from typing import Any, Callable, Iterator, TypeVar, cast

from stepsignal.process.handlers import Takeover
from stepsignal.support.callers import frames_from, stack

_Function = TypeVar("_Function", bound=Callable[..., None])

_held_back = threading.local()


def uninterrupted(function: _Function) -> _Function:
    """The first Ctrl-C during ``function`` is raised when it returns; a second one at once."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        try:
            _shield(function, arguments, keywords)
        finally:
            if vars(_held_back) and not _is_shielded(stack()):
                vars(_held_back).pop("ctrl_c").pass_on(next(stack()))

    return cast(_Function, wrapper)


def _shield(function: Callable[..., None], arguments: Any, keywords: Any) -> None:
    """This frame is the mark. A counter could be interrupted between a change and its undoing."""
    function(*arguments, **keywords)


def _is_shielded(frames: Iterator[FrameType]) -> bool:
    return any(frame.f_code is _shield.__code__ for frame in frames)


def on_ctrl_c(takeover: Takeover, frame: FrameType | None) -> None:
    """Pass a Ctrl-C on now, or if it is the first in an `uninterrupted` function, after that."""
    if vars(_held_back) or not _is_shielded(frames_from(frame)):
        vars(_held_back).clear()
        takeover.pass_on(frame)
    else:
        _held_back.ctrl_c = takeover
