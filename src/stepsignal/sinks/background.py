"""Runs a slow sink on a thread."""

from __future__ import annotations

import queue
import threading
from functools import partial
from typing import Any

from stepsignal.core.callback import Callback, Sink
from stepsignal.core.listeners import STAGES
from stepsignal.core.protocols import Labelled, WantsRows, label_of
from stepsignal.core.tracker import Tracker
from stepsignal.support import checks
from stepsignal.support.errors import attempt, raise_first

_MOST_ERRORS = 100
_AS_IT_WAS = ("step", "epoch", "batch", "phase", "stop_reason", "stop_requested", "trigger_row")
_NOT_IN_THE_BACKGROUND = frozenset(
    {"record", "record_loop", "report", "flush", "run", "state_dict", "safe_point", "at_safe_point"}
)


class _TrackerAsItWas:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self.latest = dict(tracker.latest)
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
        for stage in (*STAGES, "on_trigger"):
            if checks.overrides(sink, Callback, stage):
                setattr(self, stage, partial(self._queue, stage))

    def __enter__(self) -> Background:
        self.sink.__enter__()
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

    def state_dict(self) -> dict[str, Any]:
        self._drain()  # so that no snapshot is ahead of the sink
        return self.sink.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drain()
        self.sink.load_state_dict(state)

    def state_label(self) -> str:
        return label_of(self.sink)

    def rows_per_call(self) -> int:
        return self.sink.rows_per_call() if isinstance(self.sink, WantsRows) else 0

    def _drain(self) -> None:
        if self._calls is not None:
            self._calls.join()

    def _queue(self, stage: str, tracker: Tracker, *arguments: Any) -> None:
        assert self._calls is not None
        self._calls.put((getattr(self.sink, stage), _TrackerAsItWas(tracker), *arguments))
        self._raise_errors()

    def _work(self, calls: queue.Queue[Any]) -> None:
        for call in iter(calls.get, None):
            attempt(self._errors, *call)
            del self._errors[_MOST_ERRORS:]
            calls.task_done()

    def _raise_errors(self) -> None:
        raise_first([self._errors.pop(0) for _ in range(len(self._errors))])
