"""Records ``evaluate`` and ``predict``."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from stepsignal.adapters.base import record_steps
from stepsignal.adapters.hooking import wrap
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.functions import TappedFunctions
from stepsignal.adapters.keras.library import Library, batches_per_call
from stepsignal.adapters.keras.scored import ScoredModel
from stepsignal.core.phases import Phases


def parts_of(given: Any) -> list[Any]:
    """Return the arrays or datasets in the inputs and targets that Keras was given."""
    nested = (list(one.values()) if isinstance(one, dict) else one for one in given)
    lists = (one if isinstance(one, (tuple, list)) else [one] for one in nested)
    return [part for parts in lists for part in parts if part is not None]


class Evaluation:
    """One call of ``evaluate``. It is reported only when Keras's other callbacks have seen it."""

    def __init__(self, adapter: Any, functions: TappedFunctions, callback_list: Any) -> None:
        self._adapter, self._tracker, self._model = adapter, adapter.tracker, adapter.model
        self._functions, self.callback_list, self._undo = functions, callback_list, ExitStack()
        self._is_validation = self._is_tapped = self._has_begun_batch = False
        self._scored = ScoredModel(self._model)
        self._logs: Any = None

    def begin(self, is_validation: bool) -> None:
        """Begin the phase. The ``fit`` calls `report` for a validation, at the epoch's end."""
        model, library = self._model, Library(self._model)
        call = internals.running(library, "evaluate")
        inputs = [] if call is None else parts_of([call.x, call.y])
        self._adapter.begin_evaluation(model, inputs, model.weights)
        self._is_validation = is_validation
        self._is_tapped = self._functions.tap(model, "test", self._run)
        if self._is_tapped:
            internals.evaluate_with(library, self._undo, model.test_function)
        if self.callback_list is not None and not is_validation:
            wrap(self._undo, self.callback_list, "on_test_end", self._around_test_end)

    def begin_batch(self) -> None:
        if not self._has_begun_batch:  # every callback has had its chance to swap weights in
            self._has_begun_batch = True
            self._scored.note_if_needed(self._tracker, getattr(self.callback_list, "callbacks", ()))
        self._tracker.begin_step()

    def _run(self, tap: Any, *args: Any) -> Any:
        result, logs, batches, losses = tap.run(*args)
        values = self._functions.values_of(logs, losses)
        if batches > 1 and losses is not None:
            self._tracker.record_loop(batches, values)
        elif batches:
            record_steps(self._tracker, batches, values)
        return result

    def end(self, logs: Any) -> None:
        """Keep the logs, to which later callbacks may add. Without a batch they are just zeros."""
        self._undo.close()
        if self._tracker.batch if self._is_tapped else self._has_begun_batch:
            self._logs = logs
        if self._is_validation:
            phase = Phases.of(self._tracker).require("on_test_end")
            phase.promised_names.update(f"eval/{name}" for name in self._logs or ())
            if self._logs:
                self._adapter.waiting_reports.append({"eval": self._logs})
            self._adapter.end_phase()
        elif self.callback_list is None:
            self._around_test_end(lambda: None)

    def _around_test_end(self, original: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        finally:
            self.report()
        self._adapter.end_phase()

    def report(self) -> None:
        if self._is_validation:
            self._adapter.waiting_reports.clear()
        if self._logs:
            with self._scored.in_snapshots_of(self._tracker):
                self._adapter.report_evaluation(self._logs)


def begin_prediction(adapter: Any, functions: TappedFunctions) -> None:
    tracker, model, size = adapter.tracker, adapter.model, adapter.params.get("steps")
    is_jax = Library(model).backend == "jax"

    def run(function: Any, *args: Any) -> Any:
        count = len(args[-1]) if isinstance(args[-1], list) else batches_per_call(model)
        outputs = function(*args)
        if is_jax:
            internals.note_jax_prediction(model, outputs[1])
        record_steps(tracker, max(1, min(count, size - tracker.batch)) if size else count, {})
        return outputs

    adapter.begin_phase("predict", model)
    functions.tap(model, "predict", run)
