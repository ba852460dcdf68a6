"""Records the batches of ``evaluate`` and ``predict`` as the rows of a phase."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable, Mapping

from transformers import Trainer

from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.torch.group import DistributedGroup, is_distributed
from stepsignal.adapters.torch_validation import Validation
from stepsignal.adapters.transformers import internals
from stepsignal.adapters.transformers.errors import end_phases_on_error
from stepsignal.core.phases import Phases
from stepsignal.rows.names import flatten
from stepsignal.support.callers import find_caller

_PREDICTION = "Prediction"


class Evaluations:
    """Opens a phase for each evaluation or prediction, during training or outside it."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        #: True if the adapter's outermost phase is an evaluation, and not training.
        self._is_standalone = False
        #: True during a loop over batches, and throughout an evaluation outside training.
        self.is_under_way = False
        #: True during a call of ``evaluate`` in training.
        self._holds_reports = False

    def attach(self, trainer: Any, validation: Validation, after: Callable[[], None]) -> None:
        """Follow a training's evaluations, and call ``after`` when each has ended."""
        self._trainer, self._validation, self._after = trainer, validation, after
        wrap(self._adapter.undo, trainer, "evaluate", self._evaluate_in_phase)
        wrap(self._adapter.undo, trainer, "evaluation_loop", self._loop)

    def begin_standalone(self) -> None:
        """Begin the phase of an evaluation outside training, and record its first batch.

        Callbacks hear of such an evaluation only after that batch.
        """
        running = internals.running_evaluation(self._adapter.tracker)
        if running is None:
            return
        join_process_group(self._adapter)
        undo, trainer = self._adapter.undo, running.trainer
        if running.description == _PREDICTION:
            self._adapter.begin_phase("predict", trainer)
        else:
            self.begin(trainer, running.arguments)
        replace(undo, self, "_is_standalone", True)
        replace(undo, self, "is_under_way", True)
        wrap(undo, trainer, "evaluation_loop", self._end_unfinished)
        wrap(undo, trainer, "prediction_step", self._record_batch)
        end_phases_on_error(self._adapter, trainer, "prediction_step", "compute_metrics")
        self._adapter.tracker.begin_step()
        self._record_loss(running.loss)

    def begin(self, trainer: Any, arguments: Mapping[str, Any]) -> None:
        """Begin the phase for a call of ``evaluate``. Its prefix may say that it is a test."""
        if arguments.get("metric_key_prefix") == "test":
            self._adapter.begin_phase("test", trainer)
        else:
            data = data_of(trainer, arguments.get("eval_dataset"))
            weights = trainer.model.parameters() if trainer else ()
            self._adapter.begin_evaluation(trainer, data, weights)

    def _end_unfinished(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """End the phase that an earlier evaluation left open, and then run the new loop."""
        self._adapter.end_phases(RuntimeError("the evaluation before this one did not end"))
        return original(*args, **kwargs)

    def _evaluate_in_phase(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run ``evaluate`` in a single phase for all its data sets and their reports.

        That keeps `Averages` from repeating a name that one of the reports has.
        """
        validation, is_outermost = self._validation, self._adapter.tracker.phase == "train"
        self._adapter.tracker.flush()
        with self._adapter, ExitStack() as undo:
            names = ("eval_dataset", "ignore_keys", "metric_key_prefix")
            self.begin(self._trainer, {**dict(zip(names, args)), **kwargs})
            replace(undo, self, "_holds_reports", True)
            metrics = original(*args, **kwargs)
            if is_outermost and not validation.is_swapped_on_any_rank():
                validation.report()
        if is_outermost and not validation.reports:
            validation.forget_scored_weights()
        self._after()
        return metrics

    def report(self, values: Mapping[str, Any]) -> None:
        """Report the values, or in a validation keep them until the trained weights are back."""
        if self._holds_reports and self._adapter.tracker.phase == "eval":
            self._validation.reports.append(dict(values))
            Phases.of(self._adapter.tracker).require("report").promised_names.update(values)
        else:
            self._adapter.tracker.report(self._adapter.recordable(values))

    def finish(self, metrics: Mapping[str, Any], is_test: bool = False) -> None:
        """Report an evaluation's metrics.

        Outside training, also end the phase that its batches began. If they began none, open one
        just for the report.
        """
        adapter = self._adapter
        with ExitStack() as phases:
            if self._is_standalone:
                phases.push(lambda kind, error, traceback: adapter.end_phases(error))
            phases.enter_context(adapter)
            if not adapter.is_running:
                join_process_group(adapter)
                self.begin(find_caller(Trainer), internals.running_arguments())
            if is_test:
                adapter.report_test(metrics)
            elif self._holds_reports and adapter.tracker.phase == "eval":
                self.report(flatten({"eval": metrics}))
            else:
                adapter.report_evaluation(metrics)

    def _loop(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the loop over one data set's batches, with a row for each batch."""
        description = args[1] if len(args) > 1 else kwargs.get("description")
        phase = "test" if self._adapter.tracker.phase == "test" else "eval"
        phase = "predict" if description == _PREDICTION else phase
        self._adapter.tracker.flush()  # all ranks flush here, so no evaluation row waits for them
        with self._adapter, ExitStack() as undo:
            self._adapter.begin_phase(phase, self._trainer)
            replace(undo, self, "is_under_way", True)
            wrap(undo, self._trainer, "prediction_step", self._record_batch)
            output = original(*args, **kwargs)
        if self._holds_reports and phase == "eval":
            self._validation.note_scored_weights()
        return output

    def _record_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._adapter.tracker.begin_step()
        result = original(*args, **kwargs)
        self._record_loss(result[0])
        return result

    def _record_loss(self, loss: Any) -> None:
        values = {} if loss is None else {"loss": loss.mean() if loss.ndim else loss}
        record_steps(self._adapter.tracker, 1, values)


def join_process_group(adapter: Adapter) -> None:
    if is_distributed():
        adapter.join(DistributedGroup())


def data_of(trainer: Any, given: Any = None) -> list[Any]:
    """Return the data sets that ``evaluate`` scores. A string names one of the trainer's own."""
    data = getattr(trainer, "eval_dataset", None) if given is None or type(given) is str else given
    if isinstance(data, dict):
        return list(data.values())
    return [] if data is None else [data]
