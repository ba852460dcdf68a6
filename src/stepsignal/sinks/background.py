"""Runs a slow sink on a thread."""

from __future__ import annotations

import copy
import queue
import threading
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, Callable, Mapping

from stepsignal.core.callback import Callback, Sink
from stepsignal.core.listeners import STAGES
from stepsignal.core.protocols import (
    Labelled,
    ProtectsParent,
    WantsRows,
    WatchesTrainingThread,
    label_of,
)
from stepsignal.layers.emergency import EmergencySaves
from stepsignal.layers.protocols import WorksInBackground
from stepsignal.process.interrupts import uninterrupted
from stepsignal.process.shutdown import SHUTDOWN, STUCK_SINK_SECONDS
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.support import checks
from stepsignal.support.errors import attempt, logger, raise_first
from stepsignal.tracker import Tracker

#: How long a snapshot gives the sink to catch up, so that it is rarely ahead of the sink.
CATCH_UP_SECONDS = 2.0
_POLL_SECONDS = 0.05
_MOST_ERRORS = 100
_MOST_NAMES_TO_COPY = 256
#: The tracker's attributes that are copied when a call is queued.
_COPIED = ("step", "epoch", "batch", "phase", "stop_reason", "stop_requested", "trigger_row")
_NOT_IN_THE_BACKGROUND = frozenset(
    {"record", "record_loop", "add", "discard", "report", "flush"}
    | {"run", "state_dict", "safe_point", "at_safe_point"}
)


