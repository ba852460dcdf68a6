"""Holds a Ctrl-C back until the rows that are on their way have arrived."""

from __future__ import annotations

import functools
import signal
import sys
import threading
from types import FrameType
from typing import Any, Callable, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., None])

_held_back = threading.local()


def uninterrupted(function: _Function) -> _Function:
    """The first Ctrl-C during ``function`` is raised when it returns; a second one at once."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        try:
            _shield(function, arguments, keywords)
        finally:
            if vars(_held_back) and not _is_shielded(sys._getframe()):
                vars(_held_back).clear()
                raise KeyboardInterrupt

    return cast(_Function, wrapper)


def _shield(function: Callable[..., None], arguments: Any, keywords: Any) -> None:
    """This frame is the mark. A counter could be interrupted between a change and its undoing."""
    function(*arguments, **keywords)


def _is_shielded(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code is not _shield.__code__:
        frame = frame.f_back
    return frame is not None


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    if vars(_held_back) or not _is_shielded(frame):
        vars(_held_back).clear()
        raise KeyboardInterrupt
    _held_back.interrupt = True


def install() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _on_interrupt)


def uninstall() -> None:
    if signal.getsignal(signal.SIGINT) is _on_interrupt:
        signal.signal(signal.SIGINT, signal.default_int_handler)
