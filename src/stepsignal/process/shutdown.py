"""Holds a signal back until the open runs are ready for it, and then lets it have its effect.

A run that has something to do at its end is *awaited*. Its own thread saves it at its next safe
point and then calls `Shutdown.release`. No time limit applies, unless the user has given one.

Any other run only has rows to deliver. Its thread does that at its next safe point too. If none
comes within a few seconds, a timer thread does it. That thread never saves, and it touches the runs
only while it holds the locks of all of them, so each run is closed by one thread.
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
#: While a signal waits, a sink is given up once one call of it has taken so long.
STUCK_SINK_SECONDS = 5.0
_TICK_SECONDS = 0.05


class Terminated(BaseException):
    """What ``__exit__`` is told when a signal, or the interpreter's exit, closes a run."""


class Guard:
    """One tracker's wishes about signals, and the lock that a close from outside takes."""

    def __init__(self, handle_signals: Any, grace_seconds: float | None, acts_at_end: bool) -> None:
        self.signals = checked_signals(handle_signals)
        self.grace_seconds = grace_seconds
        if grace_seconds is not None:
            checks.non_negative_number("grace_seconds", grace_seconds)
        self.acts_at_end = acts_at_end
        #: Signals that an adapter needs at a safe point, even if the run has nothing to save.
        self.adapters_signals: tuple[signal.Signals, ...] = ()
        self.lock = threading.RLock()
        self.trains = False
        SHUTDOWN.guards.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.signals, self.grace_seconds, self.acts_at_end)

    @property
    def awaited_signals(self) -> tuple[signal.Signals, ...]:
        """The signals that wait for a safe point while this tracker trains."""
        return (*self.adapters_signals, *(self.signals if self.acts_at_end else ()))


class Run(NamedTuple):
    """What may be done to an open run from outside its loop."""

    #: Given the cause, delivers the pending rows to the sinks, and closes the run without a save.
    close: Callable[[str], None]
    #: Delivers the pending rows to the sinks, and leaves the run open.
    deliver: Callable[[], None]
    #: Returns what tells the sink's call that is under way from any other, or None.
    sink_call: Callable[[], object]


class _Request:
    """The signals that are being held back. Once all have had their effect, a new one begins."""

    def __init__(self) -> None:
        self.pending: dict[int, Takeover] = {}
        #: The runs that have been at a safe point since, and are no longer waited for.
        self.ready: set[Guard] = set()
        #: When a signal first reached this very process. Another rank may have told of it sooner.
        self.arrived_at: float | None = None
        #: Whether the main thread has seen one too, so that a Ctrl-C is now a second signal.
        self.is_known_to_handler = False
        self.began = self.last_save = -math.inf
        self.undo = ExitStack()
        self.lock = threading.Lock()  # both threads hear the first signal

    def in_order(self) -> list[Takeover]:
        """Return the pending signals in the order of their coming, and those that kill last."""
        return sorted(self.pending.values(), key=lambda takeover: takeover.kills)