class _Worker:
    """A thread that makes calls in order."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[None] = queue.SimpleQueue()  # wakes up `wait`
        self._submitted = self._done = 0
        self._is_awaited = False
        self._call_began: float | None = None
        threading.Thread(target=self._work, name="stepsignal-sink", daemon=True).start()

    @property
    def unfinished(self) -> int:
        return self._submitted - self._done

    def is_stuck(self, seconds: float) -> bool:
        """Return whether the current call has been running for longer than this."""
        began = self._call_began
        return began is not None and monotonic() - began > seconds

    @uninterrupted
    def submit(self, *call: Any) -> None:
        self._submitted += 1
        self._calls.put(call)

    def wait(self, limit: int, gives_up: Callable[[], object]) -> bool:
        """Wait until at most ``limit`` calls are unfinished. Return False if it gave up first."""
        self._is_awaited = True
        try:
            while self.unfinished > limit and not gives_up():
                with suppress(queue.Empty):
                    self._finished.get(timeout=_POLL_SECONDS)
        finally:
            self._is_awaited = False
        return self.unfinished <= limit

    def end(self) -> None:
        """Let the thread end once it has made the queued calls."""
        self._calls.put(None)

    def _work(self) -> None:
        for call in iter(self._calls.get, None):
            self._call_began = monotonic()
            attempt(self.errors, *call)
            del self.errors[_MOST_ERRORS:]
            self._call_began = None
            self._done += 1
            if self._is_awaited:
                self._finished.put(None)


class _TrackerView:
    """What the sink gets in place of the tracker: its position as it was when a call was queued."""

    def __init__(self, tracker: Tracker, latest: dict[str, Any]) -> None:
        self._tracker = tracker
        self.latest = latest
        for name in _COPIED:
            setattr(self, name, getattr(tracker, name))

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_IN_THE_BACKGROUND:
            raise AttributeError(f"a sink in the background cannot call tracker.{name}")
        return getattr(self._tracker, name)


class Background(Sink, Labelled, WantsRows, WorksInBackground, ProtectsParent):
    """Runs ``sink`` on a thread, in order. Training waits while ``capacity`` calls are queued.

    The sink's errors are raised in the training thread, at the next call or at the end. A run
    with snapshots does its waiting at a safe point, after any save that is due.

    The sink sees the tracker as it was at each call, and cannot record, report or flush. If it is
    stuck, a save waits two seconds for its state, and then takes the last one that it gave.
    """

    def __init__(self, sink: Sink, capacity: int = 16) -> None:
        checks.instance("sink", sink, Sink)
        self.sink = sink
        self.priority, self.trigger = sink.priority, sink.trigger
        self._capacity = checks.whole_number("capacity", capacity, 1)
        self._worker: _Worker | None = None
        self._state: dict[str, Any] | None = None  # the sink's state, when it was last asked
        self._stages = {
            stage for stage in (*STAGES, "on_trigger") if checks.overrides(sink, Callback, stage)
        }
        for stage in self._stages - {"on_window"}:
            setattr(self, stage, partial(self._queue, stage))
        watches = isinstance(sink, WatchesTrainingThread)
        if watches and not checks.overrides(sink, WatchesTrainingThread, "on_step_end"):
            vars(self)["on_step_end"] = sink.on_step_end
        #: The thread's copy of ``tracker.latest``.
        self._latest: dict[str, Any] | None = None
        #: With many names, only these changes to that copy are sent with the next call.
        self._changed: dict[str, Any] = {}

    def __enter__(self) -> Background:
        self.sink.__enter__()
        self._latest = None
        self._worker = _Worker()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        worker, self._worker = self._worker, None
        if worker is None:
            return
        worker.end()
        is_interrupted = error is not None and not isinstance(error, Exception)

        def gives_up() -> bool:
            return (is_interrupted or SHUTDOWN.requested) and worker.is_stuck(STUCK_SINK_SECONDS)

        if worker.wait(0, gives_up):
            attempt(worker.errors, self.sink.__exit__, kind, error, traceback)
        else:
            message = "%s is stuck, so the run closes without its last %d calls"
            logger.error(message, label_of(self), worker.unfinished)
        _raise_errors(worker)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        latest = tracker.latest
        if window.phase in STEERING_PHASES and len(latest) > _MOST_NAMES_TO_COPY:
            self._changed.update((name, latest[name]) for name in window.names if name in latest)
        if "on_window" in self._stages:
            self._queue("on_window", tracker, window)

    def state_dict(self) -> dict[str, Any]:
        """Return the sink's state, or if the sink is far behind, the last that it gave."""
        worker = self._worker
        deadline = monotonic() + CATCH_UP_SECONDS
        if worker is not None and not worker.wait(
            0, lambda: worker.is_stuck(CATCH_UP_SECONDS) or monotonic() > deadline
        ):
            worker.submit(self._copy_sink_state)  # for the next snapshot
            return self._state or {}
        self._copy_sink_state()
        return self._state or {}

    def _copy_sink_state(self) -> None:
        self._state = copy.deepcopy(self.sink.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._worker is not None:
            self._worker.wait(0, lambda: False)
        self._latest = None
        self._state = state
        if state:  # an empty state may mean that the sink was stuck before it could give one
            self.sink.load_state_dict(state)

    def wait_until_idle(self) -> None:
        if self._worker is not None:
            self._worker.wait(0, partial(self._worker.is_stuck, STUCK_SINK_SECONDS))

    def state_label(self) -> str:
        return label_of(self.sink)

    def rows_per_call(self) -> int:
        return self.sink.rows_per_call() if isinstance(self.sink, WantsRows) else 0

    def why_unable_to_branch(self, parent: Mapping[str, Any]) -> str | None:
        sink = self.sink
        return sink.why_unable_to_branch(parent) if isinstance(sink, ProtectsParent) else None

    def _queue(self, stage: str, tracker: Tracker, *arguments: Any) -> None:
        """Queue a call of one of the sink's stages, and raise the errors of earlier calls."""
        worker = self._worker
        assert worker is not None
        if isinstance(self.sink, WatchesTrainingThread):
            self.sink.watch_training_thread(tracker)
        changed, self._changed = self._changed, {}
        if self._latest is None or len(self._latest) <= _MOST_NAMES_TO_COPY:
            self._latest, changed = dict(tracker.latest), {}
        view = _TrackerView(tracker, self._latest)
        worker.submit(_call, getattr(self.sink, stage), view, changed, *arguments)
        if worker.unfinished > self._capacity + 1:  # the running call is not in the queue
            EmergencySaves.of(tracker).after_saves(tracker, self._wait_for_room)
        _raise_errors(worker)

    def _wait_for_room(self, tracker: Tracker) -> None:
        """Wait until the queue has room. If the sink seems stuck, save the run first."""
        worker = self._worker
        if worker is None:
            return
        limit = self._capacity + 1
        has_room = worker.wait(
            limit, lambda: SHUTDOWN.requested or worker.is_stuck(STUCK_SINK_SECONDS)
        )
        if not has_room:
            EmergencySaves.of(tracker).save_before_long_wait(tracker)
            worker.wait(limit, lambda: SHUTDOWN.requested)


def _call(method: Any, view: _TrackerView, changed: dict[str, Any], *arguments: Any) -> None:
    view.latest.update(changed)  # a copy for each call would cost as much as there are names
    method(view, *arguments)


def _raise_errors(worker: _Worker) -> None:
    raise_first([worker.errors.pop(0) for _ in range(len(worker.errors))])
