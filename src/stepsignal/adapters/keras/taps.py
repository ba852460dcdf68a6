"""Gets each batch's own loss out of a compiled step, on its way into Keras's running mean.

A tap adds no variable to the model, so whatever is saved meanwhile is unchanged.
"""

from __future__ import annotations

from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

import keras
from keras import ops

from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.keras import internals

_LOSS = "stepsignal/loss"


class Execution(NamedTuple):
    result: Any  # what Keras expects of the call
    logs: dict[str, Any]
    batches: int
    losses: Any  # a scalar for one batch, else one for each; None if the step hides them


class Tap:
    """Has its own compiled function for ``kind``, which is "train" or "test"."""

    def __init__(self, model: Any, kind: str, undo: ExitStack) -> None:
        self._model = model
        self._size = model.steps_per_execution
        self._seen: list[Any] | None = None  # a list only while a step runs or is traced
        for metric in model.metrics:
            if metric.name == "loss" and isinstance(metric, keras.metrics.Mean):
                wrap(undo, metric, "update_state", self._update_state)
        original = getattr(model, f"{kind}_step")
        with ExitStack() as building:
            replace(building, model, f"{kind}_step", lambda *args: self._step(original, *args))
            replace(building, model, f"{kind}_function", None)
            self._prepare(building)
            getattr(model, f"make_{kind}_function")()
            self._function = getattr(model, f"{kind}_function")

    def _prepare(self, building: ExitStack) -> None:
        """Whatever the backend needs before the function is made."""

    def _update_state(self, original: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if self._seen is not None:
            self._seen.append(values)
        return original(values, *args, **kwargs)

    def _call(self, step: Any, *args: Any) -> tuple[Any, Any]:
        """Return the step's result, and its loss if there was exactly one."""
        self._seen = []
        result = step(*args)
        seen, self._seen = self._seen, None
        if len(seen) != 1:
            return result, None
        loss = ops.stop_gradient(ops.convert_to_tensor(seen[0]))
        return result, ops.mean(ops.cast(loss, keras.backend.result_type(loss.dtype, "float32")))

    def _step(self, original: Any, *args: Any) -> Any:
        logs, loss = self._call(original, *args)
        return logs if loss is None else {**logs, _LOSS: loss}

    def run(self, *args: Any) -> Execution:
        raise NotImplementedError

    def skip(self, *args: Any) -> Any:
        """Use up one call's batches without training, and return what Keras expects."""
        raise NotImplementedError


class TorchTap(Tap):
    def run(self, *args: Any) -> Execution:
        each = [dict(self._function([batch])) for batch in args[0]]
        losses = [logs.pop(_LOSS) for logs in each if _LOSS in logs]
        joined = None if len(losses) < len(each) else ops.stack(losses) if each[1:] else losses[0]
        return Execution(each[-1], each[-1], len(each), joined)

    def skip(self, *args: Any) -> Any:
        return {}


class JaxTap(Tap):
    def _prepare(self, building: ExitStack) -> None:
        internals.keep_every_steps_logs(building, self._model)

    def _step(self, original: Any, *args: Any) -> Any:
        (logs, state), loss = self._call(original, *args)
        logs = logs if loss is None else {**logs, _LOSS: loss}
        if self._size > 1:  # an axis to join the steps along, and a mark to count them by
            logs = keras.tree.map_structure(
                lambda one: ops.expand_dims(one, 0), (logs, ops.zeros(()))
            )
        return logs, state

    def run(self, *args: Any) -> Execution:
        logs, state = self._function(*args)
        # The old state is donated. Keras notes the new one too, but only after callbacks may act.
        internals.note_jax_state(self._model, state)
        logs, marks = logs if self._size > 1 else (logs, [0])
        losses = logs.pop(_LOSS, None)
        if self._size > 1:
            logs = keras.tree.map_structure(lambda one: one[-1], logs)
            losses = losses[0] if losses is not None and len(marks) == 1 else losses
        return Execution((logs, state), logs, len(marks), losses)

    def skip(self, *args: Any) -> Any:
        state, iterator = args
        next(iterator)
        return {}, state


class TensorFlowTap(Tap):
    """Its loop hands out only the last step's logs, so the losses go through variables."""

    def _prepare(self, building: ExitStack) -> None:
        import tensorflow as tf

        self._is_hidden = False
        with self._model.distribute_strategy.scope():
            kinds = tf.VariableAggregation
            self._ring = tf.Variable(
                tf.zeros([self._size], "float64"), False, aggregation=kinds.MEAN
            )
            self._count = tf.Variable(0.0, False, aggregation=kinds.MEAN)

    def _step(self, original: Any, *args: Any) -> Any:
        if self._size == 1:
            return super()._step(original, *args)
        logs, loss = self._call(original, *args)
        self._is_hidden = loss is None
        self._count.assign_add(1.0)
        if loss is not None:
            self._ring.assign(ops.concatenate([self._ring[1:], ops.cast(loss, "float64")[None]]))
        return logs

    def run(self, *args: Any) -> Execution:
        logs = dict(self._function(*args))
        if self._size == 1:
            return Execution(logs, logs, 1, logs.pop(_LOSS, None))
        count = int(self._count.numpy())  # Keras has just waited to learn whether any step ran
        self._count.assign(0.0)
        losses = self._ring[-count:] if count > 1 else self._ring[-1]
        return Execution(logs, logs, count, None if self._is_hidden else losses)

    def skip(self, *args: Any) -> Any:
        if not list(islice(args[0], self._size)):
            raise StopIteration
        return {}


TAPS: dict[str, type[Tap]] = {"tensorflow": TensorFlowTap, "torch": TorchTap, "jax": JaxTap}
