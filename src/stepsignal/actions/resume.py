"""The actions that load a snapshot."""

from __future__ import annotations

import math
import os
import warnings

from stepsignal.actions.stored import StoreAction
from stepsignal.core.controls import Controls
from stepsignal.core.protocols import FiresOncePerWindow, HasNoPast
from stepsignal.core.state import LastingStop
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.rows.window import Window
from stepsignal.storage.snapshots.folder import Folder
from stepsignal.storage.snapshots.ranks import read_rank
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import decode, update_in_place
from stepsignal.support.paths import shown


class RestoreWeights(StoreAction, FiresOncePerWindow):
    """Puts back the weights of this run's best snapshot at ``path``, or else of its newest.

    Counters and optimizer go on.
    """

    needs = ("load_weights",)

    def __init__(self, path: str | os.PathLike[str], trigger: TriggerLike) -> None:
        super().__init__(path)
        self.trigger: Trigger = as_trigger(trigger)

    def act(self, tracker: Tracker, controls: Controls) -> None:
        if self._state.is_being_preempted:
            return  # this is not the end of training, which goes on from the weights as they are
        watched = [getattr(part, "name", None) for part in parts_of(self.trigger)]
        # In a group only rank 0 has one, and all must choose alike.
        live = self._state.ranks == 1 and self._ledger.shelves.get(self._store.template.key)
        folder = live.best(tracker.step, watched) if live else None
        folder = folder or self._store.best(self._is_own, tracker.step, watched)
        if folder is None:
            where = self._store.template.text
            warnings.warn(f"there is no snapshot at {where} to restore yet", stacklevel=2)
        else:
            controls.load_weights(folder.model_path)
            self._ledger.restored_at = tracker.step, (tracker.trigger_row or {}).get("time")
            for shelf in self._ledger.shelves.values():
                shelf.note_other_weights()
            whose = "" if self._is_own(folder) else ", which is another run's,"
            log = logger.warning if whose else logger.info
            log("restored the weights of %s%s at step %d", shown(folder.path), whose, tracker.step)
        self._check_all_ranks_found(folder, tracker)


class Resume(StoreAction, HasNoPast):
    """When training begins, loads everything from the newest snapshot at ``path``, if any.

    With ``keep_stop``, a run that a callback has stopped stays stopped.
    """

    priority = 1000  # so that the others begin at the resumed position
    needs = ("load",)

    def __init__(self, path: str | os.PathLike[str], keep_stop: bool = False) -> None:
        super().__init__(path)
        checks.instance("keep_stop", keep_stop, bool)
        self.keep_stop = keep_stop
        self._reached: tuple[Tracker, int] | None = None  # how far this model has trained

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if error is not None:
            self._reached = None

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "train":
            self._reached = tracker, window.table.steps[-1]

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        self._begin_saving(tracker, controls)
        self._state.note_resume_path(self._store.template.key)
        folder = self._store.newest()
        if folder is None:
            self._store.warn_of_near_misses()
        elif self._is_needed(tracker, folder.position[0]):
            self._load(folder, tracker, controls)
        self._check_all_ranks_found(folder, tracker)

    def _is_needed(self, tracker: Tracker, step: int) -> bool:
        if step < tracker.step == self._state.loaded_step:
            return False  # the trainer's own checkpoint is newer, and has the tracker's state
        if self._reached is None or self._reached[0] is not tracker:
            return True
        return tracker.step < step >= self._reached[1]  # never wind back after a clean end

    def _load(self, folder: Folder, tracker: Tracker, controls: Controls) -> None:
        manifest, path = folder.manifest, shown(folder.path)
        given_rates = list(controls.learning_rates()) if tracker.step == 0 else None
        controls.load(folder.model_path)
        self._ledger.resumed_from = folder.model_path
        tracker.load_state_dict(manifest["tracker"])
        tracker.latest.clear()
        tracker.latest.update(decode(manifest["latest"]))
        self._load_own_rank(folder, tracker, controls)
        self._ledger.infinite = manifest.get("infinite")
        if self._ledger.infinite is None:
            self._ledger.infinite = sorted(controls.find_non_finite())
        self._ledger.first_rates = manifest.get("first_rates")
        self._warn_of_new_rate(given_rates, list(controls.learning_rates()))
        self._reached = tracker, tracker.step
        logger.info("resumed from %s at step %d", path, tracker.step)
        self._take_stop(folder)
        if manifest.get("for_score"):
            message = "%s was saved for a score: the loop's work beside it may be skipped or redone"
            logger.warning(message, path)

    def _load_own_rank(self, folder: Folder, tracker: Tracker, controls: Controls) -> None:
        rank = tracker.internals.team.rank if self._state.ranks > 1 else 0
        own, of_controls = read_rank(folder.path, rank)
        if own is not None:
            tracker.internals.replay.load(own["replay"])
            update_in_place(tracker.state, decode(own["state"]))
        elif rank:
            message = "%s lacks rank %d, which goes on from its own seed and rank 0's tracker.state"
            logger.warning(message, shown(folder.path), rank)
        if of_controls is not None:
            controls.load_rank_state(of_controls)

    def _warn_of_new_rate(self, given: list[float] | None, loaded: list[float]) -> None:
        for new, first, now in zip(given or (), self._ledger.first_rates or (), loaded):
            if not (math.isclose(new, first, rel_tol=1e-6) or math.isclose(new, now, rel_tol=1e-6)):
                warnings.warn(
                    f"the script now sets lr to {new:g}, where this run began with {first:g}, but "
                    f"it goes on with the saved {now:g}; to change it, call "
                    "tracker.controls.scale('lr', factor) once, or start a new run from "
                    "load_snapshot(path, controls)",
                    stacklevel=2,
                )
                return

    def _take_stop(self, folder: Folder) -> None:
        stop, lasts = folder.pending_stop, folder.manifest.get("stop_lasts")
        if stop is not None:
            self._stopping.append(folder.path)
            logger.warning("%s was saved while the run was stopping: %r", shown(folder.path), stop)
        elif lasts and self.keep_stop:
            stop = folder.manifest["stop"]
            logger.warning("this run stays stopped, because keep_stop is set: %r", stop)
        self._state.note_resume(LastingStop(stop) if lasts and stop is not None else stop)
