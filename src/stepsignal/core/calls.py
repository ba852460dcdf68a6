"""The calls that are made to callbacks, and the queues in which they wait their turn."""

from __future__ import annotations

from collections import deque
from typing import Any, Iterable, NamedTuple

from stepsignal.rows.window import Window

#: The owner of a call that the loop itself has asked for.
LOOP = -1


class Call(NamedTuple):
    #: The index of the callback, in running order; or `LOOP`.
    owner: int
    #: The name of the callback's method.
    stage: str
    #: The window for ``on_window``, or the row that has fired for ``on_trigger``. If it is a
    #: function, that is called in place of any method.
    argument: Any = None
    #: For a row's firing, the serial number of the newest window when the triggers read the row.
    serial: int = 0


class Delivery(NamedTuple):
    """A window for the callbacks, with the calls of ``on_trigger`` that its rows have fired."""

    #: None if there are only firings.
    window: Window | None
    firings: list[Call]


class CallQueue:
    """The calls of one stage that are still to be made."""

    __slots__ = ("calls", "current", "handed_back", "phase", "stage")

    def __init__(self, stage: str, calls: Iterable[Call], phase: str = "train") -> None:
        self.stage = stage
        self.phase = phase
        self.calls = deque(calls)
        #: Calls that come before ``calls``. All are for the callback that is running.
        self.handed_back: deque[Call] | None = None
        #: The call that is being made.
        self.current = Call(LOOP, stage)
