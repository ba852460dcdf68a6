"""Takes a signal over and gives it back, without harming a handler that native code installed.

``signal.getsignal`` knows only of Python's handlers, so the others are looked up through ctypes.
"""

from __future__ import annotations

import os
import signal
import threading
from time import sleep
from types import FrameType
from typing import Any, Callable, Optional

from stepsignal.support.system import HAS_POSIX_SIGNALS

Handler = Callable[[int, Optional[FrameType]], object]

_NOT_CATCHABLE = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_NOT_ENDING = ("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH", "SIGTSTP", "SIGTTIN", "SIGTTOU")
_SIGACTION_BYTES = 512  # more than the struct takes on any system


def checked_signals(given: Any) -> tuple[signal.Signals, ...]:
    """What ``handle_signals`` asks for."""
    if not isinstance(given, signal.Signals) and given in (None, False, True):
        return (signal.SIGTERM,) if given else ()
    many: Any = given if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
    return tuple(dict.fromkeys(map(_checked_signal, many)))


def _checked_signal(given: Any) -> signal.Signals:
    if isinstance(given, bool) or not isinstance(given, int):
        raise TypeError(f"handle_signals takes signals such as signal.SIGTERM, got {given!r}")
    try:
        number = signal.Signals(given)
    except ValueError:
        raise ValueError(f"handle_signals holds {given}, which is no known signal") from None
    if number.name in _NOT_CATCHABLE:
        raise ValueError(f"{number.name} cannot be caught; take it out of handle_signals")
    if number.name in _NOT_ENDING:
        raise ValueError(f"{number.name} does not end a process; take it out of handle_signals")
    return number


def is_signal_name(text: str | None) -> bool:
    return text in signal.Signals.__members__


def can_handle_signals() -> bool:
    return HAS_POSIX_SIGNALS and is_main_thread()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Takeover:
    """Our handler in the place of the default action, or of another Python handler."""

    def __init__(self, number: int, handler: Handler, previous: Any) -> None:
        self.number = number
        self.previous = previous
        self._handler = handler
        self._address = _address(number)

    @classmethod
    def of(cls, number: int, handler: Handler) -> Takeover | None:
        """None if native code handles the signal."""
        before, previous = _address(number), signal.getsignal(number)
        if previous is None or (before and not callable(previous)):
            return None
        put_back = _keep_action(number)
        signal.signal(number, handler)
        if before in (0, _address(number)):  # Python has one C function for all its handlers
            return cls(number, handler, previous)
        signal.signal(number, previous)
        put_back()
        return None

    @property
    def is_in_place(self) -> bool:
        return self._is_known_to_python() and _address(self.number) == self._address

    def give_back(self) -> None:
        if not self._is_known_to_python():
            return
        replaced, put_back = not self.is_in_place, _keep_action(self.number)
        signal.signal(self.number, self.previous)
        if replaced:
            put_back()

    def _is_known_to_python(self) -> bool:
        return bool(signal.getsignal(self.number) == self._handler)


def _address(number: int) -> int:
    """Of the C function that handles the signal; 0 for the default action."""
    import ctypes

    lookup = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return int(lookup(number))


def _keep_action(number: int) -> Callable[[], object]:
    """Return the function that puts the signal's present action back."""
    import ctypes

    if not HAS_POSIX_SIGNALS:
        handler = ctypes.c_void_p(_address(number))
        return lambda: ctypes.pythonapi.PyOS_setsig(int(number), handler)
    sigaction, kept = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(int(number), None, kept)
    return lambda: sigaction(int(number), kept, None)


def restore_default_action(number: int) -> None:
    import ctypes  # signal.signal refuses to work outside the main thread

    ctypes.pythonapi.PyOS_setsig(int(number), ctypes.c_void_p(0))


def die_of(number: int) -> None:
    restore_default_action(number)
    os.kill(os.getpid(), number)
    sleep(1)
    os._exit(128 + number)  # a container's first process ignores the default action
