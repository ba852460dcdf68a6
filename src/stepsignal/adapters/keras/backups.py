"""Keeps the tracker's state in the folder of Keras's ``BackupAndRestore``."""

from __future__ import annotations

import json
import shutil
import warnings
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Callable

from stepsignal.adapters import beside, hooking, private, ranks
from stepsignal.adapters.keras import internals
from stepsignal.adapters.keras.library import Library
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.saves import Saves
from stepsignal.layers.weights import WeightHistory
from stepsignal.replay.replay import Replay

_STATE, _POSITION = "tracker.json", "backup.json"


class Backups:
    """Saves and restores the tracker's state together with each backup that Keras makes.

    A backup is deferred until the model is at rest, so that it and the tracker's state describe
    the same moment, and an epoch's backup comes after the report of its validation.
    """

    def __init__(self, adapter: Any, controls: Any, backup: Any) -> None:
        """Restore. Do so before the tracker begins, so that a newer snapshot can override this."""
        self._tracker, self._controls, library = adapter.tracker, controls, Library(backup.model)
        self._due: Callable[[], object] | None = None
        method = "_backup" if library.is_keras_2 else "_save_model"
        needs = chain([(backup, method)], internals.needs_of_resume(library, backup.model))
        obstacle = internals.lack(library, needs) or controls.lack_for("load")
        private.refuse_actions(self._tracker, obstacle, "scale", "save", "load_weights")
        if "://" in str(backup.backup_dir):
            obstacle = f"{backup.backup_dir} is remote; give BackupAndRestore a local folder"
        elif controls.workers.are_several and self._tracker.group.size == 1:
            obstacle = "not every worker has a TrackerCallback"
        if obstacle is not None:
            lost = "the tracker's state cannot be kept with the backup, so patience starts afresh"
            private.warn_of_lack(self._tracker, obstacle, lost)
            return
        # Our folders are inside the one that Keras removes when training is over.
        inside = Path(backup.backup_dir, "chief" if library.is_keras_2 else "")
        self._folder, self._next = inside / "stepsignal", inside / "stepsignal.next"
        hooking.wrap(adapter.undo, backup, method, self._defer)
        self._restore(adapter, backup)

    def _restore(self, adapter: Any, backup: Any) -> None:
        tracker, controls, listed = self._tracker, self._controls, self._controls.neighbours.listed
        Replay.of(tracker).keep_host_state()
        folder = next(
            (path for path in (self._next, self._folder) if (path / _STATE).exists()), None
        )
        if folder is not None:
            controls.build_for(str(folder / _STATE))
        if folder is not None or adapter not in listed[listed.index(backup) :]:
            backup.on_train_begin()
            hooking.replace(adapter.undo, backup, "on_train_begin", lambda logs=None: None)
        if folder is None:
            return
        position = json.loads((folder / _POSITION).read_bytes())
        updates, saved_updates = controls.optimizers.updates(held_only=True), position["updates"]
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
            Replay.of(tracker).load(position["replay"])
            controls.load_beside(str(folder / _STATE))
            Resumes.of(tracker).note_resume()

    def _defer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._due = partial(original, *args, **kwargs)

    def save_if_due(self, loop: Any) -> None:
        """Make the deferred backup, if there is one and the loss has not spiked."""
        due, self._due = self._due, None
        if due is None:
            return
        loop.at_rest(is_safe_point=False)
        loop.flush_and_roll_back()  # what the pending rows trigger belongs in the backup
        if WeightHistory.of(self._tracker).has_spiked:
            return
        # The tracker's state would wait for a best snapshot anyway. If that came after Keras's
        # backup, a kill during the wait would leave the backup without its state.
        Saves.of(self._tracker).wait_for_worker(only_for_score=True)
        due()
        workers = self._controls.workers
        if workers.is_first:
            self._save_beside()
        elif workers.are_several:
            with ranks.path_on_worker(_STATE, is_first=False) as own:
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
