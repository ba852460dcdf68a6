"""Holds a signal back until the open runs are ready for it, and then lets it take effect.

`SHUTDOWN` does this for the whole process. Each tracker is represented there by a `Guard`. The
signals that are being held back make up the current *request*. A run is *awaited* if it is training
and has something to do before the signal takes effect, such as a last save.

This is what happens to one SIGTERM:

1. When a run opens, `Shutdown.add` has the `Listener` replace the signal's handler by a `Takeover`,
   which remembers the handler that was there before.
2. The signal arrives. The listener's thread hears it at once, and the main thread as soon as it is
   back in Python. Whichever is first begins the request, and starts the timer thread.
3. The main thread's handler raises the flag `ATTENTION`, which trackers read at every step.
4. At its next safe point, each awaited run is saved by the thread that trains it, usually the main
   thread. That thread then calls `Shutdown.release`. See layers/emergency.py.
5. When no awaited run is left, `release` passes the signal on. If it had no handler before, all
   runs are closed and the process dies of it. Otherwise their rows are delivered, the request ends,
   and the main thread calls the previous handler.

An awaited run has no time limit, unless the user has given ``grace_seconds``. Any other run only
has rows to deliver, which its thread also does at its next safe point. If none comes within a few
seconds, or when ``grace_seconds`` are over, the timer thread does step 5. It never saves, and it
touches the runs only while it holds the locks of all their guards, so each run is closed by one
thread. If the timer thread gets stuck too, a watchdog thread passes the signal on without the rows.

A second signal takes effect at once if it is a Ctrl-C, or if it comes more than
`SAME_REQUEST_SECONDS` after the first.
"""

from __future__ import annotations

import atexit
import math
import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic, sleep
from types import FrameType
from typing import Any, Callable, Iterator

from stepsignal.core.failures import StuckSink
from stepsignal.process import interrupts
from stepsignal.process.guard import ALL_GUARDS, Guard, RunHandle
from stepsignal.process.handlers import Takeover, die_of, is_main_thread
from stepsignal.process.listener import Listener
from stepsignal.process.output import outlast_readers, say_on_stderr
from stepsignal.process.request import Request
from stepsignal.process.workers import Workers
from stepsignal.support.attention import ATTENTION
from stepsignal.support.callers import stack
from stepsignal.support.errors import attempt, logger, raise_first
from stepsignal.support.system import HAS_POSIX_SIGNALS

#: Launchers pass a signal on, so it may come several times. Within this time that is one request.
SAME_REQUEST_SECONDS = 2.0
#: How long a signal waits for the safe point of a run that has nothing to save.
NOTHING_TO_SAVE_SECONDS = 3.0
#: How long the timer thread may then take to deliver the rows.
FORCED_CLOSE_SECONDS = 10.0
#: While a signal waits, a call to a sink is interrupted once it has taken this long.
STUCK_SINK_SECONDS = 5.0
_POLL_SECONDS = 0.05


