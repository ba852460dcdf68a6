"""Holds a signal back until the open runs are ready for it, and then lets it take effect.

`SHUTDOWN` does this for the whole process. Each tracker is represented there by a `Guard`. The
signals that are being held back make up the current *request*. A run is *awaited* if it is training
and has something to do before the signal takes effect, such as a last save.

This is what happens to one SIGTERM:

1. When a run opens, `Shutdown.add` has the `Listener` replace the signal's handler by a `Takeover`,
   which remembers the handler that was there before.
2. The signal arrives. The listener's thread hears it at once, and the main thread as soon as it is
   back in Python. Whichever is first begins the request, and starts the timer thread.
3. The main thread's handler sets `Shutdown.requested`, which trackers read at every step.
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
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic, sleep
from types import FrameType
from typing import Any, Callable, Iterator, NamedTuple

from stepsignal.core.failures import StuckSink
from stepsignal.process import interrupts
from stepsignal.process.handlers import Takeover, checked_signals, die_of, is_main_thread
from stepsignal.process.listener import Listener
from stepsignal.process.output import outlast_readers, say_on_stderr
from stepsignal.process.workers import Workers
from stepsignal.support import checks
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
        SHUTDOWN.guards.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.signals, self.grace_seconds, self.acts_at_end)

    @property
    def awaited_signals(self) -> tuple[signal.Signals, ...]:
        """The signals that wait for a safe point while this tracker trains."""
        return (*self.adapter_signals, *(self.signals if self.acts_at_end else ()))


class Run(NamedTuple):
    """The functions that act on an open run from outside its loop. layers/forced.py gives them."""

    #: Given the cause, delivers the pending rows to the sinks, and closes the run without a save.
    close: Callable[[str], None]
    #: Delivers the pending rows to the sinks, and leaves the run open.
    deliver: Callable[[], None]
    #: Returns a token for the call to a sink that is under way, or None if there is none.
    sink_call: Callable[[], object]


class _Request:
    """A request to shut down: the signals that are being held back, and the state of the wait.

    There is always a current one, which is empty until a signal arrives. Once all its signals have
    taken effect, an empty one replaces it. A thread learns that the request it works on is over by
    finding that it is not the current one.
    """

    def __init__(self) -> None:
        #: The signals that are held back, by number, in the order of their arrival.
        self.pending: dict[int, Takeover] = {}
        #: The runs that have called `Shutdown.release`, so that the signal need not wait for them.
        self.ready: set[Guard] = set()
        #: When the listener's thread first heard a signal. Another rank may have begun the request
        #: before that.
        self.arrived_at: float | None = None
        #: Whether the main thread has handled a signal, so that a Ctrl-C counts as a second one.
        self.is_known_to_handler = False
        #: When the request began, and when a save last ended. The timer counts from the later one.
        self.began = self.last_save = -math.inf
        #: Closing this ends the forwarding of output that `outlast_readers` has set up.
        self.undo = ExitStack()
        #: Both the main thread and the listener's hear the first signal. One begins the request.
        self.lock = threading.Lock()

    def in_order(self) -> list[Takeover]:
        """Return the pending signals in the order of their arrival, but those that kill last."""
        return sorted(self.pending.values(), key=lambda takeover: takeover.kills)


class Shutdown:
    """The open runs of this process, and the signals that wait for them."""

    def __init__(self) -> None:
        #: The guards of all trackers, open or not, since a trainer may fork its loader's workers
        #: before the run opens.
        self.guards: weakref.WeakSet[Guard] = weakref.WeakSet()
        self._runs: dict[Guard, Run] = {}
        self._listener: Listener | None = None
        self._request = _Request()
        self._workers = Workers()
        #: The threads that are inside `_deliver_or_close`. They pass the signal on themselves.
        self._closing_threads: set[int] = set()
        self._open_saves, self._next_listen = 0, 0.0
        #: By thread, the signal mask to restore after its fork.
        self._masks_before_fork: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        """Whether a signal is being held back. The trackers read the same flag at every step."""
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

    def add(self, guard: Guard, run: Run) -> None:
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
            request.pending[takeover.number] = takeover
            self._pass_on(request, takeover, frame)
        elif self._is_plain_ctrl_c(takeover):
            # The listener's thread must not begin a request for this one later.
            self._listener.forget_until_mark()
            self._listener.write_mark()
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
            self._pass_on(request, takeover, None)

    def _is_plain_ctrl_c(self, takeover: Takeover) -> bool:
        """Return whether this is a Ctrl-C that has a previous handler, and that awaits no run."""
        is_ctrl_c = takeover.number == signal.SIGINT and not takeover.kills
        return is_ctrl_c and not self._awaited_guards([takeover.number])

    def _awaited_guards(self, numbers: Any) -> list[Guard]:
        """Return the guards of the runs whose safe points any of these signals must wait for."""
        training = (guard for guard in list(self._runs) if guard.trains)
        return [guard for guard in training if set(guard.awaited_signals).intersection(numbers)]

    def _hold_back(self, request: _Request, takeover: Takeover) -> None:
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

    def _begin_request(self, request: _Request, takeover: Takeover) -> None:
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

        Return whether the signal has taken effect. Outside the main thread it has not yet, since
        only the main thread can call the previous handler.
        """
        request = self._request
        takeover = request.pending.get(signal.Signals[cause])
        request.ready.add(guard)
        is_awaited = not request.ready.issuperset(self._awaited_guards([signal.Signals[cause]]))
        if takeover is None or is_awaited:
            return False
        self._deliver_or_close(takeover)
        self._pass_on(request, takeover, next(stack()))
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

    def _for_each_run(self, action: Callable[[Run], None]) -> None:
        for run in reversed(list(self._runs.values())):
            try:
                action(run)
            except Exception:
                logger.exception("could not deliver the last rows of a run")

    def _pass_on(self, request: _Request, takeover: Takeover, frame: FrameType | None) -> None:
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
        request, self._request, self.requested = self._request, _Request(), False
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

    def _run_timer(self, request: _Request) -> None:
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

    def _grace_of(self, request: _Request) -> float:
        """Return how many seconds the request may wait for safe points. It may be infinite."""
        awaited = self._awaited_guards(list(request.pending))
        default = math.inf if awaited else NOTHING_TO_SAVE_SECONDS
        given = (guard.grace_seconds for guard in awaited or list(self._runs))
        longest = max(
            (default if seconds is None else seconds for seconds in given), default=default
        )
        return min(longest, default)

    def _interrupt_stuck_sinks(
        self, request: _Request, seen: dict[object, float]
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

    def _force_signals(self, request: _Request) -> bool:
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

    def _run_watchdog(self, request: _Request) -> None:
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
        if self.guards:
            self._workers.before_fork()
        if self._listener is not None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._listener.signals)
            self._masks_before_fork[threading.get_ident()] = mask

    def after_fork(self) -> None:
        mask = self._masks_before_fork.pop(threading.get_ident(), None)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        self._runs, self._request, self.requested, self._open_saves = {}, _Request(), False, 0
        self._stop_listening()
        awaited = (number for guard in self.guards for number in guard.awaited_signals)
        self._workers.after_fork_in_child(awaited)
        self.after_fork()


def _signals_of(guard: Guard) -> tuple[signal.Signals, ...]:
    return (*guard.signals, *guard.adapter_signals)


def _raise_if_still_in(run: Run, call: object) -> None:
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
