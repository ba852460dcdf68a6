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

_STATE, _POSITION = "tracker.json", "backup.json"


class Backups:
    """Saves and restores the tracker's state together with each backup that Keras makes.

    A backup is deferred until all callbacks have run, so that it and the tracker's state describe
    the same moment.
    """

    def __init__(
        self, library: Library, backup: Any, tracker: Tracker, controls: KerasControls
    ) -> None:
        self._library, self._backup = library, backup
        self._tracker, self._controls = tracker, controls
        # Our folders are inside the one that Keras removes when training is over.
        inside = Path(backup.backup_dir, "chief" if library.is_keras_2 else "")
        self._folder, self._next = inside / "stepsignal", inside / "stepsignal.next"
        self._due: Callable[[], object] | None = None

    def restore(self, undo: ExitStack, has_begun: bool) -> None:
        """Restore the backup and the tracker's state, and start deferring Keras's backups.

        Call it before the tracker begins training, so that a newer snapshot can override the
        backup. ``has_begun`` is True if Keras has already called the backup's ``on_train_begin``.
        """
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
        replay = Replay.of(tracker)
        replay.keep_host_state()
        internals.intercept_saves(self._library, undo, backup, self._defer)
        newest_first = (self._next, self._folder)
        folder = next((path for path in newest_first if (path / _STATE).exists()), None)
        if folder is not None:
            controls.build_for(str(folder / _STATE))
        if folder is not None or not has_begun:
            backup.on_train_begin()
            replace(undo, backup, "on_train_begin", lambda logs=None: None)
        if folder is None:
            return
        position = json.loads((folder / _POSITION).read_bytes())
        updates = controls.optimizers.updates(held_only=True)
        saved_updates = position["updates"]
        if updates != saved_updates:
            warnings.warn(
                f"{folder} is of update {saved_updates}, and the backup of update {updates}, so "
                "patience and best scores may differ from an uninterrupted run's; "
                "Resume and Snapshot keep both together",
                stacklevel=2,
            )
        # A state that is older than the backup still knows which snapshots belong to this run.
        if updates >= saved_updates:
            beside.load_state(tracker, str(folder / _STATE), position["step"])
        if updates == saved_updates:
            replay.load(position["replay"])
            controls.load_beside(str(folder / _STATE))
            Resumes.of(tracker).note_resume()

    def _defer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._due = partial(original, *args, **kwargs)

    def save_if_due(self) -> None:
        """Make the deferred backup, if there is one and the loss has not spiked."""
        due, self._due = self._due, None
        if due is None:
            return
        self._tracker.flush()  # actions that the pending rows trigger belong in the backup
        history = WeightHistory.of(self._tracker)
        history.hasten_rollback(self._tracker)  # a rollback that is due comes before the backup
        if history.has_spiked:
            return
        due()
        workers = self._controls.workers
        if workers.is_first:
            self._save_beside()
        elif workers.are_several:
            with workers.own_path(_STATE) as own:
                self._controls.save_beside(own)

    def _save_beside(self) -> None:
        """Write our files into a new folder, which then replaces the previous one.

        The tracker's state is written last, so a killed process leaves one complete folder.
        """
        tracker, folder = self._tracker, self._next
        if (folder / _STATE).exists():
            self._promote()
        folder.mkdir(parents=True, exist_ok=True)
        self._controls.save_beside(str(folder / _STATE))
        position = {
            "step": tracker.step,
            "updates": self._controls.optimizers.updates(held_only=True),
            "replay": Replay.of(tracker).save(),
        }
        (folder / _POSITION).write_text(json.dumps(position))
        beside.save_state(tracker, str(folder / _STATE))
        self._promote()

    def _promote(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._next.rename(self._folder)
