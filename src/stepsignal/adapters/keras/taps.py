"""Gets each batch's own loss out of a compiled step, on its way into Keras's running mean.

A tap adds no variable to the model, so whatever is saved meanwhile is unchanged.
"""

from __future__ import annotations

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library, batches_per_call

LOSS = "stepsignal/loss"


class Execution(NamedTuple):
    """The outcome of one call of a compiled function, which may run several batches."""

    result: Any  # what Keras expects the call to return
    logs: dict[str, Any]
    batches: int
    losses: Any  # a scalar for one batch, a vector for several, or None if the step hides them


class Tap:
    """Compiles its own copy of the model's function, which also gives out each batch's loss.

    ``kind`` says which function that is, and is "train" or "test".
    """

    def __init__(self, library: Library, model: Any, kind: str, undo: ExitStack) -> None:
        self._library, self._model = library, model
        self._size = batches_per_call(model)
        self._thread: Any = SimpleNamespace()  # its `seen` is a list while a step runs or is traced
        for metric in library.metrics_of(model):
            if metric.name == "loss" and isinstance(metric, library.keras.metrics.Mean):
                wrap(undo, metric, "update_state", self._update_state)
        self._step_name = "train_step" if kind == "train" else "test_step"
        name = internals.FUNCTIONS[kind]
        self._own_step = self._tapped(getattr(model, self._step_name))
        with ExitStack() as building:
            replace(building, model, self._step_name, self._own_step)
            for made in filter(vars(model).__contains__, (name, "train_tf_function")):
                building.callback(setattr, model, made, getattr(model, made))
            self._prepare(building)
            (model.make_train_function if kind == "train" else model.make_test_function)(force=True)
            self._function = getattr(model, name)

    def _prepare(self, building: ExitStack) -> None:
        """Do whatever the backend needs before the function is made."""

    def _tapped(self, original: Any) -> Any:
        return lambda *args: self._step(original, *args)

    def _execute(self, *args: Any) -> Any:
        """Call our function with our step in the model, since older releases look it up late."""
        own, name = vars(self._model), self._step_name
        before, own[name] = own.get(name), self._own_step
        try:
            return self._function(*args)
        finally:
            if before is None:
                del own[name]
            else:
                own[name] = before

    def _update_state(self, original: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        seen = getattr(self._thread, "seen", None)
        if seen is not None:
            seen.append(self._noted(values, args[0] if args else kwargs.get("sample_weight")))
        return original(values, *args, **kwargs)

    def _noted(self, values: Any, weight: Any) -> Any:
        """Return what to keep of one update of the loss metric."""
        return values

    def _call(self, step: Any, *args: Any) -> tuple[Any, Any]:
        """Return the step's result, and its loss if it has shown one."""
        self._thread.seen = []
        result = step(*args)
        seen, self._thread.seen = self._thread.seen, None
        return result, self._loss_among(seen, args[-1]) if seen else None

    def _loss_among(self, seen: list[Any], batch: Any) -> Any:
        """Return the first loss that the step has shown.

        A second loss would have been computed at other weights, as in sharpness-aware minimization
        (SAM).
        """
        ops, backend = self._library.ops, self._library.keras.backend
        loss = ops.stop_gradient(ops.convert_to_tensor(seen[0]))
        return ops.mean(ops.cast(loss, backend.result_type(loss.dtype, "float32")))

    def _step(self, original: Any, *args: Any) -> Any:
        logs, loss = self._call(original, *args)
        return logs if loss is None else {**logs, LOSS: loss}

    def run(self, *args: Any) -> Execution:
        """Run one call of the function, with the arguments that Keras has given."""
        raise NotImplementedError


class TorchTap(Tap):
    """The tap for PyTorch. It runs a call's batches one by one, to see each batch's logs."""

    def run(self, *args: Any) -> Execution:
        each = [dict(self._execute([batch])) for batch in args[0]]
        losses = [logs.pop(LOSS) for logs in each if LOSS in logs]
        joined = None
        if len(losses) == len(each):
            joined = self._library.ops.stack(losses) if each[1:] else losses[0]
        return Execution(each[-1], each[-1], len(each), joined)


class JaxTap(Tap):
    """The tap for JAX. The losses leave the compiled function among its logs."""

    def _prepare(self, building: ExitStack) -> None:
        if self._size > 1:
            internals.keep_every_steps_logs(building, self._model)

    def _step(self, original: Any, *args: Any) -> Any:
        (logs, state), loss = self._call(original, *args)
        logs, keras = logs if loss is None else {**logs, LOSS: loss}, self._library.keras
        if self._size > 1:  # add an axis to join the steps along, and a zero to count them by
            logs = keras.tree.map_structure(
                lambda one: keras.ops.expand_dims(one, 0), (logs, keras.ops.zeros(()))
            )
        return logs, state

    def run(self, *args: Any) -> Execution:
        logs, state = self._function(*args)
        # The old state's buffers were donated. Keras stores the new state too, but only after
        # the tracker's callbacks may have used the model.
        internals.note_jax_state(self._model, state)
        logs, counters = logs if self._size > 1 else (logs, [0])
        losses = logs.pop(LOSS, None)
        if self._size > 1:
            logs = self._library.keras.tree.map_structure(lambda one: one[-1], logs)
            losses = losses[0] if losses is not None and len(counters) == 1 else losses
        return Execution((logs, state), logs, len(counters), losses)
