"""Takes a signal over, passes it on to the handler that was there before, and gives it back.

``signal.getsignal`` knows only of Python's handlers. Those that native code installs, as JAX and
TensorFlow do, are looked up through ctypes.
"""

from __future__ import annotations

import os
import signal
import threading
from functools import lru_cache
from time import sleep
from types import FrameType
from typing import Any, Callable, Optional

from stepsignal.support.system import HAS_POSIX_SIGNALS

#: Our handlers are given the `Takeover` of the signal, in place of its number.
Handler = Callable[["Takeover", Optional[FrameType]], object]

_NOT_CATCHABLE = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")
_NOT_ENDING = ("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH", "SIGTSTP", "SIGTTIN", "SIGTTOU")
_SIGACTION_BYTES = 512  # more than the struct takes on any system


def checked_signals(given: Any) -> tuple[signal.Signals, ...]:
    """Return the signals that the argument ``handle_signals`` asks for, without duplicates."""
    if not isinstance(given, signal.Signals) and given in (None, False, True):
        return (signal.SIGTERM, signal.SIGINT) if given else ()
    items: Any = given if hasattr(given, "__iter__") and not isinstance(given, str) else [given]
    return tuple(dict.fromkeys(map(_checked_signal, items)))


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


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Takeover:
    """Our handler for one signal, together with the handler that it has replaced.

    Making one installs it, which only the main thread may do. Python then calls ``handler`` in the
    main thread when the signal arrives. `pass_on` lets the signal do what it would have done
    without us, and `give_back` uninstalls the takeover.

    ``announce`` is called with the signal's number just before it is passed on to a previous Python
    handler.
    """

    def __init__(
        self,
        number: signal.Signals,
        handler: Handler,
        announce: Callable[[int], object] = lambda number: None,
    ) -> None:
        self.number = number
        self.previous: Any = signal.getsignal(number)
        self._handler, self._announce = handler, announce
        self._restore_action = _save_action(number)
        address_before = _address_of_handler()(number)
        signal.signal(number, self)
        # Python has one C function for all its handlers, so any other address is native code's.
        self._address = _address_of_handler()(number)
        #: Whether the previous handler was installed by native code.
        self.was_native = address_before not in (0, self._address)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_known_to_python():
            self._handler(self, frame)
        elif callable(self.previous):
            # A later handler has called this one as the next in its chain.
            self.previous(number, frame)

    @property
    def kills(self) -> bool:
        """Whether the signal had no handler before, so that passing it on ends the process."""
        return not (self.was_native or callable(self.previous))

    @property
    def is_in_place(self) -> bool:
        """Whether this is still the signal's handler, for both Python and the operating system."""
        return self._is_known_to_python() and _address_of_handler()(self.number) == self._address

    def pass_on(self, frame: FrameType | None) -> None:
        """Let the signal have the effect that it would have had without the takeover.

        Any thread may call this if the signal `kills`. Otherwise only the main thread may.
        """
        if self.kills:
            die_of(self.number)
        elif not self.was_native:
            self._announce(self.number)
            self.previous(self.number, frame)
        else:  # a native handler is reached by putting it back and sending the signal again
            self.give_back()
            try:
                _raise_natively(self.number)
            finally:
                signal.signal(self.number, self)

    def give_back(self) -> None:
        """Put the previous handler back, unless other code has replaced ours since."""
        if not self._is_known_to_python():
            return
        restore_action = self._restore_action if self.is_in_place else _save_action(self.number)
        signal.signal(self.number, self.previous or signal.SIG_DFL)
        restore_action()

    def _is_known_to_python(self) -> bool:
        return signal.getsignal(self.number) is self


@lru_cache(maxsize=None)
def _address_of_handler() -> Callable[[int], int]:
    """Return the function that gives the address of a signal's C handler, or 0 for the default."""
    import ctypes

    return ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


def _raise_natively(number: int) -> None:
    """Send the signal to the calling thread, so that its C handler runs before this returns."""
    if HAS_POSIX_SIGNALS:
        signal.pthread_kill(threading.get_ident(), number)
    else:
        signal.raise_signal(number)


def _save_action(number: int) -> Callable[[], object]:
    """Save the signal's C handler and its flags, and return a function that restores them."""
    import ctypes

    if not HAS_POSIX_SIGNALS:
        handler = ctypes.c_void_p(_address_of_handler()(number))
        return lambda: ctypes.pythonapi.PyOS_setsig(int(number), handler)
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(int(number), None, saved)
    return lambda: sigaction(int(number), saved, None)


def die_of(number: int) -> None:
    """End the process by a signal's default action. Any thread may call this."""
    import ctypes  # signal.signal refuses to work outside the main thread

    ctypes.pythonapi.PyOS_setsig(int(number), ctypes.c_void_p(0))
    os.kill(os.getpid(), number)
    sleep(1)
    os._exit(128 + number)  # a container's first process ignores the default action
