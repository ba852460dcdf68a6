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
