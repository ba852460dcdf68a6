"""Follows monitored sessions through nesting, recovery and crashes, with a recorder for each."""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack
from typing import Any, Callable, TypeVar

import tensorflow as tf

from stepsignal.adapters.hooking import replace
from stepsignal.adapters.tensorflow.estimator.loss import estimators_loss
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.session.neighbours import Neighbours, Relay
from stepsignal.adapters.tensorflow.session.plan import Planner
from stepsignal.adapters.tensorflow.session.recorder import Recorder
from stepsignal.adapters.tensorflow.session.tensors import listed

_Self = TypeVar("_Self", bound="RecordingHook")
_RECOVERABLE = (tf.errors.AbortedError, tf.errors.UnavailableError)


class _CloseNotice(threading.Thread):
    """A thread that is never started, and serves only to learn that a session is closing.

    A session that closes asks its threads whether they are alive. That call is all that a hook
    hears of a crash. It comes in the caller's own thread, while the session still works and the
    exception is being handled.
    """

    def __init__(self, coordinator: Any, notify: Callable[[BaseException | None], None]) -> None:
        super().__init__(name="stepsignal")
        self._coordinator = coordinator
        self._notify = notify

    def is_alive(self) -> bool:
        if self._coordinator.should_stop():
            self._notify(sys.exc_info()[1])
        return False


class RecordingHook(tf.compat.v1.train.SessionRunHook):
    """A hook that makes a recorder for each session, and passes that session's calls to it."""

    def __init__(self, tensors: Any, dependencies: Any) -> None:
        self._wanted = tensors
        self._dependencies = [] if dependencies is None else listed(dependencies)
        self._starting: Recorder | None = None
        self._recorders: list[Recorder] = []  # innermost last
        self._recovering: Recorder | None = None
        self._closed: dict[Recorder, BaseException | None] = {}

    def _make_recorder(self, planner: Planner, neighbours: Neighbours) -> Recorder:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for recorder in self._recorders[::-1]:
            self._close(recorder, error)

    def begin(self) -> None:
        if self._recovering is not None:  # its session never came back
            self._close(self._recovering, RuntimeError("the session was lost"))
        graph, neighbours = v1.get_default_graph(), Neighbours(self)
        if self._starting is not None and self._starting.neighbours.is_of_same_session(neighbours):
            return  # the hook is in the list twice
        loss = estimators_loss(graph) if neighbours.estimator_arguments else None
        planner = Planner(graph, self._wanted, self._dependencies, loss)
        self._starting = self._make_recorder(planner, neighbours)
        neighbours.relay_early(Relay(before_run=self._before_run, after_run=self._hold))
        neighbours.relay_late(Relay(end=self._end))

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._recorder_of(session) is not None:
            return  # the hook is in the list twice
        recorder, self._recovering = self._recovering, None
        if recorder is None:
            assert self._starting is not None
            recorder = self._starting
            recorder.open(session)
            self._recorders.append(recorder)
        else:
            recorder.reopen(session)
        if coord is not None:
            coord.register_thread(_CloseNotice(coord, lambda error: self._on_close(session, error)))
            if recorder.training:
                _obey_stops(coord, recorder)

    def before_run(self, run_context: Any) -> Any:
        recorder = self._recorder_of(run_context.session)
        if recorder is None or recorder.neighbours.has_early_relay:
            return None
        return recorder.before_run(run_context.original_args)

    def _before_run(self, run_context: Any) -> Any:
        recorder = self._recorder_of(run_context.session)
        return recorder and recorder.before_run(run_context.original_args)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        recorder = self._recorder_of(run_context.session)
        if recorder is not None:
            if not recorder.neighbours.has_early_relay:
                recorder.hold(run_values.results)
            recorder.after_run()

    def _hold(self, run_context: Any, run_values: Any) -> None:
        recorder = self._recorder_of(run_context.session)
        if recorder is not None:
            recorder.hold(run_values.results)

    def end(self, session: Any) -> None:
        recorder = self._recorder_of(session)
        if recorder is not None and not recorder.neighbours.has_late_relay:
            self._close(recorder, None)

    def _end(self, session: Any) -> None:
        recorder = self._recorder_of(session)
        if recorder is not None:
            self._close(recorder, None)

    def _recorder_of(self, session: Any) -> Recorder | None:
        for recorder in self._recorders:
            if recorder.session is session:
                return recorder
        return None

    def _on_close(self, session: Any, error: BaseException | None) -> None:
        recorder = self._recorder_of(session)
        if recorder is not None and isinstance(error, _RECOVERABLE):
            self._recovering = recorder
            recorder.suspend()
        elif recorder is not None:
            self._close(recorder, error)

    def _close(self, recorder: Recorder, error: BaseException | None) -> None:
        """Close a recorder, as soon as all the recorders that are nested in it have closed.

        Phases must end innermost first, but an abandoned ``predict`` closes its session only when
        it is garbage-collected.
        """
        self._closed.setdefault(recorder, error)
        if self._recovering is recorder:
            self._recovering = None
        while self._recorders and self._recorders[-1] in self._closed:
            innermost = self._recorders.pop()
            innermost.close(self._closed.pop(innermost))


def _obey_stops(coordinator: Any, recorder: Recorder) -> None:
    """Make ``should_stop()`` see a stop at once, also one that is requested between two runs."""
    stopped = coordinator.should_stop
    training_thread = threading.get_ident()

    def should_stop() -> bool:
        if stopped():
            return True
        if threading.get_ident() != training_thread or recorder.tracker.phase != "train":
            return False
        return recorder.must_stop()

    replace(ExitStack(), coordinator, "should_stop", should_stop)  # it ends with its session
