"""The action that puts a snapshot's weights back."""

from __future__ import annotations

import os
import warnings

from stepsignal.actions.stored import StoreAction, owner_of
from stepsignal.controls import Controls
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.weights import Replacement, WeightHistory
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown
from stepsignal.tracker import Tracker


class RestoreWeights(StoreAction):
    """Puts back the weights of this run's best snapshot at ``path``, or else of its newest.

    The counters and the optimizer's state stay as they are.

    If there is no snapshot yet, it warns. Under a trainer, it waits until the trainer's other
    callbacks have finished with the step. It restores nothing when a signal interrupts a run that
    has a `Resume`.

    With `AtEnd`, it runs before the final snapshot, which then holds the best weights instead of
    the latest.

    A resume from an older snapshot trains some steps again, while the best model may be from after
    those steps. To avoid restoring such weights, also save a snapshot for resuming at each new best
    score.
    """

    needs = ("load_weights",)
    _fires_once_per_window = True

    def __init__(self, path: str | os.PathLike[str], trigger: TriggerLike) -> None:
        super().__init__(path)
        self.trigger: Trigger = as_trigger(trigger)

    def act(self, tracker: Tracker, controls: Controls) -> None:
        if Interruptions.of(tracker).is_paused:
            return  # a signal only interrupts training, which will continue from these weights
        score_names = [getattr(part, "name", None) for part in parts_of(self.trigger)]
        finder, owner, folder = self._finder(tracker), owner_of(tracker), None
        # A `Snapshot` at this path knows its folders, which saves reading every manifest. But in a
        # group only rank 0's does, and all ranks must choose alike.
        saver = self._manager.savers.get(self._template.key)
        if saver is not None and Ranks.of(tracker).size == 1:
            folder = saver.best(owner, tracker.step, score_names)
        if folder is None:
            folder = finder.best(owner, tracker.step, score_names)
        if folder is None:
            where = self._template.text
            message = f"there is no snapshot at {where} to restore yet; save one there earlier"
            warnings.warn(message, stacklevel=2)
        else:
            self._load_model(tracker, controls, "load_weights", folder)
            WeightHistory.of(tracker).note(tracker, Replacement.RESTORE)
            for saver in self._manager.savers.values():
                saver.note_weights_replaced()
            whose = "" if owner.owns(folder) else ", which is another run's,"
            log = logger.warning if whose else logger.info
            log("restored the weights of %s%s at step %d", shown(folder.path), whose, tracker.step)
