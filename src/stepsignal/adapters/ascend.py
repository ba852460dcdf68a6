"""Drop-in replacements for the two hooks of Huawei's ``npu_bridge``. Not yet run on an NPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from stepsignal.support.extras import require

require("tensorflow", extra="tensorflow")

import tensorflow as tf

from stepsignal.adapters.tensorflow.base_hook import RecordingHook
from stepsignal.adapters.tensorflow.graph import trains_or_takes_input, v1
from stepsignal.adapters.tensorflow.outfeed import Outfeed
from stepsignal.adapters.tensorflow.session.neighbours import Neighbours
from stepsignal.adapters.tensorflow.session.plan import Plan, Planner
from stepsignal.adapters.tensorflow.session.recorder import Recorder
from stepsignal.adapters.tensorflow.session.tensors import check_kind, is_collection
from stepsignal.progress import ascend_signal as signal
from stepsignal.sinks.output import Output
from stepsignal.support import checks
from stepsignal.support.lines import log_line
from stepsignal.tracker import Tracker

__all__ = ["NPUOutputTensorHook", "TellMeStepOrLossHook"]

# Both hooks act on every `session.run`, whether it trains or not. This phase records every run.
_EVERY_RUN = "predict"


class TellMeStepOrLossHook(RecordingHook):
    """Keeps ``STEP_NOW`` and ``LOSS_NOW`` current, for ``accelerate_train_mode``.

    ``step`` and ``loss`` are tensors or their names. ``total_step`` and ``final_loss`` are
    numbers.

    At least one of ``step`` and ``loss`` is needed. `stepsignal.AscendEnvironment` says how the
    runtime reads the variables.
    """

    def __init__(
        self, step: Any = None, total_step: Any = None, loss: Any = None, final_loss: Any = None
    ) -> None:
        if step is None and loss is None:
            raise ValueError("TellMeStepOrLossHook needs a step or a loss, got neither")
        tensors, start = {}, {}
        if step is not None:
            tensors[signal.STEP_NOW], start[signal.STEP_NOW] = step, "0"
        if loss is not None:
            tensors[signal.LOSS_NOW], start[signal.LOSS_NOW] = loss, str(signal.NO_LOSS_YET)
        if total_step is not None:
            start[signal.TOTAL_STEP] = signal.step_text("total_step", total_step)
        if final_loss is not None:
            start[signal.TARGET_LOSS] = signal.loss_text("final_loss", final_loss)
        for item in tensors.values():
            check_kind(item)
        super().__init__(tensors, None)
        for name, text in start.items():
            signal.publish(name, text)

    def _make_recorder(self, planner: Planner, neighbours: Neighbours) -> Recorder:
        return _SignalRecorder(planner, neighbours)


class _SignalRecorder(Recorder):
    """Publishes the step and the loss after each ``session.run``."""

    def __init__(self, planner: Planner, neighbours: Neighbours) -> None:
        tracker = Tracker([Output(self._publish, every=1)], handle_signals=False)
        super().__init__(tracker, planner, neighbours, _EVERY_RUN)
        step = planner.sources.get(signal.STEP_NOW)
        self._is_variable = isinstance(step, tf.Variable)
        self._step = planner.reads.variables[signal.STEP_NOW] if self._is_variable else step
        if step is not None and trains_or_takes_input(self._step):
            self._step = None

    def _attach_session(self, session: Any) -> dict[str, int]:
        position = super()._attach_session(session)
        self._read_step()
        return position

    def _record_failed_run(self) -> None:
        if self._running is not None:
            self._read_step()  # an on-device loop may have done some steps before it failed
        super()._record_failed_run()

    def _read_step(self) -> None:
        if self._step is not None:
            _publish_step(self.session.run(self._step))

    def _publish(self, rows: list[dict[str, Any]]) -> None:
        if self._step is not None and not self._is_variable:
            # The step is computed from a variable, so a fetch beside the train op may be stale.
            self._read_step()
        elif signal.STEP_NOW in rows[0]:
            _publish_step(rows[0][signal.STEP_NOW])
        if signal.LOSS_NOW in rows[0]:
            signal.publish_loss(rows[0][signal.LOSS_NOW])


def _publish_step(step: Any) -> None:
    signal.publish(signal.STEP_NOW, signal.step_text("the step", step))


class NPUOutputTensorHook(RecordingHook, v1.train.LoggingTensorHook):
    """Calls ``output_fn`` with a list of ``output_every_n_steps`` dicts, one per run.

    ``tensors`` is a dict from tag to tensor or name, an iterable of them, an `Outfeed`, which
    gives a dict per step of an on-device loop, or None for no calls. If
    ``output_every_n_steps`` is 0, there is one call, at the end.

    Unlike the hook of ``npu_bridge``, it delivers the last rows after an error, and leaves the list
    to ``output_fn``. Without ``output_fn``, it logs the rows.
    """

    def __init__(
        self,
        tensors: Any,
        dependencies: Any = None,
        output_fn: Callable[[list[dict[Any, Any]]], object] | None = None,
        output_every_n_steps: int = 0,
    ) -> None:
        self._tags: dict[str, Any] = {}
        self._is_off = tensors is None
        if not isinstance(tensors, Outfeed):
            tensors = () if tensors is None else tensors
            if not is_collection(tensors):
                raise TypeError(f"tensors must be a dict, a list or an Outfeed, got {tensors!r}")
            is_dict = isinstance(tensors, Mapping)
            pairs = tensors.items() if is_dict else ((item, item) for item in tensors)
            tensors = {}
            # The columns are numbered, because a tag may be any object, or a reserved name.
            for number, (tag, item) in enumerate(pairs):
                check_kind(item)
                self._tags[str(number)] = tag
                tensors[str(number)] = item
        RecordingHook.__init__(self, tensors, dependencies)
        self._output_fn = _log_rows if output_fn is None else output_fn
        checks.function("output_fn", self._output_fn)
        self._every = checks.whole_number("output_every_n_steps", output_every_n_steps, 0)

    def begin(self) -> None:
        if not self._is_off:
            super().begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        if not self._is_off:
            super().after_create_session(session, coord)

    def _make_recorder(self, planner: Planner, neighbours: Neighbours) -> Recorder:
        planner.require_ring()
        buffers = planner.ring.buffers if planner.ring else {}
        columns = {
            name: (self._tags[name], source.dtype) for name, source in planner.sources.items()
        }
        columns.update({f"_{tag}": (tag, buffer.dtype) for tag, buffer in buffers.items()})

        def tagged(row: dict[str, Any]) -> dict[Any, Any]:
            return {
                tag: _as_fetched(row[name], dtype)
                for name, (tag, dtype) in columns.items()
                if name in row
            }

        output = Output(lambda rows: self._output_fn(list(map(tagged, rows))), self._every)
        return _OutputRecorder(output, planner, neighbours, self._tags)


class _OutputRecorder(Recorder):
    """Records the tensors of `NPUOutputTensorHook`, and refuses one with an unfed placeholder."""

    def __init__(
        self, output: Output, planner: Planner, neighbours: Neighbours, tags: dict[str, Any]
    ) -> None:
        super().__init__(Tracker([output]), planner, neighbours, _EVERY_RUN)
        self.outfeed_prefix = "_"
        self._tags = tags

    def _on_missing(self, plan: Plan) -> None:
        tags = {
            name: str(getattr(self._tags[name], "name", self._tags[name])) for name in plan.missing
        }
        for name, placeholder in plan.missing.items():
            if placeholder is not None:
                raise ValueError(
                    f"the tensor {tags[name]!r} needs the placeholder {placeholder!r}, which this "
                    "run does not feed; feed it, or leave that tensor out"
                )
        self._note_missing(tags.values())


def _as_fetched(value: Any, dtype: Any) -> Any:
    """Return the value as ``session.run`` would give it, in the dtype of its tensor."""
    if dtype.base_dtype == tf.string:
        encode = np.frompyfunc(lambda text: text.encode("utf-8", "surrogateescape"), 1, 1)
        return encode(np.array(value, object))  # NumPy's string dtypes drop trailing NULs
    return np.array(value, dtype.as_numpy_dtype)[()]


def _log_rows(rows: list[dict[Any, Any]]) -> None:
    for row in rows:
        log_line(", ".join(f"{getattr(tag, 'name', tag)} = {value}" for tag, value in row.items()))
