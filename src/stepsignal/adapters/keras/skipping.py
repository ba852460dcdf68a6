"""Counts an epoch's batches, and passes over those that a resumed epoch had already trained on."""

from __future__ import annotations

import warnings
from typing import Any

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.keras import data, internals
from stepsignal.adapters.keras.controls import KerasControls
from stepsignal.adapters.keras.library import Library


class EpochBatches:
    """No callback is called for a batch that is skipped."""

    def __init__(
        self, adapter: Adapter, model: Any, controls: KerasControls, size: int | None
    ) -> None:
        self._adapter, self._model, self._controls = adapter, model, controls
        self._library = Library(model)
        #: The batches in an epoch, if that is known.
        self.size = size
        #: The batches of this epoch so far, and how many of its first ones a resume skips.
        self.done = self.to_skip = 0
        #: Whether the latest call of the training function was skipped.
        self.has_skipped = False
        #: Whether `skip` must build the metrics, because the resumed epoch has no step left.
        self._builds_metrics = False
        self._logs_of_skipped: dict[str, Any] = {}

    @property
    def is_skipping(self) -> bool:
        return self.done < self.to_skip

    def restore_metrics(self) -> None:
        """Give Keras's running means their saved values, now or as soon as they are built."""
        is_unbuilt = internals.has_unbuilt_metrics(self._library, self._model)
        self._builds_metrics = is_unbuilt and self.to_skip == self.size
        if not self._builds_metrics:
            self._restore_built_metrics()

    def _restore_built_metrics(self) -> None:
        is_whole = self.to_skip == self.size
        self._logs_of_skipped = self._controls.restore_metrics(self.to_skip > 0, is_whole)

    def skip(self, *args: Any) -> Any:
        """Use up one call's batches without training, and return what Keras expects."""
        count = data.batches_per_call(self._model)
        batch = data.draw_execution(self._library, args[-1], count)
        if self._builds_metrics:
            self._builds_metrics = False
            internals.build_metrics(self._library, self._model, batch)
            self._restore_built_metrics()
        self.done += count
        self.has_skipped = True
        if self.to_skip < min(self.done, self.size or 0):
            warnings.warn(
                f"the snapshot is of batch {self.to_skip}, and steps_per_execution={count} goes on "
                f"only from batch {self.done}; resume with the earlier value to train on all",
                stacklevel=2,
            )
        if not self.is_skipping:
            self._adapter.after_skipping()
        logs = self._logs_of_skipped
        return (logs, args[0]) if self._library.backend == "jax" else logs
