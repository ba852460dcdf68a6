"""Saves, loads and steers the variables of a session."""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator, Mapping, Sequence

from stepsignal.adapters.replaying import non_finite_among
from stepsignal.adapters.settings import SHORT_NAMES, constant_setting, unknown_setting
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.checkpoints import Checkpoints
from stepsignal.adapters.tensorflow.data import curricula_in
from stepsignal.adapters.tensorflow.graph import (
    ancestors,
    draws_at_random,
    handle_of,
    increments_of,
    v1,
)
from stepsignal.core.controls import Controls
from stepsignal.core.protocols import OutlivesTraining
from stepsignal.support.errors import logger

_APPLY = re.compile(r"(Resource)?(Sparse)?Apply")
_ALIASES = {"alpha": "lr", **SHORT_NAMES}
_CLOSED = "its training session is closed"
_SETTINGS = ("lr", "eps", "rho", "momentum", "beta1", "beta2", "l1", "l2")
_STATISTICS = re.compile(r"moving_(mean|variance)$|/ExponentialMovingAverage$")


class SessionControls(Controls, OutlivesTraining):
    """With ``outlives_session``, the newest checkpoint stands in for a session that has closed."""

    def __init__(
        self, session: Any, checkpoints: Checkpoints | None, outlives_session: bool
    ) -> None:
        self._checkpoints = checkpoints
        self.stand_in = checkpoints if outlives_session else None
        self.session = session
        self._graph = session.graph
        self._savers: dict[bool, Any] = {}

    @contextmanager
    def _opened(self, to_change: bool = False) -> Iterator[Any]:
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
        variables = self._variables_behind(name)
        with self._opened(to_change=factor != 1) as session:
            for variable in variables:
                value = session.run(variable) * factor
                session.run(variable.initializer, {variable.initializer.inputs[1]: value})

    def _variables_behind(self, name: str) -> list[Any]:
        trainable = self._ops_in("trainable_variables")
        adjustable = {
            op: one
            for op, one in self._ops_in("variables").items()
            if op not in trainable
            and (one.dtype.is_floating and one.shape.ndims == 0 and not increments_of(one))
        }
        named = {_ALIASES.get(op.name, op.name): op for op in adjustable}
        inputs, wanted = _optimizer_inputs(self._graph), _ALIASES.get(name, name)
        if wanted not in inputs and wanted not in named:
            raise unknown_setting(name, {*inputs, *named})
        uses = [ancestors([tensor]).intersection(adjustable) for tensor in inputs[wanted]]
        if not all(uses):
            raise constant_setting(name, "give the optimizer a tf.Variable(..., trainable=False)")
        if all(named.get(wanted) in use for use in uses):
            return [adjustable[named[wanted]]]
        found = set().union(*uses)
        if any(len(use) > 1 for use in uses):
            names = sorted(op.name for op in found)
            raise ValueError(f"{name!r} depends on the variables {names}; name one of them")
        return [adjustable[op] for op in found]

    def snapshot_file_name(self) -> str:
        return "model.ckpt"

    def learning_rates(self) -> Sequence[float]:
        try:
            variables = sorted(self._variables_behind("lr"), key=lambda one: one.name)
        except ValueError:  # a constant is in no snapshot, so the script's own stands
            return []
        with self._opened() as session:
            return [float(rate) for rate in session.run(variables)]

    def find_non_finite(self) -> Mapping[str, float]:
        variables = {op.name: one for op, one in self._ops_in("variables").items()}
        with self._opened() as session:
            return non_finite_among(session.run(variables).items())

    def save(self, path: str) -> None:
        with self._opened() as session:
            self._saver(False).save(session, path, write_meta_graph=False, write_state=False)

    def load(self, path: str) -> None:
        is_saveable = bool(self._graph.get_collection(v1.GraphKeys.SAVEABLE_OBJECTS))
        curricula = [] if is_saveable else curricula_in(self._graph)
        with self._opened(to_change=True) as session:
            self._saver(False).restore(session, path)
            session.run(curricula)  # they may have read the step that was there before
        operations = self._graph.get_operations()
        iterators = sum(op.type.startswith("IteratorGetNext") for op in operations)
        if iterators > len(curricula) and not is_saveable:
            logger.warning("the input's position is not restored, since no iterator is saveable")
        steps = ancestors([op for op in operations if _APPLY.match(op.type)])
        if any(draws_at_random(op.type) for op in steps):
            logger.warning("the state of the graph's random ops, as in dropout, is not restored")

    def load_weights(self, path: str) -> None:
        with self._opened(to_change=True) as session:
            self._saver(True).restore(session, path)

    def _saver(self, weights_only: bool) -> Any:
        """Built at first use, so that a run with no snapshots has no such ops."""
        if weights_only not in self._savers:
            variables = self._weights() if weights_only else None
            with internals.reopened(self._graph):
                self._savers[weights_only] = v1.train.Saver(variables, max_to_keep=None)
        return self._savers[weights_only]

    def _weights(self) -> list[Any]:
        weights = {*self._ops_in("trainable_variables"), *self._ops_in("model_variables")}
        everything = self._ops_in("variables").items()
        return [one for op, one in everything if op in weights or _STATISTICS.search(op.name)]

    def _ops_in(self, collection: str) -> dict[Any, Any]:
        return {handle_of(one).op: one for one in self._graph.get_collection(collection)}

    def why_unable(self, operation: str) -> str | None:
        has_stand_in = self.session is None and self.stand_in and self.stand_in.can_stand_in()
        return _CLOSED if self.session is None and not has_stand_in else None


def _optimizer_inputs(graph: Any) -> dict[str, set[Any]]:
    """The tensors from which the graph's update ops take each setting."""
    inputs = defaultdict(set)
    for op in graph.get_operations():
        if _APPLY.match(op.type):
            for argument, tensor in zip(op.op_def.input_arg, op.inputs):
                setting = _ALIASES.get(argument.name, argument.name)
                if setting in _SETTINGS:
                    inputs[setting].add(tensor)
    return inputs
