"""Keras's stages, as the tracker's."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import keras

from stepsignal.adapters.hooking import find_caller, replace, wrap
from stepsignal.adapters.keras.controls import KerasControls, optimizer_of, synced
from stepsignal.adapters.keras.taps import TAPS, Execution, Tap
from stepsignal.core.adapter import Adapter
from stepsignal.core.tracker import Tracker


class TrackerCallback(Adapter, keras.callbacks.Callback):
    """Records each step's own loss in ``fit``, and each batch's in ``evaluate``.

    It has no ``on_*_batch_end``, for which Keras would wait for the device at every step.
    """

    def __init__(self, tracker: Tracker) -> None:
        Adapter.__init__(self, tracker)
        keras.callbacks.Callback.__init__(self)
        self._tapped: set[str] = set()
        self._warned = False

    def _tap(self, kind: str, phase: str) -> None:
        if kind not in self._tapped:
            self._tapped.add(kind)
            self._undo.callback(self._tapped.discard, kind)
            tap = TAPS[keras.backend.backend()](self.model, kind, self._undo)
            wrap(self._undo, self.model, f"{kind}_function", partial(self._execute, tap, phase))

    def on_train_begin(self, logs: Any = None) -> None:
        self._end_stale_phases()
        tracker, model = self.tracker, self.model
        self._fitted, self._has_begun = model, False
        self._per_step = getattr(optimizer_of(model), "gradient_accumulation_steps", None) or 1
        callbacks = getattr(find_caller(keras.callbacks.CallbackList), "callbacks", ())
        self._resumed = self._begin_training(
            model,
            step=tracker.step or _counter(model.optimizer, "iterations"),
            total_steps=self._steps_in(self.params["epochs"]),
            controls=KerasControls(model, callbacks),
        )
        replace(self._undo, tracker, "_before_native", partial(synced, model))
        self._to_skip = tracker.batch if self._resumed else 0
        if self._resumed:
            replace(self._undo, model, "_initial_epoch", tracker.epoch)
        self._open_group()
        self._tap("train", "train")

    def _open_group(self) -> None:
        """The optimizer may already have taken in micro-batches, whose losses are unknown."""
        taken = _counter(optimizer_of(self._fitted), "_iterations") % self._per_step
        self._group: list[Any] = [None] * taken

    def _steps_in(self, epochs: int) -> int | None:
        batches = self.params.get("steps")
        return None if batches is None else int(batches * epochs // self._per_step)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not (self._has_begun or self._resumed):  # only now is initial_epoch known
            self._move_to_epoch(epoch)
        self._has_begun, self._batches = True, 0
        self.tracker.begin_epoch()

    def _move_to_epoch(self, epoch: int) -> None:
        tracker = self.tracker
        step = tracker.step
        if epoch and epoch != tracker.epoch:  # another callback may have restored the optimizer
            step = self._steps_in(epoch) or _counter(self._fitted.optimizer, "iterations") or step
        self._open_group()
        left = self._steps_in(self.params["epochs"] - epoch)
        tracker.begin("train", step=step, epoch=epoch or None, total_steps=left and step + left)
        tracker.end()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._batches >= self._to_skip:
            self.tracker.begin_step()

    def _execute(self, tap: Tap, phase: str, original: Any, *args: Any) -> Any:
        if self.tracker.phase != phase:  # some other callback evaluates
            return original(*args)
        if phase == "train" and self._batches < self._to_skip:
            result = tap.skip(*args)
            self._batches += self._fitted.steps_per_execution
            return result
        try:
            execution = tap.run(*args)
            self._record(execution, phase)
        except BaseException as error:  # Keras tells its callbacks nothing of one
            if not isinstance(error, StopIteration) and type(error).__name__ != "OutOfRangeError":
                self._end_phases(error)
            raise
        return execution.result

    def _record(self, execution: Execution, phase: str) -> None:
        _, logs, count, losses = execution
        last = self._known_values(logs) if losses is None else {}
        if phase == "train":
            self._batches += count
            if self._per_step > 1:
                count, losses = self._join_micro_batches(count, losses)
            self._set_batch(self._batches, before_record=count > 0)
        each = {} if losses is None else {"loss": losses}
        if count == 1:
            self.tracker.record({**each, **last})
        elif count:
            self.tracker.record_loop(count, each, last)
        if phase == "train":
            self._pass_on_stop()

    def _join_micro_batches(self, count: int, losses: Any) -> tuple[int, Any]:
        """Return how many steps are now complete, and their mean losses."""
        self._group += (
            [losses] * count if losses is None or count == 1 else keras.ops.unstack(losses)
        )
        means = []
        while len(self._group) >= self._per_step:
            group, self._group = self._group[: self._per_step], self._group[self._per_step :]
            known = [loss for loss in group if loss is not None]
            means.append(sum(known) / len(known) if known else None)
        if losses is None or not means:
            return len(means), None
        return len(means), keras.ops.stack(means) if means[1:] else means[0]

    def _known_values(self, logs: dict[str, Any]) -> dict[str, Any]:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "this model's step does not update one Mean metric named 'loss', so its own loss "
                "is unknown; its logs, which may be running means, are recorded as 'logged/...'",
                stacklevel=2,
            )
        return self._recordable({f"logged/{name}": value for name, value in logs.items()})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._to_skip = 0
        size = self.params.get("steps")
        if not self._fitted.stop_training or (size and self._batches >= size):
            self.tracker.end_epoch()
        self._pass_on_stop()

    def _pass_on_stop(self) -> None:
        if self.tracker.stop_reason is not None:
            self._fitted.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        self._end_phases(None)

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin_phase("eval", self.model)
        self._tap("test", "eval")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.tracker.begin_step()

    def on_test_end(self, logs: Any = None) -> None:
        self._report_evaluation(logs or {})
        self._end_phase()


def _counter(optimizer: Any, name: str) -> int:
    return int(keras.ops.convert_to_numpy(getattr(optimizer, name, 0)))
