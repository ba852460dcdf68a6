"""Saves, loads and steers the variables of a session."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from stepsignal.adapters.replaying import non_finite_among
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.checkpoints import Checkpoints
from stepsignal.adapters.tensorflow.data import curricula_in
from stepsignal.adapters.tensorflow.graph import (
    ancestors,
    draws_at_random,
    is_optimizer_op,
    trains_or_takes_input,
    v1,
    variables_in,
)
from stepsignal.adapters.tensorflow.plan import Planner
from stepsignal.adapters.tensorflow.settings import given_settings, sources_of, variables_behind
from stepsignal.adapters.tensorflow.variables import running_state_of, trained_state_of, weights_of
from stepsignal.controls import Controls
from stepsignal.support.errors import logger

_CLOSED = "its training session is closed"


class SessionControls(Controls):
    """Controls over a session's variables.

    With ``outlives_session``, the newest checkpoint stands in for the session once it has closed.
    """

    def __init__(
        self,
        session: Any,
        planner: Planner,
        checkpoints: Checkpoints | None,
        outlives_session: bool,
    ) -> None:
        self._checkpoints = checkpoints
        self.stand_in = checkpoints if outlives_session else None
        self.session = session
        self._graph = session.graph
        self._planner = planner
        self._savers: dict[Any, Any] = {}
        self._settings: tuple[dict[str, Any], dict[str, Any]] | None = None

    @contextmanager
    def _opened(self, to_change: bool = False) -> Iterator[Any]:
        """Yield the training session, or one that holds the newest checkpoint if it has closed."""
        with ExitStack() as stack:
            session = self.session
            if session is None:
                if self.stand_in is None or not self.stand_in.can_stand_in():
                    raise RuntimeError(f"the model cannot be reached: {_CLOSED}")
                session = stack.enter_context(self.stand_in.opened())
            stack.enter_context(self._graph.as_default())  # the caller may be in eager mode
            yield session
            if to_change and self._checkpoints is not None:
                self._checkpoints.note_change()

    def scale(self, name: str, factor: float) -> None:
        variables = variables_behind(self._graph, name)
        with self._opened(to_change=factor != 1) as session:
            for variable in variables:
                value = session.run(variable) * factor
                session.run(variable.initializer, {variable.initializer.inputs[1]: value})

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
        return (
            None
            if trains_or_takes_input(source) or self.session is None
            else self.session.run(source)
        )

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def learning_rates(self) -> Sequence[float]:
        try:
            variables = sorted(variables_behind(self._graph, "lr"), key=lambda rate: rate.name)
        except ValueError:  # a constant rate is in no snapshot, so the script's value holds
            return []
        with self._opened() as session:
            return [float(rate) for rate in session.run(variables)]

    def optimizer_settings(self) -> Mapping[str, Any]:
        constants, variables = self._given_settings()
        with self._opened() as session:
            return {
                **constants,
                **{name: float(value) for name, value in session.run(variables).items()},
            }

    def set_optimizer_settings(self, settings: Mapping[str, Any]) -> None:
        """Assign the settings that are variables.

        Constants are in no snapshot, so they already have the script's values.
        """
        with self._opened(to_change=True) as session:
            _, variables = self._given_settings()
            for name, variable in variables.items():
                if name in settings:
                    session.run(
                        variable.initializer, {variable.initializer.inputs[1]: settings[name]}
                    )

    def _given_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._settings = self._settings or given_settings(self._graph)
        return self._settings

    def find_non_finite(self) -> Mapping[str, float]:
        variables = {op.name: variable for op, variable in trained_state_of(self._graph).items()}
        with self._opened() as session:
            return non_finite_among(session.run(variables).items())

    def save(self, path: str) -> None:
        with self._opened() as session:
            self._saver(None).save(session, path, write_meta_graph=False, write_state=False)

    def load(self, path: str) -> None:
        is_saveable = bool(self._graph.get_collection(v1.GraphKeys.SAVEABLE_OBJECTS))
        curricula = [] if is_saveable else curricula_in(self._graph)
        with self._opened(to_change=True) as session:
            self._saver(None).restore(session, path)
            session.run(
                curricula
            )  # restart them, as they may have read the step before the restore
        operations = self._graph.get_operations()
        iterators = sum(op.type.startswith("IteratorGetNext") for op in operations)
        if iterators > len(curricula) and not is_saveable:
            logger.warning(
                "the input's position is not restored, since no iterator is saveable; "
                "make it so, or choose batches by the step"
            )
        training_ops = ancestors(filter(is_optimizer_op, operations))
        if any(draws_at_random(op.type) for op in training_ops):
            logger.warning(
                "the state of the graph's random ops, as in dropout, is not restored; "
                "use stateless ops, seeded by the step"
            )

    def load_weights(self, path: str) -> None:
        with self._opened(to_change=True) as session:
            self._saver(weights_of).restore(session, path)

    def roll_back(self, path: str) -> None:
        local = variables_in(self._graph, v1.GraphKeys.LOCAL_VARIABLES)
        with self._opened(to_change=True) as session:
            self._saver(running_state_of).restore(session, path)
            if session is self.session:
                # No checkpoint holds local variables, but they may hold sums of bad gradients.
                values = session.run(list(local.values()))
                broken = non_finite_among(zip(local, values))
                session.run([local[op].initializer for op in broken])

    def _saver(self, choose: Callable[[Any], dict[Any, Any]] | None) -> Any:
        """Return a saver of the variables that ``choose`` picks, or of all if it is None.

        It is built at first use, so that a run without snapshots adds no such ops to the graph.
        """
        if choose not in self._savers:
            variables = None if choose is None else list(choose(self._graph).values())
            with internals.reopened(self._graph):
                self._savers[choose] = v1.train.Saver(variables, max_to_keep=None)
        return self._savers[choose]

    def why_unable(self, operation: str) -> str | None:
        is_open = self.session is not None or (self.stand_in and self.stand_in.can_stand_in())
        return super().why_unable(operation) if is_open else _CLOSED