class Shutdown:
    def __init__(self) -> None:
        #: Those of all trackers, since a trainer may start its loader's workers before the run.
        self.guards: weakref.WeakSet[Guard] = weakref.WeakSet()
        self._runs: dict[Guard, Run] = {}
        self._listener: Listener | None = None
        self._request = _Request()
        self._workers = Workers()
        self._closing_threads: set[int] = set()
        self._saves, self._next_listen = 0, 0.0
        self._masks: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        """Whether a signal is being held back. The trackers read the same flag at every step."""
        return ATTENTION.is_requested

    @requested.setter
    def requested(self, requested: bool) -> None:
        ATTENTION.is_requested = requested

    @property
    def cause(self) -> str | None:
        """The name of the signal that is next to have its effect."""
        pending = self._request.in_order()
        return pending[0].number.name if pending else None

    # Runs

    def add(self, guard: Guard, run: Run) -> None:
        self._runs[guard], self._next_listen = run, 0.0
        # Registered anew, to run before the exit hooks of libraries that the run has loaded.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        self.listen()

    def remove(self, guard: Guard) -> None:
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
        """Install our handlers. This is repeated during a run, since others may replace them."""
        wanted = {number for guard in list(self._runs) for number in _signals_of(guard)}
        if not (wanted and is_main_thread()):
            return
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            wanted.add(signal.SIGINT)  # so that it does not cut a flush off
        self._listener = self._listener or Listener(self._on_signal, self._on_signal_at_once)
        self._listener.listen_to(wanted if HAS_POSIX_SIGNALS else wanted & {signal.SIGINT})
        if HAS_POSIX_SIGNALS:
            self._workers.forgive_deaths()

    def listen_again(self) -> None:
        """Call `listen`, unless that was done just now. It is too slow for every short window."""
        if monotonic() > self._next_listen:
            self._next_listen = monotonic() + _TICK_SECONDS
            self.listen()

    def unheard_signals(self, guard: Guard) -> list[str]:
        """The names of those that should save a run, and cannot because of the thread it is in."""
        heard = self._listener.signals if self._listener else ()
        wanted = guard.signals if guard.acts_at_end and not is_main_thread() else ()
        return [number.name for number in wanted if number not in heard]

    @contextmanager
    def saving(self) -> Iterator[None]:
        """No time limit cuts this block off, and each starts afresh after it."""
        self._saves += 1
        try:
            yield
        finally:
            self._request.last_save = monotonic()
            self._saves -= 1

    # Hearing a signal

    def take_on(self, cause: str) -> None:
        """Another rank has got this signal, so this one acts as if it had it too."""
        takeover = self._listener and self._listener.takeover_of(signal.Signals[cause])
        if takeover:
            self._hold_back(self._request, takeover)
            self.requested = True

    def _on_signal(self, takeover: Takeover, frame: FrameType | None) -> None:
        """In the main thread."""
        request, is_ctrl_c = self._request, takeover.number == signal.SIGINT
        if self._listener is None or not any(map(_signals_of, list(self._runs))):
            # The runs have closed in another thread, which cannot remove a handler.
            takeover.pass_on(frame)
        elif is_ctrl_c and request.is_known_to_handler:
            request.pending[takeover.number] = takeover
            self._pass_on(request, takeover, frame)
        elif self._is_plain_ctrl_c(takeover):
            self._listener.forget_until_mark()
            self._listener.write_mark()
            interrupts.on_ctrl_c(takeover, frame)
        else:
            request.is_known_to_handler = True
            self._hold_back(request, takeover)
            self.requested = True
            self.listen()  # a loader may have installed its handler for SIGCHLD just now

    def _on_signal_at_once(self, takeover: Takeover) -> None:
        """In the listener's thread, which alone knows when each signal arrived."""
        request, listener, now = self._request, self._listener, monotonic()
        if listener is None or listener.is_forgetting or self._is_plain_ctrl_c(takeover):
            return
        self._hold_back(request, takeover)
        if request.arrived_at is None:
            request.arrived_at = now
        elif takeover.number == signal.SIGINT or now - request.arrived_at > SAME_REQUEST_SECONDS:
            self._pass_on(request, takeover, None)

    def _is_plain_ctrl_c(self, takeover: Takeover) -> bool:
        is_ctrl_c = takeover.number == signal.SIGINT and not takeover.kills
        return is_ctrl_c and not self._awaited([takeover.number])

    def _awaited(self, numbers: Any) -> list[Guard]:
        training = (guard for guard in list(self._runs) if guard.trains)
        return [guard for guard in training if set(guard.awaited_signals).intersection(numbers)]

    def _hold_back(self, request: _Request, takeover: Takeover) -> None:
        request.pending.setdefault(takeover.number, takeover)
        self._workers.set_holding(request is self._request)
        # With a time limit, since the other thread may need a stream that this one was writing to.
        if request.lock.acquire(timeout=1):
            try:
                if request.began == -math.inf:
                    self._begin_request(request, takeover)
            finally:
                request.lock.release()

    def _begin_request(self, request: _Request, takeover: Takeover) -> None:
        request.began = monotonic()
        if any(guard.acts_at_end for guard in self._awaited([takeover.number])):
            if HAS_POSIX_SIGNALS:
                request.undo.enter_context(outlast_readers())
            again = "Press Ctrl-C" if takeover.number == signal.SIGINT else "Send it"
            say_on_stderr(
                f"\nstepsignal: got {takeover.number.name}; finishing this step and saving. "
                f"{again} again to quit at once."
            )
        if HAS_POSIX_SIGNALS:
            threading.Thread(target=self._keep_time, args=(request,), daemon=True).start()

    # Letting it have its effect

    def kills(self, cause: str) -> bool:
        """Whether that signal will end the process, and not go on to a handler."""
        takeover = self._request.pending.get(signal.Signals[cause])
        return takeover is not None and takeover.kills

    def is_ready(self, guard: Guard) -> bool:
        """Whether that run has done its part, and the signal now waits for other runs."""
        return guard in self._request.ready

    def release(self, guard: Guard, cause: str) -> bool:
        """That run is ready for the signal. Return whether the signal has now had its effect."""
        request = self._request
        takeover = request.pending.get(signal.Signals[cause])
        request.ready.add(guard)
        is_awaited = not request.ready.issuperset(self._awaited([signal.Signals[cause]]))
        if takeover is None or is_awaited:
            return False
        self._deliver_or_close(takeover)
        self._pass_on(request, takeover, next(stack()))
        return is_main_thread()

    def _deliver_or_close(self, takeover: Takeover) -> None:
        """A handler may let the script go on, so the runs close only if the signal kills."""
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
        listener = self._listener
        if (
            listener is None
            or request is not self._request
            or takeover.number not in request.pending
        ):
            return  # the other thread has done it
        if not (takeover.kills or is_main_thread()):
            listener.run_in_main_thread(lambda: self._pass_on(request, takeover, next(stack())))
            return
        if takeover.kills:
            request.undo.close()
            die_of(takeover.number)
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

    def _keep_time(self, request: _Request) -> None:
        grace = 0.0
        sink_calls: dict[object, float] = {}
        while True:
            grace = max(grace, self._grace_of(request))
            if not self._saves and monotonic() > max(request.began, request.last_save) + grace:
                break
            sink_calls = self._interrupt_stuck_sinks(request, sink_calls)
            sleep(_TICK_SECONDS)
            if request is not self._request:
                return
        threading.Thread(target=self._give_up, args=(request,), daemon=True).start()
        while request is self._request and not self._force(request):
            sleep(_TICK_SECONDS)

    def _grace_of(self, request: _Request) -> float:
        awaited = self._awaited(list(request.pending))
        default = math.inf if awaited else NOTHING_TO_SAVE_SECONDS
        given = (guard.grace_seconds for guard in awaited or list(self._runs))
        longest = max((default if one is None else one for one in given), default=default)
        return min(longest, default)

    def _interrupt_stuck_sinks(
        self, request: _Request, seen: dict[object, float]
    ) -> dict[object, float]:
        """Take and return the calls of sinks that are under way, with when each was first seen."""
        calls = {}
        for guard in self._awaited(list(request.pending)):
            run = self._runs.get(guard)
            call = run and run.sink_call()
            if run and call and self._listener:
                calls[call] = seen.get(call, monotonic())
                if monotonic() > calls[call] + STUCK_SINK_SECONDS:
                    calls[call] = monotonic()
                    self._listener.run_in_main_thread(partial(_raise_if_still_in, run, call))
        return calls

    def _force(self, request: _Request) -> bool:
        """Pass the signals on without a safe point. Return False if some run is busy just now."""
        with ExitStack() as held:
            for guard in list(self._runs):
                if not guard.lock.acquire(blocking=False):
                    return False
                held.callback(guard.lock.release)
            if request is not self._request:
                return True
            self.requested = True
            sleep(_TICK_SECONDS)  # for the loop to finish a `record`, and reach one of the locks
            for takeover in request.in_order():
                self._deliver_or_close(takeover)
                self._pass_on(request, takeover, None)
        return True

    def _give_up(self, request: _Request) -> None:
        sleep(FORCED_CLOSE_SECONDS)
        while self._saves:
            sleep(FORCED_CLOSE_SECONDS)
        for takeover in request.in_order():
            self._pass_on(request, takeover, None)

    # A forked worker must neither close its parent's runs nor wake its parent's listener.
    # The signals are blocked across the fork, until the child has let go of both.

    def before_fork(self) -> None:
        if self.guards:
            self._workers.before_fork()
        if self._listener is not None:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._listener.signals)
            self._masks[threading.get_ident()] = mask

    def after_fork(self) -> None:
        mask = self._masks.pop(threading.get_ident(), None)
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def after_fork_in_child(self) -> None:
        self._runs, self._request, self.requested, self._saves = {}, _Request(), False, 0
        self._stop_listening()
        awaited = (number for guard in self.guards for number in guard.awaited_signals)
        self._workers.after_fork_in_child(awaited)
        self.after_fork()


def _signals_of(guard: Guard) -> tuple[signal.Signals, ...]:
    return (*guard.signals, *guard.adapters_signals)


def _raise_if_still_in(run: Run, call: object) -> None:
    if run.sink_call() == call:
        raise StuckSink("the sink was stuck while a signal waited")


SHUTDOWN = Shutdown()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=SHUTDOWN.before_fork,
        after_in_parent=SHUTDOWN.after_fork,
        after_in_child=SHUTDOWN.after_fork_in_child,
    )
