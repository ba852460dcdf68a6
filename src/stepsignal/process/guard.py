"""What stands for one tracker, and for its open run, in the signal handling of shutdown.py."""

from __future__ import annotations

import signal
import threading
import weakref
from typing import Any, Callable, NamedTuple

from stepsignal.process.handlers import checked_signals
from stepsignal.support import checks

#: The guards of all trackers, open or not, since a trainer may fork its loader's workers before the
#: run opens.
ALL_GUARDS: weakref.WeakSet[Guard] = weakref.WeakSet()


class Terminated(BaseException):
    """The error that ``__exit__`` gets when a signal, or the interpreter's exit, closes a run."""


class Guard:
    """One tracker's settings for signals, and the lock that keeps other threads out of its run."""

    def __init__(self, handle_signals: Any, grace_seconds: float | None, acts_at_end: bool) -> None:
        self.signals = checked_signals(handle_signals)
        self.grace_seconds = grace_seconds
        if grace_seconds is not None:
            checks.non_negative_number("grace_seconds", grace_seconds)
        #: Whether a trigger such as `AtEnd` must get its turn before a signal takes effect.
        self.acts_at_end = acts_at_end
        #: Signals that an adapter needs at a safe point, even if the run has nothing to save.
        self.adapter_signals: tuple[signal.Signals, ...] = ()
        #: Held by the thread that delivers the run's rows, saves it for a signal, or closes it.
        self.lock = threading.RLock()
        #: Whether the tracker is training. Only then does a signal wait for its safe point.
        self.trains = False
        ALL_GUARDS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.signals, self.grace_seconds, self.acts_at_end)

    @property
    def awaited_signals(self) -> tuple[signal.Signals, ...]:
        """The signals that wait for a safe point while this tracker trains."""
        return (*self.adapter_signals, *(self.signals if self.acts_at_end else ()))


class RunHandle(NamedTuple):
    """The functions that act on an open run from outside its loop. layers/forced.py gives them."""

    #: Given the cause, delivers the pending rows to the sinks, and closes the run without a save.
    close: Callable[[str], None]
    #: Delivers the pending rows to the sinks, and leaves the run open.
    deliver: Callable[[], None]
    #: Returns a token for the call to a sink that is under way, or None if there is none.
    sink_call: Callable[[], object]
