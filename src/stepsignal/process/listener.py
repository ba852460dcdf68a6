"""Hears signals, both in the main thread and in a thread of its own.

A Python handler runs only when the main thread is back in Python, which can take minutes during a
call to a device. Python also writes each signal's number to a pipe at once, and the listener's
thread reads that.
"""

from __future__ import annotations

import os
import signal
import threading
from collections import deque
from contextlib import suppress
from types import FrameType
from typing import Callable, Iterable

from stepsignal.process.handlers import Handler, Takeover
from stepsignal.process.wakeup import WAKEUP
from stepsignal.support.system import HAS_POSIX_SIGNALS

#: No signal has this number. In the pipe, it comes after the signals that are to be forgotten.
_MARK = 0


class Listener:
    """Calls ``in_main_thread`` as a signal's handler, and ``at_once`` from its own thread."""

    def __init__(self, in_main_thread: Handler, at_once: Callable[[Takeover], None]) -> None:
        self._in_main_thread, self._at_once = in_main_thread, at_once
        #: Oldest first. A signal has several if other code has replaced our handler meanwhile.
        self._takeovers: list[Takeover] = []
        self._newest: dict[int, Takeover] = {}
        self._errands: deque[Callable[[], object]] = deque()
        self._marks_promised = self._marks_read = 0
        self._writer: int | None = None
        if HAS_POSIX_SIGNALS:
            self._takeovers.append(Takeover(signal.SIGURG, self._run_errands))
            reader, self._writer = os.pipe()
            os.set_blocking(self._writer, False)
            name = "stepsignal-signals"
            threading.Thread(target=self._read, args=(reader,), name=name, daemon=True).start()

    @property
    def signals(self) -> list[int]:
        return list(self._newest)

    def takeover_of(self, number: int) -> Takeover | None:
        return self._newest.get(number)

    def listen_to(self, numbers: Iterable[signal.Signals]) -> None:
        """Take these signals over, also from a handler that has replaced ours."""
        if self._writer is not None:
            WAKEUP.take_over(self._writer)
        for number in numbers:
            present = signal.getsignal(number)
            if isinstance(present, Takeover) and present in self._takeovers and present.is_in_place:
                self._newest[number] = present
            elif present != signal.SIG_IGN:
                self._newest[number] = Takeover(number, self._on_signal, WAKEUP.pass_on)
                self._takeovers.append(self._newest[number])

    def close(self) -> None:
        for takeover in reversed(self._takeovers):
            takeover.give_back()
        self._takeovers, self._newest = [], {}
        writer, self._writer = self._writer, None
        if writer is not None:
            WAKEUP.give_back(writer)
            os.close(writer)  # this ends the thread

    def run_in_main_thread(self, errand: Callable[[], object]) -> None:
        """Interrupt the main thread, as a signal does, and have it call a function."""
        self._errands.append(errand)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def wake_thread(self, number: int) -> None:
        """Tell the listener's thread of a signal, as if it had arrived."""
        if self._writer is not None:
            with suppress(OSError):
                os.write(self._writer, bytes([number]))

    def forget_until_mark(self) -> None:
        """The signals that the thread reads before the next `write_mark` have been dealt with."""
        self._marks_promised += 1

    @property
    def is_forgetting(self) -> bool:
        return self._marks_read < self._marks_promised

    def write_mark(self) -> None:
        self.wake_thread(_MARK)

    def _on_signal(self, takeover: Takeover, frame: FrameType | None) -> None:
        # Other code, such as asyncio, may have asked Python to write to a pipe of its own.
        if self._writer is not None and WAKEUP.take_over(self._writer):
            self.wake_thread(takeover.number)
        self._in_main_thread(takeover, frame)

    def _run_errands(self, takeover: Takeover, frame: FrameType | None) -> None:
        if not (self._errands or takeover.kills):
            takeover.pass_on(frame)  # somebody else has sent SIGURG, and has a handler for it
        while self._errands:
            self._errands.popleft()()

    def _read(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as pipe:
            for (number,) in iter(lambda: pipe.read(1), b""):
                self._marks_read += number == _MARK
                takeover = self._newest.get(number)
                if takeover is not None and takeover.is_in_place:
                    self._at_once(takeover)
                elif number != _MARK:
                    WAKEUP.pass_on(number)
