"""Keeps the tracker's state, and the changes that actions make, in a session's checkpoints."""

from __future__ import annotations

import glob
import os
from contextlib import contextmanager, suppress
from typing import Any, Iterator

import tensorflow as tf

from stepsignal.actions.branching import same_run_message
from stepsignal.adapters import beside
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.internals import SaverHook
from stepsignal.adapters.tensorflow.session import restarts
from stepsignal.core.progress import Warner
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.protocols import TrainerState
from stepsignal.layers.resumes import Resumes
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker


class Checkpoints(TrainerState):
    """The checkpoints of one ``CheckpointSaverHook``, and the tracker's state file beside each."""

    def __init__(self, tracker: Tracker, hook: SaverHook, session: Any, number: int) -> None:
        self.tracker, self.hook = tracker, hook
        #: The training session, or None once it has closed.
        self.session = session
        self.prefix, self._suffix = hook.prefix(), restarts.suffix_of(number)
        #: The step of the newest checkpoint, and that from which the hook counts to its next one.
        self.step = self._scheduled_step = 0
        #: Whether an action has changed variables since the newest checkpoint was saved.
        self.is_outdated = False
        #: Whether the session has come to a clean end.
        self.is_finished = False

    # The tracker's state

    def load_state(self, step: int) -> None:
        """Resume the tracker from the state beside the checkpoint of ``step``, if there is one.

        The session begins at ``step``, so its saver hook has read or written that checkpoint.
        """
        self.note_save(step)
        tracker = self.tracker
        if not self._can_have_state():
            return
        path = self._state_file()
        saved = restarts.state_to_resume_from(tracker, path, step)
        if saved:
            tracker.load_state_dict(saved)
            Resumes.of(tracker).note_resume()
            restarts.LastValidation.of(tracker).step = saved.get("validated")
            self._scheduled_step = saved.get("scheduled", step)
            if self._scheduled_step != step and not self.hook.lack_for_saving:
                self.hook.count_from(self._scheduled_step)  # so that its saves keep their steps
            if EpochPlan.of(tracker).has_no_epoch_left:
                logger.warning("no epochs are left; remove %s to count them afresh", path)

    def restore(self, operation: str, path: str) -> None:
        """Refuse a branch whose session would write its checkpoints among the parent's."""
        parent = RunIdentity.of(self.tracker).parent
        if operation == "branch" and parent is not None and self._can_have_state():
            saved = beside.read_state(self._state_file(), self.step)
            if saved is not None and saved.get("run_id") == parent["run_id"]:
                raise ValueError(same_run_message(parent["path"]))

    def _can_have_state(self) -> bool:
        """Return whether the newest checkpoint can have a state file. Warn of a remote folder.

        There is none at step 0, nor in a process group, whose other ranks could not follow.
        """
        if "://" in self.prefix:
            self._warn(f"{os.path.dirname(self.prefix)} is not a local folder")
            return False
        return bool(self.step) and self.tracker.group.size == 1

    def _state_file(self) -> str:
        return f"{self.prefix}-{self.step}{self._suffix}"

    def save_state(self) -> None:
        if self.tracker.step == self.step and self._can_have_state():
            self.tracker.flush()  # outside the `try`, which must not catch a callback's error
            notes = {"finished": self.is_finished, "scheduled": self._scheduled_step}
            notes["interrupted"] = Interruptions.of(self.tracker).signal is not None
            validated = restarts.LastValidation.of(self.tracker).step
            try:
                beside.save_state(self.tracker, self._state_file(), validated=validated, **notes)
            except (TypeError, ValueError) as problem:
                self._warn(str(problem))

    def _warn(self, cause: str) -> None:
        Warner.of(self.tracker).warn_once(
            "no state beside",
            f"{cause}, so a restart from the session's checkpoints begins patience and best "
            "scores afresh; Resume and Snapshot keep them",
        )

    def remove_orphans(self) -> None:
        """Remove the state files of checkpoints that the saver has removed."""
        for path in glob.glob(f"{glob.escape(self.prefix)}-*{self._suffix}"):
            if not os.path.exists(f"{path[: -len(self._suffix)]}.index"):
                with suppress(FileNotFoundError):
                    os.remove(path)

    # The variables

    def note_save(self, step: int) -> None:
        self.step = self._scheduled_step = step
        self.is_outdated = False

    @contextmanager
    def saving(self, path: str) -> Iterator[None]:
        yield
        if Interruptions.of(self.tracker).signal is not None:
            self.tracker.at_safe_point(self._save_for_signal)  # the snapshot comes first

    def _save_for_signal(self) -> None:
        """Save a checkpoint of this step, without the hook's listeners, which may evaluate."""
        if self.session is not None and self.tracker.step != self.step:
            self.step, self.is_outdated = self.tracker.step, False
            self.save_state()
            with self.session.graph.as_default():
                self.hook.saver().save(self.session, self.prefix, self.step)
            self.remove_orphans()
        else:
            self.catch_up()

    def catch_up(self) -> None:
        """Bring the checkpoint of this step up to date with what has happened since its save."""
        if self.tracker.step == self.step and self.is_outdated and self.session is not None:
            with self.session.graph.as_default():
                self.rewrite(self.session)
        else:
            self.save_state()

    def rewrite(self, session: Any) -> None:
        """Write the newest checkpoint again, so that a kill at any moment leaves one that loads.

        A saver replaces the data first and its index afterwards. So a spare copy is saved first,
        and is listed as the newest checkpoint in the meantime.
        """
        folder = os.path.dirname(self.prefix)
        spare = f"{self.prefix}.spare"
        known = v1.train.get_checkpoint_state(folder)
        self.hook.saver().save(session, spare, write_meta_graph=False, write_state=False)
        names = [*(known.all_model_checkpoint_paths if known else ()), spare]
        names = list(map(os.path.basename, names))
        absolute_folder = folder if "://" in folder else os.path.abspath(folder)
        v1.train.update_checkpoint_state(absolute_folder, names[-1], names)
        self.save_state()
        self.hook.saver().save(session, self.prefix, self.step, write_meta_graph=False)
        for path in tf.io.gfile.glob(f"{spare}.*"):
            tf.io.gfile.remove(path)
        self.is_outdated = False
