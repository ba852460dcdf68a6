"""Closes the open runs when the process is told to end, or ends by itself.

Each run that trains closes at its own safe point. The signal has its usual effect after the last
of them, or once the grace is over, when the watcher thread closes those that are left.
"""

from __future__ import annotations

import atexit
import math
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import ExitStack, contextmanager
from time import monotonic, sleep
from typing import Any, Callable, Iterator

from stepsignal.process.handlers import (
    Takeover,
    can_handle_signals,
    checked_signals,
    die_of,
    is_main_thread,
)
from stepsignal.process.interrupts import take_over_ctrl_c
from stepsignal.process.listener import Listener
from stepsignal.support import checks
from stepsignal.support.errors import logger

#: How long a close after the grace may take, apart from its saves.
FORCED_CLOSE_SECONDS = 20.0
_TICK_SECONDS = 0.05


class Terminated(BaseException):
    """What ``__exit__`` is told when a run is closed from outside, in the middle of a step."""


class Guard:
    """One tracker's wishes about signals, and the lock that a close from outside takes."""

    def __init__(self, handle_signals: Any, grace_seconds: float) -> None:
        self.signals = checked_signals(handle_signals)
        self.is_listed = isinstance(handle_signals, (Iterable, signal.Signals))
        self.grace_seconds = checks.non_negative_number("grace_seconds", grace_seconds)
        self.lock = threading.RLock()
        self.trains = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.signals if self.is_listed else bool(self.signals), self.grace_seconds)

    def wait(self) -> None:
        """Hold the loop up while another thread closes the run."""
        with self.lock:
            pass


#: Closes a run. It is given the cause, and whether the loop is at a safe point.
Close = Callable[[str, bool], None]


class _Shutdown:
    def __init__(self) -> None:
        self.requested = False  # read at every step
        self._runs: dict[Guard, Close] = {}
        self._listener: Listener | None = None
        self._ctrl_c: Takeover | None = None  # where there can be no listener
        self._closing = threading.RLock()
        self._is_closing = False
        self._saves = 0
        self._last_save = -math.inf
        self._masks: dict[int, Any] = {}

    @property
    def cause(self) -> str | None:
        """The name of the signal that waits to be obeyed."""
        return self._listener.cause.name if self.requested and self._listener else None

    def add(self, guard: Guard, close: Close) -> None:
        self._runs[guard] = close
        # Registered anew, to run before the exit hooks of libraries that the run has loaded.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        if guard.signals and can_handle_signals():
            self._listener = self._listener or Listener(self._on_signal, self._enforce)
            for number in guard.signals:
                self._listener.listen_to(number, over_python_handlers=guard.is_listed)
        elif guard.signals and is_main_thread():
            self._ctrl_c = self._ctrl_c or take_over_ctrl_c()

    def remove(self, guard: Guard) -> None:
        was_open = self._runs.pop(guard, None) is not None
        if self._is_closing:
            return
        # A loop that outlived its run must not be followed by what comes after training.
        if self.requested and not (was_open and self._any_trains()):
            self._finish()
        elif is_main_thread() and not any(other.signals for other in self._runs):
            self._stop_listening()

    def obey(self, guard: Guard) -> None:
        """That run is at a safe point. This returns only while others still need theirs."""
        if self.requested and guard in self._runs and not self._is_closing:
            if guard.trains:
                with guard.lock, self._closing_runs():
                    self._close(guard, str(self.cause), True)
            if not self._any_trains():
                self._finish()

    def take_on(self, cause: str) -> None:
        """Another rank has got this signal, so this one must not go on as after a whole run."""
        if not self.requested:
            signal.pthread_kill(threading.get_ident(), signal.Signals[cause])

    def close_early(self) -> None:
        """A run has failed while the signal waited, so no safe point will come."""
        if not self._is_closing:
            self._finish()

    def mind_workers(self) -> None:
        if self._listener is not None and can_handle_signals():
            self._listener.mind_workers()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """No time limit cuts this block off, and each starts afresh after it."""
        self._saves += 1
        try:
            yield
        finally:
            self._last_save = monotonic()
            self._saves -= 1

    def _any_trains(self) -> bool:
        return any(guard.trains for guard in list(self._runs))

    def _on_signal(self) -> None:
        self.requested = True
        if not (self._is_closing or any(guard.signals for guard in self._runs)):
            self._finish()  # they have closed in another thread, which cannot remove a handler

    def _enforce(self, listener: Listener) -> None:
        """In the watcher thread."""
        guards = [guard for guard in list(self._runs) if guard.signals]
        guards = [guard for guard in guards if guard.trains] or guards
        grace = max((guard.grace_seconds for guard in guards), default=0)
        self._wait(grace, listener)
        while self._is_closing and self._listener is listener:
            self._wait(grace + _TICK_SECONDS, listener)  # at a safe point, it may take its time
        if self._listener is not listener:
            return
        self.requested = True
        threading.Thread(target=self._give_up, args=(listener,), daemon=True).start()
        with ExitStack() as held:
            for guard in list(self._runs):
                held.enter_context(guard.lock)
            sleep(_TICK_SECONDS)  # for the loop to finish a `record`, and reach one of the locks
            self._finish()

    def _give_up(self, listener: Listener) -> None:
        self._wait(FORCED_CLOSE_SECONDS, listener)
        if self._listener is listener:
            die_of(listener.cause)

    def _wait(self, seconds: float, listener: Listener) -> None:
        began = monotonic()
        while self._listener is listener and (
            self._saves or monotonic() < max(began, self._last_save) + seconds
        ):
            sleep(_TICK_SECONDS)

    @contextmanager
    def _closing_runs(self) -> Iterator[None]:
        with self._closing:
            self._is_closing = True
            try:
                yield
            finally:
                self._is_closing = False

    def _finish(self) -> None:
        """Close what is left, and let the signal have its effect."""
        with self._closing_runs():
            listener = self._listener
            if listener is None or not self.requested:
                return
            self._close_all(listener.cause.name)
            effect = listener.usual_effect()
            if can_handle_signals():
                self._stop_listening()
        effect()

    def _close_all(self, cause: str) -> None:
        for guard in reversed(list(self._runs)):
            self._close(guard, cause, False)

    def _close(self, guard: Guard, cause: str, at_safe_point: bool) -> None:
        try:
            self._runs.get(guard, lambda *_: None)(cause, at_safe_point)
        except Exception:
            logger.exception("could not close a run on %s", cause)
        self._runs.pop(guard, None)

    def _at_exit(self) -> None:
        self._close_all("interpreter exit")

    def _stop_listening(self) -> None:
        listener, self._listener, self.requested = self._listener, None, False
        if listener is not None:
            listener.close()
        ctrl_c, self._ctrl_c = self._ctrl_c, None
        if ctrl_c is not None:
            ctrl_c.give_back()

    # A forked worker must neither close its parent's runs nor wake its parent's watcher.
    # The signals are held back across the fork, until the child has let go of both.

    def before_fork(self) -> None:
        if self._listener is not None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._listener.signals)
            self._masks[threading.get_ident()] = mask

    def after_fork(self) -> None:
        mask = self._masks.pop(threading.get_ident(), None)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        self._runs, self._closing, self._is_closing, self._saves = {}, threading.RLock(), False, 0
        self._stop_listening()
        self.after_fork()


SHUTDOWN = _Shutdown()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=SHUTDOWN.before_fork,
        after_in_parent=SHUTDOWN.after_fork,
        after_in_child=SHUTDOWN.after_fork_in_child,
    )
