"""The actions that save a snapshot, and load one."""

from __future__ import annotations

import os
import warnings

from stepsignal.actions.action import Action
from stepsignal.actions.stop import is_finite
from stepsignal.core.controls import Controls
from stepsignal.core.protocols import FiresOncePerWindow
from stepsignal.core.state import RunState
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.process.handlers import is_signal_name
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.rows.window import Window
from stepsignal.storage.snapshots.folder import Folder, clear_pending_stop
from stepsignal.storage.snapshots.store import Store
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import decode, encode_scalars

_LONG_WAIT_STEPS = 1000


class _KeepsStop(Action):
    """A stop outlasts a restart only until the run has come to its end."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = Store(path)
        self._stopping: list[str] = []  # the folders that hold this run's pending stop

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        paths, self._stopping = self._stopping, []
        if paths and error is None and not (SHUTDOWN.requested or self._state.interrupted_by):
            for path in paths:
                clear_pending_stop(path)

    def _note_stop(self, tracker: Tracker, path: str) -> None:
        self._state: RunState = tracker.internals.state
        self._stopping.append(path)


class Snapshot(_KeepsStop, FiresOncePerWindow):
    """Saves model, optimizer and tracker state in the folder ``path`` when ``trigger`` fires.

    A value trigger saves at once, and any other at the next safe point.
    ``path`` may hold ``{step}`` and ``{epoch}``. With ``keep``, only so many of the newest stay.
    """

    priority = -100
    needs = ("save",)

    def __init__(
        self, path: str | os.PathLike[str], trigger: TriggerLike, keep: int | None = None
    ) -> None:
        super().__init__(path)
        self.trigger = as_trigger(trigger)
        self.keep = checks.optional_whole_number("keep", keep, 1)
        parts = parts_of(self.trigger)
        self._is_for_scores = all(checks.overrides(part, Trigger, "after_row") for part in parts)
        self._scored_step: int | None = None
        self._waiting_since: int | None = None
        self._is_flushing = self._warned_of_later = False

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        self._waiting_since = None
        tracker.state_dict()  # fails if a callback's state cannot be saved
        if tracker.internals.team.rank == 0:
            self._store.prepare_to_write()

    def on_trigger(self, tracker: Tracker) -> None:
        if self._is_flushing:
            return  # the save that is under way comes after these rows
        row, state = tracker.trigger_row, tracker.internals.state
        is_resumed_from = state.is_training and self._store.template.text in state.resume_paths
        # A step's value comes up to a window late, so its weights are gone whether we wait or not.
        if row is None or (is_resumed_from and row["phase"] == "train"):
            self._note_wait(tracker)
            tracker.at_safe_point(self._save)
            return
        self._save(tracker)
        if is_resumed_from and not self._is_for_scores:
            self._scored_step = tracker.step
            tracker.at_safe_point(self._save_whole_step)

    def _note_wait(self, tracker: Tracker) -> None:
        if self._waiting_since is None:
            self._waiting_since = tracker.step
        elif tracker.step - self._waiting_since >= _LONG_WAIT_STEPS:
            tracker.internals.state.warn_once(
                "long wait",
                f"the snapshot of step {self._waiting_since} still waits at step {tracker.step}, "
                "because the loop has reached no safe point; call tracker.safe_point() in it",
            )

    def _save(self, tracker: Tracker) -> None:
        super().on_trigger(tracker)

    def _save_whole_step(self, tracker: Tracker) -> None:
        """Replace a score's snapshot by one from which a resume is exact."""
        if tracker.step == self._scored_step:
            self._save(tracker)

    def act(self, tracker: Tracker, controls: Controls) -> None:
        is_score = tracker.trigger_row is not None
        if not is_score:
            self._scored_step = self._waiting_since = None
            tracker.internals.state.note_save()
        self._is_flushing = True
        try:
            tracker.flush()
        finally:
            self._is_flushing = False
        with SHUTDOWN.saving():
            if tracker.internals.team.rank == 0:
                self._write(tracker, controls, is_score)
            # No rank looks for the snapshot before it is there.
            tracker.internals.team.check_same(tracker.step, "the step that they save")

    def _write(self, tracker: Tracker, controls: Controls, is_score: bool) -> None:
        saved = tracker.state_dict()
        path = self._store.template.fill(tracker.step, tracker.epoch)
        if tracker.internals.state.diverged or not is_finite(tracker.latest.get("loss")):
            logger.warning("%s is not saved, because a value is not finite", path)
            return
        stop = None if is_signal_name(tracker.stop_reason) else tracker.stop_reason
        fields = {"latest": encode_scalars(tracker.latest), "tracker": saved, "stop": stop}
        name = controls.snapshot_file_name()
        self._store.write(path, controls.save, name, for_score=is_score, **fields)
        if stop is not None:
            self._note_stop(tracker, path)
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


