"""The batches of ``evaluate`` and ``predict``, as the rows of a phase."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Mapping

from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.torch_trainers import TrainerControls
from stepsignal.adapters.transformers.internals import RunningEvaluation

_PREDICTION = "Prediction"


class Evaluations:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        #: Whether the adapter's outermost phase is an evaluation, and not training.
        self.is_alone = False
        #: Whether a loop over batches runs, or any part of an evaluation outside training.
        self.is_under_way = False

    def attach(self, trainer: Any, watched: TrainerControls | None) -> None:
        """During training. ``watched`` are told of the weights that are scored."""
        self._trainer, self._watched = trainer, watched
        wrap(self._adapter.undo, trainer, "evaluate", self._with_report)
        wrap(self._adapter.undo, trainer, "evaluation_loop", self._loop)

    def begin_alone(self, running: RunningEvaluation) -> None:
        """Outside training, callbacks hear of an evaluation only after its first batch."""
        undo, trainer = self._adapter.undo, running.trainer
        if running.description == _PREDICTION:
            self._adapter.begin_phase("predict", trainer)
        else:
            self.begin(trainer, running.arguments)
        replace(undo, self, "is_alone", True)
        replace(undo, self, "is_under_way", True)
        wrap(undo, trainer, "evaluation_loop", self._after_unfinished)
        wrap(undo, trainer, "prediction_step", self._batch)
        for name in ("prediction_step", "compute_metrics"):
            if getattr(trainer, name) is not None:
                wrap(undo, trainer, name, self._end_on_error)
        self._adapter.tracker.begin_step()
        self._record(running.loss)

    def begin(self, trainer: Any, arguments: Mapping[str, Any]) -> None:
        """Begin the phase for a call of ``evaluate``. Its prefix may say that it is a test."""
        if arguments.get("metric_key_prefix") == "test":
            self._adapter.begin_phase("test", trainer)
        else:
            data = data_of(trainer, arguments.get("eval_dataset"))
            self._adapter.begin_evaluation(
                trainer, data, trainer.model.parameters() if trainer else ()
            )

    def _after_unfinished(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._adapter.end_phases(RuntimeError("the evaluation before this one did not end"))
        return original(*args, **kwargs)

    def _end_on_error(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            self._adapter.end_phases(error)
            raise

    def _with_report(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """One phase holds all data sets and their reports, so `Averages` repeats no name."""
        self._adapter.tracker.flush()
        with self._adapter:
            names = ("eval_dataset", "ignore_keys", "metric_key_prefix")
            self.begin(self._trainer, {**dict(zip(names, args)), **kwargs})
            return original(*args, **kwargs)

    def _loop(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        description = args[1] if len(args) > 1 else kwargs.get("description")
        phase = "test" if self._adapter.tracker.phase == "test" else "eval"
        phase = "predict" if description == _PREDICTION else phase
        self._adapter.tracker.flush()  # on every rank, so that no row waits for an exchange
        with self._adapter, ExitStack() as undo:
            self._adapter.begin_phase(phase, self._trainer)
            replace(undo, self, "is_under_way", True)
            wrap(undo, self._trainer, "prediction_step", self._batch)
            output = original(*args, **kwargs)
        if self._watched is not None and phase == "eval":
            self._watched.note_scored_weights()
        return output

    def _batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._adapter.tracker.begin_step()
        result = original(*args, **kwargs)
        self._record(result[0])
        return result

    def _record(self, loss: Any) -> None:
        values = {} if loss is None else {"loss": loss.mean() if loss.ndim else loss}
        record_steps(self._adapter.tracker, 1, values)


def data_of(trainer: Any, given: Any = None) -> list[Any]:
    """Return the data sets that ``evaluate`` scores. A string names one of the trainer's own."""
    data = getattr(trainer, "eval_dataset", None) if given is None or type(given) is str else given
    return list(data.values()) if isinstance(data, dict) else [] if data is None else [data]
