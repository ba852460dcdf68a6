"""Keeps the weights that an evaluation has scored, for the snapshot that its report may fire."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Sequence

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.keras.controls import KerasControls
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.private import actions_needing
from stepsignal.adapters.scored import ScoredWeights
from stepsignal.core.trigger import Trigger, as_trigger, parts_of
from stepsignal.layers.attached import Attached
from stepsignal.support.checks import overrides


class ScoredModel(ScoredWeights):
    def __init__(self, model: Any) -> None:
        self._library, self._model = Library(model), model
        super().__init__(self._weights, self._library.to_storable, self._library.assign)

    def _weights(self) -> dict[str, Any]:
        return {str(n): one for n, one in enumerate(self._library.synced(self._model).weights)}

    def note_if_needed(self, tracker: Any, listed: Sequence[Any]) -> None:
        """Copy the weights, if a score may save them and a listed callback may change them."""
        triggers = (action.trigger for action in actions_needing(tracker, "save"))
        parts = (part for one in triggers if one for part in parts_of(as_trigger(one)))
        kinds = self._library.keras.callbacks
        harmless = Adapter, kinds.History, kinds.ProgbarLogger
        may_change = not all(isinstance(callback, harmless) for callback in listed)
        if may_change and any(overrides(part, Trigger, "after_row") for part in parts):
            self.note()

    @contextmanager
    def in_snapshots_of(self, tracker: Any) -> Iterator[None]:
        """Give the copy to each snapshot that is saved in this block, also outside training."""
        # Ranks that save together may have to read the weights together, so each must swap.
        owner = tracker.controls
        if not (tracker.group.size > 1 and isinstance(owner, KerasControls) and owner.is_sharded()):
            owner = Attached.of(tracker)
        before = owner.trainer_states
        owner.trainer_states = (*before, self)
        try:
            yield
        finally:
            owner.trainer_states = before
