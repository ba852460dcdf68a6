"""Keras's stages, as the tracker's."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import keras

from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.controls import KerasControls, optimizer_of, synced
from stepsignal.adapters.keras.taps import TAPS, Execution, Tap
from stepsignal.core.tracker import Tracker
from stepsignal.support.callers import find_caller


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
            self.undo.callback(self._tapped.discard, kind)
            tap = TAPS[keras.backend.backend()](self.model, kind, self.undo)
            wrap(self.undo, self.model, f"{kind}_function", partial(self._execute, tap, phase))

    def on_train_begin(self, logs: Any = None) -> None:
        self.end_stale_phases()
        tracker, model = self.tracker, self.model
        internals.check(model, optimizer_of(model))
        self._fitted, self._has_begun, self._has_moved = model, False, False
        self._per_step = getattr(optimizer_of(model), "gradient_accumulation_steps", None) or 1
        callbacks = find_caller(keras.callbacks.CallbackList)
        self._resumed = self.begin_training(
            model,
            step=tracker.step or _updates_of(model),
            total_steps=self._steps_in(self.params["epochs"]),
            controls=KerasControls(model, getattr(callbacks, "callbacks", ())),
        )
        replace(self.undo, tracker.internals, "before_native", partial(synced, model))
        self._to_skip = self.batches_done(self.params.get("steps"))
        if self._resumed:
            self._resume_order(*internals.training_data())
            first = self.params["epochs"] if tracker.stop_requested else tracker.epoch
            internals.start_at_epoch(self.undo, model, first)
        self._is_listed = callbacks is not None  # or else it is called by hand, and so is the last
        for hook in ("on_train_batch_end", "on_epoch_end") if self._is_listed else ():
            wrap(self.undo, callbacks, hook, self._after_all_callbacks)
        self._open_group()
        self._tap("train", "train")

    def _resume_order(self, data: Any, spans_epochs: bool) -> None:
        internals.skip_epochs(data, self.tracker.epoch)
        if spans_epochs and self.tracker.epoch:
            message = "with steps_per_epoch, earlier epochs' batches are not passed over"
            warnings.warn(f"{message}: the data starts again", stacklevel=2)
        if internals.is_shuffled_by_tf_data(data):
            warnings.warn("the order of a shuffled tf.data.Dataset is not restored", stacklevel=2)

    def _open_group(self) -> None:
        """The optimizer may already have taken in micro-batches, whose losses are unknown."""
        taken = _counter(internals.batches_taken(optimizer_of(self._fitted))) % self._per_step
        self._group: list[Any] = [None] * taken

    def _steps_in(self, epochs: int) -> int | None:
        batches = self.params.get("steps")
        return None if batches is None else int(batches * epochs // self._per_step)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not (self._has_begun or self._resumed):  # only now is initial_epoch known
            self._move_to_epoch(epoch)
        self._has_begun, self._batches = True, 0
        self.tracker.begin_epoch()
        self.before_pass(skipping=self._to_skip > 0)

    def _move_to_epoch(self, epoch: int) -> None:
        tracker = self.tracker
        step = tracker.step
        if epoch and epoch != tracker.epoch:  # another callback may have restored the optimizer
            step = self._steps_in(epoch) or _updates_of(self._fitted) or step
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
            if self._batches >= self._to_skip:
                self.after_skipping()
            return result
        try:
            execution = tap.run(*args)
            self._record(execution, phase)
        except BaseException as error:  # Keras tells its callbacks nothing of one
            if not isinstance(error, StopIteration) and type(error).__name__ != "OutOfRangeError":
                self.end_phases(error)
            raise
        return execution.result

    def _record(self, execution: Execution, phase: str) -> None:
        _, logs, count, losses = execution
        last = self._known_values(logs) if losses is None else {}
        if phase == "train":
            self._batches += count
            if self._per_step > 1:
                count, losses = self._join_micro_batches(count, losses)
            self.set_batch(self._batches, with_next_record=count > 0)
            self._has_moved |= count > 0
        each = {} if losses is None else {"loss": losses}
        if count == 1:
            record_steps(self.tracker, 1, {**each, **last})
        elif count:
            self.tracker.record_loop(count, each, last)
        if phase == "train" and not self._is_listed:
            self._after_all_callbacks(lambda: None)

    def _after_all_callbacks(self, original: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
            if self._has_moved:
                self._has_moved = False
                self.safe_point()
        except BaseException as error:
            self.end_phases(error)
            raise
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
        return self.recordable({f"logged/{name}": value for name, value in logs.items()})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._to_skip = 0
        size = self.params.get("steps")
        if not self._fitted.stop_training or (size and self._batches >= size):
            self.tracker.end_epoch()
            self._has_moved = True
        self._pass_on_stop()

    def _pass_on_stop(self) -> None:
        if self.tracker.stop_reason is not None:
            self._fitted.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        self.end_phases(None)

    def on_test_begin(self, logs: Any = None) -> None:
        self.begin_phase("eval", self.model)
        self._tap("test", "eval")

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.tracker.begin_step()

    def on_test_end(self, logs: Any = None) -> None:
        self.report_evaluation(logs or {})
        self.end_phase()


def _updates_of(model: Any) -> int:
    return _counter(getattr(model.optimizer, "iterations", 0))


def _counter(variable: Any) -> int:
    return int(keras.ops.convert_to_numpy(variable))