class RestoreWeights(Action, FiresOncePerWindow):
    """Puts back the weights of the newest snapshot at ``path``. Counters and optimizer go on."""

    needs = ("load_weights",)

    def __init__(self, path: str | os.PathLike[str], trigger: TriggerLike) -> None:
        self._store = Store(path)
        self.trigger = as_trigger(trigger)

    def act(self, tracker: Tracker, controls: Controls) -> None:
        if tracker.internals.state.is_being_preempted:
            return  # this is not the end of training, which goes on from the weights as they are
        folder = self._store.newest()
        if folder is None:
            where = self._store.template.text
            warnings.warn(f"there is no snapshot at {where} to restore yet", stacklevel=2)
        else:
            controls.load_weights(folder.model_path)
            logger.info("restored the weights of %s at step %d", folder.path, tracker.step)
        _check_all_ranks_found(folder, tracker)


class Resume(_KeepsStop):
    """When training begins, loads everything from the newest snapshot at ``path``, if any."""

    priority = 1000  # so that the others begin at the resumed position
    needs = ("load",)

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._reached: tuple[Tracker, int] | None = None  # how far this model has trained

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if error is not None:
            self._reached = None

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "train":
            self._reached = tracker, window.table.steps[-1]

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        tracker.internals.state.note_resume_path(self._store.template.text)
        folder = self._store.newest()
        if folder is None:
            self._store.warn_of_near_misses()
        elif self._is_needed(tracker, folder.position[0]):
            self._load(folder, tracker, controls)
        _check_all_ranks_found(folder, tracker)

    def _load(self, folder: Folder, tracker: Tracker, controls: Controls) -> None:
        controls.load(folder.model_path)
        tracker.load_state_dict(folder.manifest["tracker"])
        tracker.latest.clear()
        tracker.latest.update(decode(folder.manifest["latest"]))
        self._reached = tracker, tracker.step
        logger.info("resumed from %s at step %d", folder.path, tracker.step)
        stop = folder.pending_stop
        tracker.internals.state.note_resume(stop)
        if stop is not None:
            self._note_stop(tracker, folder.path)
            logger.warning("%s was saved while the run was stopping: %r", folder.path, stop)
        if folder.manifest.get("for_score"):
            message = "%s was saved for a score: the loop's work beside it may be skipped or redone"
            logger.warning(message, folder.path)

    def _is_needed(self, tracker: Tracker, step: int) -> bool:
        if step < tracker.step == tracker.internals.state.loaded_step:
            return False  # the trainer's own checkpoint is newer, and has the tracker's state
        if self._reached is None or self._reached[0] is not tracker:
            return True
        return tracker.step < step >= self._reached[1]  # never wind back after a clean end


def _check_all_ranks_found(folder: Folder | None, tracker: Tracker) -> None:
    what = "the snapshot that they see (step, epoch), so its folder must be a shared one"
    tracker.internals.team.check_same(folder and folder.position, what)
