"""Hears each signal twice: in the main thread, and in a thread of its own.

A Python handler runs only when the main thread is back in Python, which can take minutes during a
call to a device. But Python also writes each signal's number to a pipe at once, and the listener's
thread reads that pipe. Either thread may be the first to hear a signal.

The main thread may be done with a signal while its number is still in the pipe, and the listener's
thread would then take it for a new signal. To prevent that, the main thread promises a *mark* with
`forget_until_mark`, and then writes it to the pipe with `write_mark`. Until the listener's thread
has read that mark, the signals that it reads are old ones, and `is_forgetting` is true.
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

#: The byte that is written to the pipe as a mark. No signal has this number.
_MARK = 0


class Listener:
    """The handlers, the pipe and the thread with which this process hears signals.

    For each signal, ``in_main_thread`` is called as its Python handler, and ``in_own_thread`` is
    called from the listener's thread as soon as it arrives. Only the main thread may make a
    listener, or call `listen_to` or `close`. Without POSIX signals there is no thread.
    """

    def __init__(self, in_main_thread: Handler, in_own_thread: Callable[[Takeover], None]) -> None:
        self._in_main_thread, self._in_own_thread = in_main_thread, in_own_thread
        #: Oldest first. A signal has several if other code has replaced our handler meanwhile.
        self._takeovers: list[Takeover] = []
        #: The takeover that is in use for each signal, by the signal's number.
        self._newest: dict[int, Takeover] = {}
        #: The functions that other threads have given to `run_in_main_thread`.
        self._main_thread_calls: deque[Callable[[], object]] = deque()
        self._marks_promised = self._marks_read = 0
        #: The end of the pipe that Python writes to. Without POSIX signals there is no pipe.
        self._writer: int | None = None
        if HAS_POSIX_SIGNALS:
            self._takeovers.append(Takeover(signal.SIGURG, self._make_main_thread_calls))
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
        """Take these signals over, also from a handler that has replaced ours.

        A signal that the process ignores is left alone.
        """
        if self._writer is not None:
            WAKEUP.take_over(self._writer)
        for number in numbers:
            current = signal.getsignal(number)
            if isinstance(current, Takeover) and current in self._takeovers and current.is_in_place:
                self._newest[number] = current
            elif current != signal.SIG_IGN:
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

    def run_in_main_thread(self, function: Callable[[], object]) -> None:
        """Interrupt the main thread with SIGURG, and have it call a function. Return at once."""
        self._main_thread_calls.append(function)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def wake_thread(self, number: int) -> None:
        """Tell the listener's thread of a signal, as if it had arrived."""
        if self._writer is not None:
            with suppress(OSError):
                os.write(self._writer, bytes([number]))

    def forget_until_mark(self) -> None:
        """Declare that the signals in the pipe before the next `write_mark` are dealt with."""
        self._marks_promised += 1

    @property
    def is_forgetting(self) -> bool:
        """Whether the thread has yet to read a promised mark, so that what it reads is old."""
        return self._marks_read < self._marks_promised

    def write_mark(self) -> None:
        self.wake_thread(_MARK)

    def _on_signal(self, takeover: Takeover, frame: FrameType | None) -> None:
        """Handle a signal in the main thread."""
        # Other code, such as asyncio, may have asked Python to write to a pipe of its own. Our
        # thread has then missed this signal, and must be told of it.
        if self._writer is not None and WAKEUP.take_over(self._writer):
            self.wake_thread(takeover.number)
        self._in_main_thread(takeover, frame)

    def _make_main_thread_calls(self, takeover: Takeover, frame: FrameType | None) -> None:
        """Handle SIGURG in the main thread: call what was given to `run_in_main_thread`."""
        if not (self._main_thread_calls or takeover.kills):
            takeover.pass_on(frame)  # somebody else has sent SIGURG, and has a handler for it
        while self._main_thread_calls:
            self._main_thread_calls.popleft()()

    def _read(self, reader: int) -> None:
        """Read the pipe until it is closed. This is the listener's thread.

        A signal that we do not handle is passed on to whoever had the wakeup descriptor before.
        """
        with open(reader, "rb", buffering=0) as pipe:
            for (number,) in iter(lambda: pipe.read(1), b""):
                if number == _MARK:
                    self._marks_read += 1
                takeover = self._newest.get(number)
                if takeover is not None and takeover.is_in_place:
                    self._in_own_thread(takeover)
                elif number != _MARK:
                    WAKEUP.pass_on(number)
