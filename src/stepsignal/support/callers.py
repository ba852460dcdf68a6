"""Finds objects and variables in the frames of the calling code."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any, Iterator


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def stack() -> Iterator[FrameType]:
    """Return the frames of the stack, from the caller's outwards."""
    here = inspect.currentframe()
    return frames_from(here and here.f_back)


def find_caller(kind: type) -> Any:
    """Return the nearest object of that kind whose method is on the stack, or None."""
    owners = (frame.f_locals.get("self") for frame in stack())
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def find_local(name: str) -> Any:
    """Return the nearest local variable of that name on the stack, or None."""
    return next((frame.f_locals[name] for frame in stack() if name in frame.f_locals), None)
