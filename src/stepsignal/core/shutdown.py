"""Closes the open runs when the process is told to end, or ends by itself.

A Python signal handler runs only when the main thread is back in Python. A watcher thread
therefore listens too, so a process that is stuck in a device call still dies of SIGTERM.
"""

from __future__ import annotations

import atexit
import os
import signal
import threading
from time import sleep
from typing import Any, Callable, NamedTuple

from stepsignal.core import interrupts
from stepsignal.core.failures import logger

#: How long a SIGTERM waits for a step boundary, and then for the forced close.
GRACE_SECONDS = 5.0
FORCED_CLOSE_SECONDS = 20.0


class Terminated(BaseException):
    """What ``__exit__`` is told when a run is closed from outside, in the middle of a step."""


class OpenRun(NamedTuple):
    close: Callable[[BaseException | None], None]
    handle_signals: bool


class _Shutdown:
    def __init__(self) -> None:
        self.requested = False  # read at every step
        self._runs: list[OpenRun] = []
        self._closing = threading.RLock()
        self._closing_began = False
        self._pipe: tuple[int, int] | None = None
        self._owns_wakeup = False
        self._masks: dict[int, Any] = {}

    def add(self, run: OpenRun) -> None:
        self._runs.append(run)
        # Registered anew, to run before the exit hooks of libraries that the run has loaded.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        if run.handle_signals and _can_handle_signals():
            self._install()

    def remove(self, run: OpenRun) -> None:
        self._runs = [other for other in self._runs if other is not run]
        if self.requested and not self._closing_began:
            self.finish(None)
        if _can_handle_signals() and not any(other.handle_signals for other in self._runs):
            self._uninstall()

    def finish(self, at_boundary: OpenRun | None) -> None:
        """Close every run and die of SIGTERM. Callbacks that record meanwhile just go on."""
        with self._closing:
            if self._closing_began:
                return
            self._closing_began = True
            try:
                self._close_all("SIGTERM", at_boundary)
            finally:
                _die()

    def _close_all(self, cause: str, at_boundary: OpenRun | None) -> None:
        for run in reversed(self._runs):
            try:
                run.close(None if run is at_boundary else Terminated(cause))
            except Exception:
                logger.exception("could not close a run on %s", cause)

    def _at_exit(self) -> None:
        self._close_all("interpreter exit", None)

    def _install(self) -> None:
        interrupts.install()
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or self._pipe is not None:
            return
        reader, writer = self._pipe = os.pipe()
        os.set_blocking(writer, False)
        previous = signal.set_wakeup_fd(writer)
        self._owns_wakeup = previous == -1
        if not self._owns_wakeup:
            signal.set_wakeup_fd(previous)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        name = "stepsignal-sigterm"
        threading.Thread(target=self._watch, args=(reader,), name=name, daemon=True).start()

    def _uninstall(self) -> None:
        interrupts.uninstall()
        if self._pipe is None:
            return
        if self._is_handler():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._owns_wakeup:
            current = signal.set_wakeup_fd(-1)
            if current != self._pipe[1]:
                signal.set_wakeup_fd(current)
        writer, self._pipe = self._pipe[1], None
        os.close(writer)  # ends the watcher

    def _is_handler(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._on_sigterm)

    def _on_sigterm(self, number: int, frame: object) -> None:
        if self._pipe is None or not any(run.handle_signals for run in self._runs):
            _die()
            return
        self.requested = True
        _restore_default_action()  # a second signal ends the process at once
        os.write(self._pipe[1], bytes([number]))

    def _watch(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as signals:
            for number in iter(lambda: signals.read(1), b""):
                if number[0] == signal.SIGTERM and (self.requested or self._is_handler()):
                    self._close_after_grace()

    def _close_after_grace(self) -> None:
        self.requested = True
        _restore_default_action()
        sleep(GRACE_SECONDS)
        if not self._closing_began:  # a close at a boundary may take as long as it needs
            last_resort = threading.Timer(FORCED_CLOSE_SECONDS, _die)
            last_resort.daemon = True
            last_resort.start()
            self.finish(None)

    # A forked worker must neither close its parent's runs nor wake its parent's watcher.
    # SIGTERM is held back across the fork, until the child has let go of both.

    def before_fork(self) -> None:
        if self._pipe is not None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            self._masks[threading.get_ident()] = mask

    def after_fork(self) -> None:
        mask = self._masks.pop(threading.get_ident(), None)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        self._runs = []
        self.requested = False
        self._uninstall()
        self.after_fork()


def _can_handle_signals() -> bool:
    return os.name == "posix" and threading.current_thread() is threading.main_thread()


def _restore_default_action() -> None:
    import ctypes  # signal.signal refuses to work outside the main thread

    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), ctypes.c_void_p(0))


def _die() -> None:
    _restore_default_action()
    os.kill(os.getpid(), signal.SIGTERM)
    sleep(1)
    os._exit(128 + signal.SIGTERM)  # a container's first process ignores the default action


SHUTDOWN = _Shutdown()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=SHUTDOWN.before_fork,
        after_in_parent=SHUTDOWN.after_fork,
        after_in_child=SHUTDOWN.after_fork_in_child,
    )
