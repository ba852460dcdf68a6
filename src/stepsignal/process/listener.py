"""Hears the signals that open runs want, and gives them their usual effect afterwards.

A Python handler runs only when the main thread is back in Python. A watcher thread therefore
listens too, so that a process which is stuck in a device call still ends.
"""

from __future__ import annotations

import os
import signal
import threading
from time import monotonic, sleep
from types import FrameType
from typing import Callable

from stepsignal.process.handlers import Takeover, die_of, restore_default_action
from stepsignal.process.interrupts import take_over_ctrl_c
from stepsignal.support.callers import stack
from stepsignal.support.errors import logger

#: Launchers pass a signal on, so that it comes several times.
SAME_REQUEST_SECONDS = 2.0
#: How long after a loader's worker the main process may get the same signal.
_WORKER_LEAD_SECONDS = 0.5


class Listener:
    """Serves one request. ``heard`` runs in the main thread, and ``enforce`` in the watcher."""

    def __init__(self, heard: Callable[[], None], enforce: Callable[[Listener], None]) -> None:
        self.received: list[int] = []
        self._heard = heard
        self._first_handled = 0.0
        self._is_passing_on = False
        self._taken: dict[int, Takeover] = {}
        self._children: Takeover | None = None
        self._ctrl_c = take_over_ctrl_c()
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        _swap_wakeup_fd(-1, self._writer)
        name = "stepsignal-signals"
        threading.Thread(target=self._watch, args=(reader, enforce), name=name, daemon=True).start()

    @property
    def signals(self) -> list[int]:
        return list(self._taken)

    @property
    def cause(self) -> signal.Signals:
        """Of the signals received, the first that ends the process, or else the first."""
        return signal.Signals(min(self.received, key=lambda number: not self._kills(number)))

    def listen_to(self, number: signal.Signals, over_python_handlers: bool) -> None:
        present = signal.getsignal(number)
        if number in self._taken or present == signal.SIG_IGN:
            return
        if callable(present) and not over_python_handlers:
            return
        taken = Takeover.of(number, self._on_signal)
        if taken is None:
            message = "%s has a handler of native code, which stays; it will not close the run"
            logger.warning(message, number.name)
        else:
            self._taken[number] = taken

    def close(self) -> None:
        for taken in (*self._taken.values(), self._children, self._ctrl_c):
            if taken is not None:
                taken.give_back()
        self._taken = {}
        _swap_wakeup_fd(self._writer, -1)
        os.close(self._writer)  # ends the watcher

    def usual_effect(self) -> Callable[[], None]:
        """What the request would have done without us. It can be called after `close`."""
        number = self.cause
        previous = self._taken[number].previous

        def effect() -> None:
            if not callable(previous):
                die_of(number)
            elif threading.current_thread() is threading.main_thread():
                previous(number, next(stack()))
                raise SystemExit(128 + number)  # its runs are closed, so the script cannot go on
            else:
                self._is_passing_on = True
                signal.pthread_kill(threading.main_thread().ident or 0, number)

        return effect

    def _kills(self, number: int) -> bool:
        return not callable(self._taken[number].previous)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received.append(number)
        self._first_handled = self._first_handled or monotonic()
        # For signals that kill, the watcher sees to a repeat: this may be running late.
        insists = monotonic() - self._first_handled > SAME_REQUEST_SECONDS
        if insists and not (self._is_passing_on or self._kills(number)):
            self._taken[number].previous(number, frame)
        self.mind_workers()
        os.write(self._writer, bytes([number]))  # the wakeup descriptor may be somebody else's
        self._heard()

    def _watch(self, reader: int, enforce: Callable[[Listener], None]) -> None:
        with open(reader, "rb", buffering=0) as pipe:
            numbers = (byte[0] for byte in iter(lambda: pipe.read(1), b""))
            for number in numbers:
                taken = self._taken.get(number)
                if taken is not None and taken.is_in_place:
                    self.received.append(number)
                    timer = threading.Timer(SAME_REQUEST_SECONDS, self._let_repeats_kill)
                    timer.daemon = True
                    timer.start()
                    enforce(self)
                    break
            for _ in numbers:
                pass  # a pipe without its reader would fail the writers

    def _let_repeats_kill(self) -> None:
        for number, taken in list(self._taken.items()):
            if not callable(taken.previous) and taken.is_in_place:
                restore_default_action(number)

    def mind_workers(self) -> None:
        """PyTorch raises at any line when a loader's worker dies, even of the same signal."""
        present = signal.getsignal(signal.SIGCHLD)
        if not self._taken or not callable(present):
            return
        if self._children is not None and self._children.is_in_place:
            return

        def on_child(number: int, frame: FrameType | None) -> None:
            try:
                present(number, frame)
            except Exception:
                if not self.received:
                    sleep(_WORKER_LEAD_SECONDS)
                if not self.received:
                    raise

        self._children = Takeover.of(signal.SIGCHLD, on_child)


def _swap_wakeup_fd(expected: int, new: int) -> None:
    found = signal.set_wakeup_fd(new)
    if found != expected:
        signal.set_wakeup_fd(found)
