"""Records the batches of ``evaluate`` and ``predict`` as the rows of a phase."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Mapping

from stepsignal.adapters.base import Adapter, record_steps
from stepsignal.adapters.hooking import replace, wrap
from stepsignal.adapters.torch_trainers import TrainerControls
from stepsignal.adapters.transformers.internals import RunningEvaluation

_PREDICTION = "Prediction"


class Evaluations:
    """Opens a phase for each evaluation or prediction, during training or outside it."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        #: True if the adapter's outermost phase is an evaluation, and not training.
        self.is_standalone = False
        #: True during a loop over batches, and throughout an evaluation outside training.
        self.is_under_way = False

    def attach(self, trainer: Any, swap_watcher: TrainerControls | None) -> None:
        """Follow a training's evaluations. ``swap_watcher`` is told when weights are scored."""
        self._trainer, self._swap_watcher = trainer, swap_watcher
        wrap(self._adapter.undo, trainer, "evaluate", self._evaluate_in_phase)
        wrap(self._adapter.undo, trainer, "evaluation_loop", self._loop)

    def begin_standalone(self, running: RunningEvaluation) -> None:
        """Begin the phase of an evaluation outside training, and record its first batch.

        Callbacks hear of such an evaluation only after that batch.
        """
        undo, trainer = self._adapter.undo, running.trainer
        if running.description == _PREDICTION:
            self._adapter.begin_phase("predict", trainer)
        else:
            self.begin(trainer, running.arguments)
        replace(undo, self, "is_standalone", True)
        replace(undo, self, "is_under_way", True)
        wrap(undo, trainer, "evaluation_loop", self._end_unfinished)
        wrap(undo, trainer, "prediction_step", self._record_batch)
        for name in ("prediction_step", "compute_metrics"):
            if getattr(trainer, name) is not None:
                wrap(undo, trainer, name, self._end_on_error)
        self._adapter.tracker.begin_step()
        self._record_loss(running.loss)

    def begin(self, trainer: Any, arguments: Mapping[str, Any]) -> None:
        """Begin the phase for a call of ``evaluate``. Its prefix may say that it is a test."""
        if arguments.get("metric_key_prefix") == "test":
            self._adapter.begin_phase("test", trainer)
        else:
            data = data_of(trainer, arguments.get("eval_dataset"))
            self._adapter.begin_evaluation(
                trainer, data, trainer.model.parameters() if trainer else ()
            )

    def _end_unfinished(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """End the phase that an earlier evaluation left open, and then run the new loop."""
        self._adapter.end_phases(RuntimeError("the evaluation before this one did not end"))
        return original(*args, **kwargs)

    def _end_on_error(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            self._adapter.end_phases(error)
            raise

    def _evaluate_in_phase(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run ``evaluate`` in a single phase for all its data sets and their reports.

        That keeps `Averages` from repeating a name that one of the reports has.
        """
        self._adapter.tracker.flush()
        with self._adapter:
            names = ("eval_dataset", "ignore_keys", "metric_key_prefix")
            self.begin(self._trainer, {**dict(zip(names, args)), **kwargs})
            return original(*args, **kwargs)

    def _loop(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the loop over one data set's batches, with a row for each batch."""
        description = args[1] if len(args) > 1 else kwargs.get("description")
        if description == _PREDICTION:
            phase = "predict"
        elif self._adapter.tracker.phase == "test":
            phase = "test"
        else:
            phase = "eval"
        self._adapter.tracker.flush()  # all ranks flush here, so no evaluation row waits for them
        with self._adapter, ExitStack() as undo:
            self._adapter.begin_phase(phase, self._trainer)
            replace(undo, self, "is_under_way", True)
            wrap(undo, self._trainer, "prediction_step", self._record_batch)
            output = original(*args, **kwargs)
        if self._swap_watcher is not None and phase == "eval":
            self._swap_watcher.note_scored_weights()
        return output

    def _record_batch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._adapter.tracker.begin_step()
        result = original(*args, **kwargs)
        self._record_loss(result[0])
        return result

    def _record_loss(self, loss: Any) -> None:
        values = {} if loss is None else {"loss": loss.mean() if loss.ndim else loss}
        record_steps(self._adapter.tracker, 1, values)


def data_of(trainer: Any, given: Any = None) -> list[Any]:
    """Return the data sets that ``evaluate`` scores. A string names one of the trainer's own."""
    data = getattr(trainer, "eval_dataset", None) if given is None or type(given) is str else given
    if isinstance(data, dict):
        return list(data.values())
    return [] if data is None else [data]