class Shutdown:
    """The open runs of this process, and the signals that wait for them."""

    def __init__(self) -> None:
        self._runs: dict[Guard, RunHandle] = {}
        self._listener: Listener | None = None
        self._request = Request()
        self._workers = Workers()
        #: The threads that are inside `_deliver_or_close`. They pass the signal on themselves.
        self._closing_threads: set[int] = set()
        self._open_saves, self._next_listen = 0, 0.0
        self.forget_haste()
        #: By thread, the signal mask to restore after its fork.
        self._masks_before_fork: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        """Whether a signal is being held back. This is the flag `ATTENTION` under another name."""
        return ATTENTION.is_requested

    @requested.setter
    def requested(self, requested: bool) -> None:
        ATTENTION.is_requested = requested

    @property
    def cause(self) -> str | None:
        """The name of the signal that is next to take effect, or None."""
        pending = self._request.in_order()
        return pending[0].number.name if pending else None

    # Runs

    def add(self, guard: Guard, run: RunHandle) -> None:
        """Register a run that is opening, and listen for its signals."""
        self._runs[guard], self._next_listen = run, 0.0
        # Registered anew, to run before the exit hooks of libraries that the run has loaded.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        self.listen()

    def remove(self, guard: Guard) -> None:
        """Forget a run that has closed, and pass on the signals that waited only for it.

        When no open run wants signals, the main thread also puts the previous handlers back.
        """
        self._runs.pop(guard, None)
        if threading.get_ident() in self._closing_threads:
            return
        errors: list[BaseException] = []
        for takeover in self._request.in_order():
            attempt(errors, self.release, guard, takeover.number.name)
        if is_main_thread() and not any(map(_signals_of, list(self._runs))):
            self._end_request()
            self._stop_listening()
        raise_first(errors)

    def listen(self) -> None:
        """Install our handlers, if this is the main thread.

        This is repeated during a run, since other libraries may replace them.
        """
        wanted = {number for guard in list(self._runs) for number in _signals_of(guard)}
        if not (wanted and is_main_thread()):
            return
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            wanted.add(signal.SIGINT)  # so that it does not cut a flush off
        self._listener = self._listener or Listener(self._on_signal, self._on_signal_in_listener)
        self._listener.listen_to(wanted if HAS_POSIX_SIGNALS else wanted & {signal.SIGINT})
        if HAS_POSIX_SIGNALS:
            self._workers.hide_worker_deaths()

    def listen_again(self) -> None:
        """Call `listen`, unless that was done just now. It is too slow for every short window."""
        if monotonic() > self._next_listen:
            self._next_listen = monotonic() + _POLL_SECONDS
            self.listen()

    def unheard_signals(self, guard: Guard) -> list[str]:
        """Return the names of the signals that should save a run, but have no handler of ours.

        That happens if the run is not in the main thread, which alone can install handlers.
        """
        heard = self._listener.signals if self._listener else ()
        if not guard.acts_at_end or is_main_thread():
            return []
        return [number.name for number in guard.signals if number not in heard]

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Suspend the time limits during a save. They start afresh when it ends."""
        self._open_saves += 1
        try:
            yield
        finally:
            self._request.last_save = monotonic()
            self._open_saves -= 1

    def forget_haste(self) -> None:
        """Count the signals afresh, because a write begins that a run's end would wait for."""
        #: Whether a second signal has come, so that a run which ends must not wait for that write.
        self.is_hurried = False
        self._has_had_plain_ctrl_c = False

    # Hearing a signal

    def hold_for_other_rank(self, cause: str) -> None:
        """Hold back a signal that another rank has received, as if this process had received it."""
        takeover = self._listener and self._listener.takeover_of(signal.Signals[cause])
        if takeover:
            self._hold_back(self._request, takeover)
            self.requested = True

    def _on_signal(self, takeover: Takeover, frame: FrameType | None) -> None:
        """Handle a signal in the main thread, which may be at any line of its step."""
        request, is_ctrl_c = self._request, takeover.number == signal.SIGINT
        if self._listener is None or not any(map(_signals_of, list(self._runs))):
            # The runs have closed in another thread, which cannot remove a handler.
            takeover.pass_on(frame)
        elif is_ctrl_c and request.is_known_to_handler:
            # A Ctrl-C that follows another signal takes effect at once.
            request.pending[takeover.number], self.is_hurried = takeover, True
            self._pass_on(request, takeover, frame)
        elif self._is_plain_ctrl_c(takeover):
            # The listener's thread must not begin a request for this one later. So it skips what
            # is in its pipe, up to a mark that is written there now (listener.py).
            self._listener.forget_until_mark()
            self._listener.write_mark()
            self.is_hurried |= self._has_had_plain_ctrl_c
            self._has_had_plain_ctrl_c = True
            interrupts.on_ctrl_c(takeover, frame)
        else:
            request.is_known_to_handler = True
            self._hold_back(request, takeover)
            self.requested = True
            self.listen()  # a loader may have installed its handler for SIGCHLD just now

    def _on_signal_in_listener(self, takeover: Takeover) -> None:
        """Handle a signal in the listener's thread: hold a first one back, and pass a second on.

        Only this thread knows when each signal arrived, since the main thread may hear it late.
        """
        request, listener, now = self._request, self._listener, monotonic()
        if listener is None or listener.is_forgetting or self._is_plain_ctrl_c(takeover):
            return
        self._hold_back(request, takeover)
        if request.arrived_at is None:
            request.arrived_at = now
        elif takeover.number == signal.SIGINT or now - request.arrived_at > SAME_REQUEST_SECONDS:
            self.is_hurried = True
            self._pass_on(request, takeover, None)

    def _is_plain_ctrl_c(self, takeover: Takeover) -> bool:
        """Return whether this is a Ctrl-C that has a previous handler, and that awaits no run."""
        is_ctrl_c = takeover.number == signal.SIGINT and not takeover.kills
        return is_ctrl_c and not self._awaited_guards([takeover.number])

    def _awaited_guards(self, numbers: Any) -> list[Guard]:
        """Return the guards of the runs whose safe points any of these signals must wait for."""
        training = (guard for guard in list(self._runs) if guard.trains)
        return [guard for guard in training if set(guard.awaited_signals).intersection(numbers)]

    def _hold_back(self, request: Request, takeover: Takeover) -> None:
        """Add a signal to the request, and begin the request unless another thread has done so."""
        request.pending.setdefault(takeover.number, takeover)
        self._workers.set_holding(request is self._request)
        # The wait has a limit, since the thread with the lock may need a stream that the main
        # thread was writing to when the handler interrupted it.
        if request.lock.acquire(timeout=1):
            try:
                if request.began == -math.inf:
                    self._begin_request(request, takeover)
            finally:
                request.lock.release()

    def _begin_request(self, request: Request, takeover: Takeover) -> None:
        """Start the timer thread. If a save is to come, keep output working and tell the user."""
        request.began = monotonic()
        if any(guard.acts_at_end for guard in self._awaited_guards([takeover.number])):
            if HAS_POSIX_SIGNALS:
                request.undo.enter_context(outlast_readers())
            again = "Press Ctrl-C" if takeover.number == signal.SIGINT else "Send it"
            say_on_stderr(
                f"\nstepsignal: got {takeover.number.name}; finishing this step and saving. "
                f"{again} again to quit at once."
            )
        if HAS_POSIX_SIGNALS:
            threading.Thread(target=self._run_timer, args=(request,), daemon=True).start()

    # Letting a signal take effect

    def kills(self, cause: str) -> bool:
        """Return whether that pending signal will end the process, rather than reach a handler."""
        takeover = self._request.pending.get(signal.Signals[cause])
        return takeover is not None and takeover.kills

    def is_ready(self, guard: Guard) -> bool:
        """Return whether that run has done its part, so that the signal waits only for others."""
        return guard in self._request.ready

    def release(self, guard: Guard, cause: str) -> bool:
        """Note that a run is ready for the signal, and pass it on unless another run is awaited.

        If the signal then kills, this never returns. Otherwise return whether it has taken effect.
        Outside the main thread it has not yet, since only that can call the previous handler.
        """
        request = self._request
        takeover = request.pending.get(signal.Signals[cause])
        request.ready.add(guard)
        is_awaited = not request.ready.issuperset(self._awaited_guards([signal.Signals[cause]]))
        if takeover is None or is_awaited:
            return False
        self._deliver_or_close(takeover)
        self._pass_on(request, takeover, next(stack()))  # a handler expects the current frame
        return is_main_thread()

    def _deliver_or_close(self, takeover: Takeover) -> None:
        """Close all runs if the signal will end the process, and otherwise deliver their rows.

        They stay open in that case, because the previous handler may let the script continue.
        """
        self._closing_threads.add(threading.get_ident())
        try:
            if takeover.kills:
                self._for_each_run(lambda run: run.close(takeover.number.name))
            else:
                self._for_each_run(lambda run: run.deliver())
        finally:
            self._closing_threads.discard(threading.get_ident())

    def _for_each_run(self, action: Callable[[RunHandle], None]) -> None:
        for run in reversed(list(self._runs.values())):
            try:
                action(run)
            except Exception:
                logger.exception("could not deliver the last rows of a run")

    def _pass_on(self, request: Request, takeover: Takeover, frame: FrameType | None) -> None:
        """Let a pending signal take effect, and end the request if no other is pending.

        Any thread may call this. A signal that kills ends the process from that thread. One that
        has a previous handler is handed to the main thread, which calls this again.
        """
        listener = self._listener
        if (
            listener is None
            or request is not self._request
            or takeover.number not in request.pending
        ):
            return  # another thread has passed it on already
        if not (takeover.kills or is_main_thread()):
            listener.run_in_main_thread(lambda: self._pass_on(request, takeover, next(stack())))
            return
        if takeover.kills:
            request.undo.close()
            die_of(takeover.number)
        # The process may survive. The signal's number may still be in the listener's pipe, and
        # must not begin a new request.
        listener.forget_until_mark()
        del request.pending[takeover.number]
        request.ready.clear()
        if not request.pending:
            self._end_request()
        with ExitStack() as afterwards:
            if takeover.was_native:  # it may call Python's C handler, which writes to the pipe
                afterwards.callback(listener.write_mark)
            else:
                listener.write_mark()
            takeover.pass_on(frame)

    def _end_request(self) -> None:
        request, self._request, self.requested = self._request, Request(), False
        self._workers.set_holding(False)
        request.undo.close()

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()
        self._workers.close()

    def _at_exit(self) -> None:
        self._for_each_run(lambda run: run.close("interpreter exit"))

    # The timer thread

    def _run_timer(self, request: Request) -> None:
        """Run the timer thread: wait until the request's time is up, and then force its signals.

        While it waits, it interrupts stuck sinks. It ends early if the request does.
        """
        grace = 0.0
        sink_calls: dict[object, float] = {}
        while True:
            grace = max(grace, self._grace_of(request))
            if not self._open_saves and monotonic() > max(request.began, request.last_save) + grace:
                break
            sink_calls = self._interrupt_stuck_sinks(request, sink_calls)
            sleep(_POLL_SECONDS)
            if request is not self._request:
                return
        threading.Thread(target=self._run_watchdog, args=(request,), daemon=True).start()
        while request is self._request and not self._force_signals(request):
            sleep(_POLL_SECONDS)

    def _grace_of(self, request: Request) -> float:
        """Return how many seconds the request may wait for safe points. It may be infinite.

        If no run is awaited, ``grace_seconds`` can only shorten the usual few seconds.
        """
        awaited = self._awaited_guards(list(request.pending))
        default = math.inf if awaited else NOTHING_TO_SAVE_SECONDS
        given = (guard.grace_seconds for guard in awaited or list(self._runs))
        longest = max(
            (default if seconds is None else seconds for seconds in given), default=default
        )
        return min(longest, default)

    def _interrupt_stuck_sinks(
        self, request: Request, seen: dict[object, float]
    ) -> dict[object, float]:
        """Have the main thread raise `StuckSink` in an awaited run's sink that takes too long.

        Return the calls to sinks that are under way, each with the time at which it was first seen
        or last interrupted. ``seen`` is the previous result.
        """
        calls = {}
        for guard in self._awaited_guards(list(request.pending)):
            run = self._runs.get(guard)
            call = run and run.sink_call()
            if run and call and self._listener:
                calls[call] = seen.get(call, monotonic())
                if monotonic() > calls[call] + STUCK_SINK_SECONDS:
                    calls[call] = monotonic()
                    self._listener.run_in_main_thread(partial(_raise_if_still_in, run, call))
        return calls

    def _force_signals(self, request: Request) -> bool:
        """Deliver the rows and pass the signals on, without waiting for a safe point.

        Return False, having done nothing, if another thread holds the lock of some run.
        """
        with ExitStack() as locks:
            for guard in list(self._runs):
                if not guard.lock.acquire(blocking=False):
                    return False
                locks.callback(guard.lock.release)
            if request is not self._request:
                return True
            self.requested = True
            sleep(_POLL_SECONDS)  # for the loop to finish a `record`, and reach one of the locks
            for takeover in request.in_order():
                self._deliver_or_close(takeover)
                self._pass_on(request, takeover, None)
        return True

    def _run_watchdog(self, request: Request) -> None:
        """Pass the signals on without the rows, if the timer thread is slow to deliver them.

        This has a thread of its own. It waits for a save that is in progress.
        """
        sleep(FORCED_CLOSE_SECONDS)
        while self._open_saves:
            sleep(FORCED_CLOSE_SECONDS)
        for takeover in request.in_order():
            self._pass_on(request, takeover, None)

    # A forked worker must neither close its parent's runs nor wake its parent's listener.
    # The signals are blocked across the fork, until the child has dropped the runs and listener.

    def before_fork(self) -> None:
        if ALL_GUARDS:
            self._workers.before_fork()
        if self._listener is not None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._listener.signals)
            self._masks_before_fork[threading.get_ident()] = mask

    def after_fork(self) -> None:
        mask = self._masks_before_fork.pop(threading.get_ident(), None)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        self._runs, self._request, self.requested, self._open_saves = {}, Request(), False, 0
        self._stop_listening()
        awaited = (number for guard in ALL_GUARDS for number in guard.awaited_signals)
        self._workers.after_fork_in_child(awaited)
        self.after_fork()


def _signals_of(guard: Guard) -> tuple[signal.Signals, ...]:
    return (*guard.signals, *guard.adapter_signals)


def _raise_if_still_in(run: RunHandle, call: object) -> None:
    """Raise `StuckSink` in the main thread, unless that call to a sink has returned meanwhile."""
    if run.sink_call() == call:
        raise StuckSink("the sink was stuck while a signal waited")


SHUTDOWN = Shutdown()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=SHUTDOWN.before_fork,
        after_in_parent=SHUTDOWN.after_fork,
        after_in_child=SHUTDOWN.after_fork_in_child,
    )
