"""The Keras callback, which hands each of Keras's hooks to the call that it belongs to."""

from __future__ import annotations

from typing import Any

import keras

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.keras.evaluations import Evaluation, begin_prediction
from stepsignal.adapters.keras.functions import TappedFunctions
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.keras.training import Training
from stepsignal.support.callers import find_caller
from stepsignal.tracker import Tracker


class TrackerCallback(Adapter, keras.callbacks.Callback):
    """Records each step's own loss in ``fit``, and each batch in ``evaluate`` and ``predict``.

    It defines no ``on_*_batch_end`` hook, because Keras would then wait for the device at every
    step.

    Each ``fit`` compiles the step once more, to get its loss. A custom ``train_step`` that updates
    no ``Mean`` named "loss" has its logs recorded as ``logged/<name>``. Actions happen between two
    executions, so keep ``steps_per_execution`` the same after a resume. ``total_steps`` does not
    end a ``fit``; use ``StopWhen(At(n))``.

    It finds the optimizers that are compiled, that are attributes of the model or its layers, or
    that are global or closure variables of a custom ``train_step``. In "critic.lr", the first part
    is that attribute, or the optimizer's own name. One that the step reaches in any other way is
    not saved.

    A validation is reported after every callback's ``on_epoch_end``, so those should read the score
    from ``logs``. A snapshot has the state of ``EarlyStopping``, ``ReduceLROnPlateau`` and
    ``ModelCheckpoint``. A callback that swaps other weights in for a validation must swap back by
    the end of that epoch. ``TerminateOnNaN`` stops before a `Rollback` can act. An action with
    `AtEnd` sees the weights that ``EarlyStopping`` restores only if this callback is listed after
    it.

    A rollback leaves the optimizer's ``iterations``, so its schedule continues. But a rollback to
    before Adam's first update restarts the schedule. Take a snapshot after the first steps to avoid
    that.

    With ``steps_per_epoch`` on data that continues across epochs, a resume draws and drops the
    earlier batches, for five minutes at most. If the script places the data itself, pass
    ``initial_epoch``. The state of ``keras.random`` is restored under a strategy only if it comes
    from a ``SeedGenerator`` in a layer.

    The loop waits for the whole save if the model overrides ``save_weights``, if a layer stores
    text, or if several processes must read the variables together. On JAX or PyTorch in several
    processes, give every rank this callback and a group. Weights that are split over JAX's
    processes cannot be saved.
    """

    def _implements_train_batch_hooks(self) -> bool:
        """Ask for the batch hooks. Keras 2 calls this even if our base class is Keras 3's."""
        return True

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks

    def __init__(self, tracker: Tracker) -> None:
        Adapter.__init__(self, tracker)
        keras.callbacks.Callback.__init__(self)
        self._supports_tf_logs = True
        self._functions = TappedFunctions(self)
        self._training: Training | None = None
        self._evaluation: Any = None

    def _callback_list(self) -> Any:
        """Return the ``CallbackList`` that is calling us, or None if we are called by hand."""
        return find_caller(Library(self.model).keras.callbacks.CallbackList)

    def on_train_begin(self, logs: Any = None) -> None:
        self.end_stale_phases()
        try:
            training = Training(self, self._functions, self._callback_list())
            training.begin()
        except BaseException as error:
            self.end_phases(error)
            self.undo.close()
            raise
        self._training = training
        self.undo.callback(setattr, self, "_training", None)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._training is not None:
            self._training.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._training is not None:
            self._training.begin_batch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._training is not None and self._training.callback_list is None:
            self._training.around_epoch_end(lambda epoch: None, epoch)

    def on_train_end(self, logs: Any = None) -> None:
        self.end_phases(None)

    def on_test_begin(self, logs: Any = None) -> None:
        evaluation = Evaluation(self, self._functions, self._callback_list())
        evaluation.begin(self._training is not None and self._training.takes(evaluation))
        self._evaluation = evaluation

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._evaluation.begin_batch()

    def on_test_end(self, logs: Any = None) -> None:
        evaluation, self._evaluation = self._evaluation, None
        evaluation.end(logs)

    def on_predict_begin(self, logs: Any = None) -> None:
        begin_prediction(self, self._functions)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.tracker.begin_step()

    def on_predict_end(self, logs: Any = None) -> None:
        self.end_phase()
