"""Keeps the tracker's state in the folder of Keras's ``BackupAndRestore``."""

from __future__ import annotations

import json
import shutil
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Callable

from stepsignal.adapters import beside
from stepsignal.adapters.hooking import replace
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.controls import KerasControls
from stepsignal.adapters.keras.library import Library
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.weights import WeightHistory
from stepsignal.replay.replay import Replay
from stepsignal.tracker import Tracker

_STATE, _MARK = "tracker.json", "backup.json"


class Backups:
    """A backup waits until all callbacks have run, so that it and the tracker are of one moment."""

    def __init__(
        self, library: Library, backup: Any, tracker: Tracker, controls: KerasControls
    ) -> None:
        self._library, self._backup = library, backup
        self._tracker, self._controls = tracker, controls
        # In the folder that Keras removes when training is over.
        inside = Path(backup.backup_dir, "chief" if library.is_keras_2 else "")
        self._folder, self._next = inside / "stepsignal", inside / "stepsignal.next"
        self._due: Callable[[], object] | None = None

    def restore(self, undo: ExitStack, has_begun: bool) -> None:
        """Before training begins, so that a newer snapshot has the last word."""
        backup, tracker, controls = self._backup, self._tracker, self._controls
        if "://" in str(backup.backup_dir):
            warnings.warn(
                f"the tracker's state cannot be kept in {backup.backup_dir}, so patience and best "
                "scores start afresh after a restart; give BackupAndRestore a local folder",
                stacklevel=2,
            )
            return
        if controls.workers.are_several and tracker.group.size == 1:
            warnings.warn(
                "the tracker's state cannot be kept with the backup unless every worker has a "
                "TrackerCallback, so patience and best scores start afresh after a restart",
                stacklevel=2,
            )
            return
        Replay.of(tracker).keep_host_state()
        internals.intercept_saves(self._library, undo, backup, self._put_off)
        folder = next((one for one in (self._next, self._folder) if (one / _STATE).exists()), None)
        if folder is not None:
            controls.build_for(str(folder / _STATE))
        if folder is not None or not has_begun:
            backup.on_train_begin()
            replace(undo, backup, "on_train_begin", lambda logs=None: None)
        if folder is None:
            return
        mark = json.loads((folder / _MARK).read_bytes())
        updates = controls.optimizers.updates(held_only=True)
        if updates != mark["updates"]:
            warnings.warn(
                f"{folder} is of update {mark['updates']}, and the backup of update {updates}, so "
                "patience and best scores may differ from an uninterrupted run's; "
                "Resume and Snapshot keep both together",
                stacklevel=2,
            )
        if updates >= mark["updates"]:  # an older state still knows which snapshots are its own
            beside.load_state(tracker, str(folder / _STATE), mark["step"])
        if updates == mark["updates"]:
            Replay.of(tracker).load(mark["replay"])
            controls.load_beside(str(folder / _STATE))
            Resumes.of(tracker).note_resume()

    def _put_off(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._due = partial(original, *args, **kwargs)

    def save_if_due(self) -> None:
        due, self._due = self._due, None
        if due is None:
            return
        self._tracker.flush()  # what its rows set off belongs in the backup
        WeightHistory.of(self._tracker).hasten_rollback(self._tracker)  # a rollback that is due
        if WeightHistory.of(self._tracker).has_spiked:
            return
        due()
        workers = self._controls.workers
        if workers.is_first:
            self._save_beside()
        elif workers.are_several:
            with workers.own_path(_STATE) as own:
                self._controls.save_beside(own)

    def _save_beside(self) -> None:
        """The state comes last, so a kill leaves one folder that is whole."""
        tracker, folder = self._tracker, self._next
        if (folder / _STATE).exists():
            self._promote()
        folder.mkdir(parents=True, exist_ok=True)
        self._controls.save_beside(str(folder / _STATE))
        mark = {
            "step": tracker.step,
            "updates": self._controls.optimizers.updates(held_only=True),
            "replay": Replay.of(tracker).save(),
        }
        (folder / _MARK).write_text(json.dumps(mark))
        beside.save_state(tracker, str(folder / _STATE))
        self._promote()

    def _promote(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._next.rename(self._folder)
