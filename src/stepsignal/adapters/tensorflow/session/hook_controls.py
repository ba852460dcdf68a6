"""The controls that the hook brings to a monitored session."""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from typing import Any, ContextManager, Iterable, Iterator

import tensorflow as tf

from stepsignal.adapters.tensorflow.graph import trains_or_takes_input
from stepsignal.adapters.tensorflow.session.checkpoints import Checkpoints
from stepsignal.adapters.tensorflow.session.controls import GraphControls
from stepsignal.adapters.tensorflow.session.plan import Planner
from stepsignal.adapters.tensorflow.session.settings import sources_of
from stepsignal.adapters.tensorflow.session.variables import iterators_of
from stepsignal.support.errors import logger

_CLOSED = "its training session is closed"


class HookControls(GraphControls):
    """They read settings in the step's own run, and tell the session's checkpoints of changes."""

    def __init__(self, session: Any, planner: Planner, checkpoints: Checkpoints | None) -> None:
        super().__init__(session)
        self._planner, self._checkpoints = planner, checkpoints
        self._target = session.sess_str  # it is empty for a session in this process

    def use_session(self, session: Any) -> None:
        """Follow a recovery to its new session, or with None the session's end."""
        self.session = session
        if self._checkpoints is not None:
            self._checkpoints.session = session

    def _is_within_reach(self) -> bool:
        return self.session is not None

    def _reached(self) -> ContextManager[Any]:
        return nullcontext(self.session)

    @contextmanager
    def _opened(self, to_change: bool = False) -> Iterator[Any]:
        if not self._is_within_reach():
            raise RuntimeError(f"the model cannot be reached: {_CLOSED}")
        with self._reached() as session, self._graph.as_default():  # the caller may be eager
            yield session
            if to_change and self._checkpoints is not None:
                self._checkpoints.is_outdated = True

    def _iterators_to_leave(self, path: str) -> Iterable[Any]:
        """Return those that the session has restored. In 1.15, a second restore corrupts them."""
        iterators = iterators_of(self._graph).values()
        if not (iterators and self._checkpoints and tf.__version__.startswith("1.")):
            return ()
        step = self._checkpoints.step
        if tf.train.load_variable(path, self._planner.ops.global_step.op.name) == step:
            return iterators
        if step:
            logger.warning("the input's position is not restored, and stays that of step %d", step)
        return iterators if step else ()

    def get(self, name: str) -> Any:
        """Return a setting's value. After the first call, each step's own run fetches it."""
        planner = self._planner
        if planner.used and name in planner.used:
            return planner.used[name]
        if name not in planner.settings:
            planner.watch(name, sources_of(self._graph, name))
        source = next(iter(planner.settings[name].values()))
        if not tf.is_tensor(source):
            return source
        is_readable = self.session is not None and not trains_or_takes_input(source)
        return self.session.run(source) if is_readable else None

    def why_unable(self, operation: str) -> str | None:
        return super().why_unable(operation) if self._is_within_reach() else _CLOSED
