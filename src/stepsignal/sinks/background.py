"""Runs a slow sink on a thread."""

from __future__ import annotations

import queue
import threading
from functools import partial
from typing import Any

from stepsignal.core.callback import Callback, Sink
from stepsignal.core.listeners import STAGES
from stepsignal.core.protocols import Labelled, WantsRows, WatchesTrainingThread, label_of
from stepsignal.core.tracker import Tracker
from stepsignal.process.interrupts import uninterrupted
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.support import checks
from stepsignal.support.errors import attempt, raise_first

_MOST_ERRORS = 100
_MOST_NAMES_TO_COPY = 256
_AS_IT_WAS = ("step", "epoch", "batch", "phase", "stop_reason", "stop_requested", "trigger_row")
_NOT_IN_THE_BACKGROUND = frozenset(
    {"record", "record_loop", "add", "discard", "report", "flush"}
    | {"run", "state_dict", "safe_point", "at_safe_point"}
)


class _TrackerAsItWas:
    def __init__(self, tracker: Tracker, latest: dict[str, Any]) -> None:
        self._tracker = tracker
        self.latest = latest
        for name in _AS_IT_WAS:
            setattr(self, name, getattr(tracker, name))

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_IN_THE_BACKGROUND:
            raise AttributeError(f"a sink in the background cannot call tracker.{name}")
        return getattr(self._tracker, name)


class Background(Sink, Labelled, WantsRows):
    """Runs ``sink`` on a thread, in order. Training waits while ``capacity`` calls are queued.

    The sink's errors are raised in the training thread, at the next call or at the end.
    """

    def __init__(self, sink: Sink, capacity: int = 16) -> None:
        checks.instance("sink", sink, Sink)
        self.sink = sink
        self.priority, self.trigger = sink.priority, sink.trigger
        self._capacity = checks.whole_number("capacity", capacity, 1)
        self._calls: queue.Queue[Any] | None = None
        self._errors: list[BaseException] = []
        self._stages = {
            stage for stage in (*STAGES, "on_trigger") if checks.overrides(sink, Callback, stage)
        }
        for stage in self._stages - {"on_window"}:
            setattr(self, stage, partial(self._queue, stage))
        watches = isinstance(sink, WatchesTrainingThread)
        if watches and not checks.overrides(sink, WatchesTrainingThread, "on_step_end"):
            vars(self)["on_step_end"] = sink.on_step_end
        self._latest: dict[str, Any] | None = None  # the thread's copy
        self._changed: dict[str, Any] = {}

    def __enter__(self) -> Background:
        self.sink.__enter__()
        self._latest = None
        self._calls = queue.Queue(self._capacity)
        self._thread = threading.Thread(
            target=self._work, args=(self._calls,), name="stepsignal-sink", daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *details: Any) -> None:
        calls, self._calls = self._calls, None
        if calls is not None:
            calls.put(None)
            self._thread.join()
        attempt(self._errors, self.sink.__exit__, *details)
        self._raise_errors()

    def on_window(self, tracker: Tracker, window: Window) -> None:
        latest = tracker.latest
        if window.phase in STEERING_PHASES and len(latest) > _MOST_NAMES_TO_COPY:
            self._changed.update((name, latest[name]) for name in window.names if name in latest)
        if "on_window" in self._stages:
            self._queue("on_window", tracker, window)

    def state_dict(self) -> dict[str, Any]:
        self._drain()  # so that no snapshot is ahead of the sink
        return self.sink.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drain()
        self._latest = None
        self.sink.load_state_dict(state)

    def state_label(self) -> str:
        return label_of(self.sink)

    def rows_per_call(self) -> int:
        return self.sink.rows_per_call() if isinstance(self.sink, WantsRows) else 0

    @uninterrupted  # a Ctrl-C inside a Queue's method can leave it locked for good
    def _drain(self) -> None:
        if self._calls is not None:
            self._calls.join()

    @uninterrupted
    def _queue(self, stage: str, tracker: Tracker, *arguments: Any) -> None:
        assert self._calls is not None
        if isinstance(self.sink, WatchesTrainingThread):
            self.sink.look_around(tracker)
        changed, self._changed = self._changed, {}
        if self._latest is None or len(self._latest) <= _MOST_NAMES_TO_COPY:
            self._latest, changed = dict(tracker.latest), {}
        call = (getattr(self.sink, stage), _TrackerAsItWas(tracker, self._latest), *arguments)
        self._calls.put((self._latest, changed, call))
        self._raise_errors()

    def _work(self, calls: queue.Queue[Any]) -> None:
        for latest, changed, call in iter(calls.get, None):
            latest.update(changed)  # a copy for each call would cost as much as there are names
            attempt(self._errors, *call)
            del self._errors[_MOST_ERRORS:]
            calls.task_done()

    def _raise_errors(self) -> None:
        raise_first([self._errors.pop(0) for _ in range(len(self._errors))])
