"""The Keras callback, which translates Keras's hooks into calls of the tracker."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any, Sequence

import keras

from stepsignal.adapters import validation_data
from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.data import batches_per_call
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.taps import Execution, JaxTap, Tap, TorchTap
from stepsignal.adapters.keras.training import Training
from stepsignal.layers.attached import Attached
from stepsignal.layers.ranks import Ranks
from stepsignal.support.callers import find_caller
from stepsignal.tracker import Tracker

_EVALUATING = ("eval", "test")


class TrackerCallback(Adapter, keras.callbacks.Callback):
    """Records each step's own loss in ``fit``, and each batch in ``evaluate`` and ``predict``.

    It defines no ``on_*_batch_end`` hook, because Keras would then wait for the device at every
    step.
    """

    def _implements_train_batch_hooks(self) -> bool:
        """Ask for the batch hooks. Keras 2 calls this even if our base class is Keras 3's."""
        return True

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def __init__(self, tracker: Tracker) -> None:
        Adapter.__init__(self, tracker)
        keras.callbacks.Callback.__init__(self)
        self._supports_tf_logs = True
        self._training: Training | None = None
        #: The wrapper of each tapped function and what undoes it, by the model's id and the kind.
        self._taps: dict[tuple[int, str], tuple[Any, ExitStack]] = {}
        self._reported: set[str] = set()
        self._warned = False

    # The model's compiled functions

    def _tap(self, model: Any, kind: str, phases: Sequence[str]) -> None:
        """Replace the model's ``<kind>_function`` by a wrapper that records, unless that is done.

        Another callback may make a new function at any time, which then has to be wrapped too.
        """
        key, name = (id(model), kind), f"{kind}_function"
        current = getattr(model, name)
        if key in self._taps and current is self._taps[key][0]:
            return
        self._untap(model, kind)
        self.undo.callback(self._untap, model, kind)
        library, undo = Library(model), ExitStack()
        internals.check_model(library, model)
        Attached.of(self.tracker).keep_native_current(partial(library.synced, model), self.undo)
        if kind == "predict":
            wrapper = partial(self._predict, library, model, current)
        else:
            tap = self._tap_for(library, model, kind)(library, model, kind, undo)
            wrapper = partial(self._execute, tap, phases, current)
        undo.callback(_put_back, model, name, wrapper, current)
        self._taps[key] = wrapper, undo
        vars(model)[name] = wrapper

    def _tap_for(self, library: Library, model: Any, kind: str) -> type[Tap]:
        if library.backend != "tensorflow":
            return {"torch": TorchTap, "jax": JaxTap}[library.backend]
        from stepsignal.adapters.keras.replicas_tap import ReplicasTap, WorkersTap
        from stepsignal.adapters.keras.tensorflow_tap import TensorFlowTap

        if not library.is_mirrored(model):
            return TensorFlowTap
        is_on_all_workers = kind == "train" and Ranks.of(self.tracker).is_together
        return WorkersTap if is_on_all_workers else ReplicasTap

    def _untap(self, model: Any, kind: str) -> None:
        if (id(model), kind) in self._taps:
            _, undo = self._taps.pop((id(model), kind))
            undo.close()

    def _execute(self, tap: Tap, phases: Sequence[str], original: Any, *args: Any) -> Any:
        if self.tracker.phase not in phases:  # another callback is running its own evaluation
            return original(*args)
        training = self._training if self.tracker.phase == "train" else None
        if training is not None and training.batches.is_skipping:
            return training.batches.skip(*args)
        try:
            execution = tap.run(*args)
            self._record(execution, training)
        except BaseException as error:
            self._end_unless_out_of_data(error)
            raise
        return execution.result

    def _end_unless_out_of_data(self, error: BaseException) -> None:
        """End the open phases after an error, because Keras does not tell callbacks of errors."""
        if not isinstance(error, StopIteration) and type(error).__name__ != "OutOfRangeError":
            self.end_phases(error)

    def _record(self, execution: Execution, training: Training | None) -> None:
        _, logs, count, losses = execution
        last = self._logged_values(logs) if losses is None else {}
        if training is not None:
            count, losses = training.note_trained(count, losses)
        each = {} if losses is None else {"loss": losses}
        if count == 1:
            record_steps(self.tracker, 1, {**each, **last})
        elif count:
            self.tracker.record_loop(count, each, last)
        if training is not None:
            training.after_record()

    def _logged_values(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Return Keras's logs as ``logged/...``, for a step whose own loss is unknown."""
        if not self._warned:
            self._warned = True
            warnings.warn(
                "this model's step does not update a Mean metric named 'loss', so its own loss "
                "is unknown; its logs, which may be running means, are recorded as 'logged/...'",
                stacklevel=2,
            )
        return self.recordable({f"logged/{name}": value for name, value in logs.items()})

    def _callback_list(self) -> Any:
        """Return the ``CallbackList`` that is calling us, or None if we are called by hand."""
        return find_caller(Library(self.model).keras.callbacks.CallbackList)

    # fit

    def on_train_begin(self, logs: Any = None) -> None:
        self.end_stale_phases()
        training = Training(self, self.model, self.params, self._callback_list())
        try:
            training.begin()
            # The validation data is remembered only when the fit ends, because the fit's own
            # evaluations receive that data wrapped in other objects.
            self.undo.callback(
                validation_data.remember, self.tracker, internals.validation_inputs()
            )
            self._training = training
            self.undo.callback(setattr, self, "_training", None)
            self._tap(training.model, "train", ["train"])
        except BaseException as error:
            self.end_phases(error)
            self.undo.close()
            raise

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._training is not None:
            self._training.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        training = self._training
        if training is not None and not training.batches.is_skipping:
            self._tap(training.model, "train", ["train"])
            if training.controls.has_rolled_back:
                training.controls.reset_non_finite_metrics()
            self.tracker.begin_step()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._training is not None:
            self._training.end_epoch()

    def on_train_end(self, logs: Any = None) -> None:
        self.end_phases(None)

    # evaluate

    def on_test_begin(self, logs: Any = None) -> None:
        model, callback_list = self.model, self._callback_list()
        self.begin_evaluation(model, internals.evaluated_inputs(), model.weights)
        self._tap(model, "test", _EVALUATING)
        internals.evaluate_with(Library(model), model.test_function)
        self._reported = set()
        if self._training is not None:
            self._training.controls.is_validated = True
        if callback_list is not None and "on_test_end" not in vars(callback_list):
            wrap(self.undo, callback_list, "on_test_end", self._before_test_end)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.tracker.begin_step()

    def _before_test_end(self, original: Any, logs: Any = None) -> None:
        """Report the scores before another callback can swap out the weights that were scored."""
        self._report(logs or {})
        original(logs)

    def on_test_end(self, logs: Any = None) -> None:
        self._report(logs or {})  # the values that earlier callbacks have added to the logs
        self.end_phase()

    def _report(self, logs: Any) -> None:
        """Report the scores in ``logs`` that this evaluation has not reported yet."""
        new = {name: value for name, value in logs.items() if name not in self._reported}
        self._reported.update(new)
        if new and self.tracker.batch:  # if no batch ran, Keras's means are just 0
            self.report_evaluation(new)

    # predict

    def on_predict_begin(self, logs: Any = None) -> None:
        self.begin_phase("predict", self.model)
        self._to_predict = self.params.get("steps")
        self._tap(self.model, "predict", ["predict"])

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.tracker.begin_step()

    def _predict(self, library: Library, model: Any, original: Any, *args: Any) -> Any:
        if self.tracker.phase != "predict":
            return original(*args)
        count = len(args[-1]) if isinstance(args[-1], list) else batches_per_call(model)
        if self._to_predict:
            count = max(1, min(count, self._to_predict - self.tracker.batch))
        try:
            outputs = original(*args)
            if library.backend == "jax":
                internals.note_jax_prediction(model, outputs[1])
            record_steps(self.tracker, count, {})
        except BaseException as error:
            self._end_unless_out_of_data(error)
            raise
        return outputs

    def on_predict_end(self, logs: Any = None) -> None:
        self.end_phase()


def _put_back(model: Any, name: str, wrapper: Any, original: Any) -> None:
    if getattr(model, name) is wrapper:
        setattr(model, name, original)
