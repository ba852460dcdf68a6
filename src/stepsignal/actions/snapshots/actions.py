"""The actions that save a snapshot, and load one."""

from __future__ import annotations

import os
import warnings

from stepsignal.actions.action import Action
from stepsignal.actions.snapshots.folder import Folder
from stepsignal.actions.snapshots.store import Store
from stepsignal.actions.stop import is_finite
from stepsignal.core import checks, state
from stepsignal.core.controls import Controls
from stepsignal.core.failures import logger
from stepsignal.core.tracker import Tracker
from stepsignal.core.triggers import TriggerLike, as_trigger


class Snapshot(Action):
    """Saves model, optimizer and tracker state in the folder ``path`` when ``trigger`` fires.

    ``path`` may hold ``{step}`` and ``{epoch}``. With ``keep``, only so many of the newest stay.
    """

    priority = -100
    _operation = "save"
    _once_per_window = True

    def __init__(
        self, path: str | os.PathLike[str], trigger: TriggerLike, keep: int | None = None
    ) -> None:
        self._store = Store(path)
        self.trigger = as_trigger(trigger)
        self.keep = checks.optional_whole_number("keep", keep, 1)
        self._warned_of_later = False

    def _prepare(self, tracker: Tracker, controls: Controls) -> None:
        tracker.state_dict()  # fails if a callback's state cannot be saved
        if tracker._team.rank == 0:
            self._store.prepare_to_write()

    def _act(self, tracker: Tracker, controls: Controls) -> None:
        self._target = tracker, controls
        tracker._lifecycle.boundary.then(self._save)

    def _save(self) -> None:
        tracker, controls = self._target
        tracker.flush()
        if tracker._team.rank == 0:
            self._write(tracker, controls)
        if tracker._team.together:
            tracker.flush()  # no rank looks for the snapshot before it is there

    def _write(self, tracker: Tracker, controls: Controls) -> None:
        saved = tracker.state_dict()
        path = self._store.template.fill(tracker.step, tracker.epoch)
        if tracker._diverged or not is_finite(tracker.latest.get("loss")):
            logger.warning("%s is not saved, because a value is not finite", path)
            return
        latest = {
            name: state.encode(value, name)
            for name, value in tracker.latest.items()
            if isinstance(value, (int, float, str))
        }
        self._store.write(path, controls.save, controls._file_name, latest=latest, tracker=saved)
        self._prune((tracker.step, tracker.epoch))

    def _prune(self, position: tuple[int, int]) -> None:
        if self.keep is None:
            return
        own = self._store.own()
        # Later ones are an earlier run's. Counting them would remove what was just saved.
        for folder in [one for one in own if one.position <= position][self.keep :]:
            folder.remove()
        if own[0].position > position and not self._warned_of_later:
            self._warned_of_later = True
            logger.warning("%s is ahead of this run, and Resume would prefer it", own[0].path)


class RestoreWeights(Action):
    """Puts back the weights of the newest snapshot at ``path``. Counters and optimizer go on."""

    _operation = "load_weights"
    _once_per_window = True

    def __init__(self, path: str | os.PathLike[str], trigger: TriggerLike) -> None:
        self._store = Store(path)
        self.trigger = as_trigger(trigger)

    def _act(self, tracker: Tracker, controls: Controls) -> None:
        folder = self._store.newest()
        if folder is None:
            where = self._store.template.text
            warnings.warn(f"there is no snapshot at {where} to restore yet", stacklevel=2)
        else:
            controls.load_weights(folder.model_path)
            logger.info("restored the weights of %s at step %d", folder.path, tracker.step)
        _check_all_ranks_found(folder, tracker)


class Resume(Action):
    """When training begins, loads everything from the newest snapshot at ``path``, if any."""

    priority = 1000  # so that the others begin at the resumed position
    _operation = "load"

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = Store(path)
        self._reached: tuple[Tracker, int] | None = None  # how far this model has trained

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._reached = None

    def on_step_end(self, tracker: Tracker) -> None:
        super().on_step_end(tracker)
        self._reached = tracker, tracker.step

    def _prepare(self, tracker: Tracker, controls: Controls) -> None:
        folder = self._store.newest()
        if folder is None:
            self._store.warn_of_near_misses()
        elif self._is_needed(tracker, folder.position[0]):
            controls.load(folder.model_path)
            tracker.load_state_dict(folder.manifest["tracker"])
            tracker.latest.clear()
            tracker.latest.update(state.decode(folder.manifest["latest"]))
            tracker._position.note_resume()
            self._reached = tracker, tracker.step
            logger.info("resumed from %s at step %d", folder.path, tracker.step)
        _check_all_ranks_found(folder, tracker)

    def _is_needed(self, tracker: Tracker, step: int) -> bool:
        if step < tracker.step == tracker._position.loaded_step:
            return False  # the trainer's own checkpoint is newer, and has the tracker's state
        if self._reached is None or self._reached[0] is not tracker:
            return True
        return tracker.step < step >= self._reached[1]  # never wind back after a clean end


def _check_all_ranks_found(folder: Folder | None, tracker: Tracker) -> None:
    if tracker._team.together:
        what = "the snapshot that they see (step, epoch), so its folder must be a shared one"
        tracker._team.check_same(folder and folder.position, what)
