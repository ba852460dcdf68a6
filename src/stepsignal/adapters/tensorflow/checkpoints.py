"""Keeps the tracker's state, and the changes that actions make, in a session's checkpoints."""

from __future__ import annotations

import glob
import os
from contextlib import contextmanager, suppress
from typing import Any, Iterator

import tensorflow as tf

from stepsignal.adapters import beside
from stepsignal.adapters.tensorflow import internals
from stepsignal.adapters.tensorflow.graph import v1
from stepsignal.adapters.tensorflow.reports import Reports
from stepsignal.adapters.tensorflow.restarts import state_to_resume_from, suffix_of
from stepsignal.core.progress import Progress, Warner
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.resumes import Resumes
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker


class Checkpoints:
    """The checkpoints of one ``CheckpointSaverHook``, and the tracker's state file beside each."""

    def __init__(self, tracker: Tracker, saver_hook: Any, session: Any, number: int) -> None:
        self._tracker = tracker
        self._graph = session.graph
        self._saver, self._prefix = internals.saver_of(saver_hook)
        self._is_local = not session.sess_str
        self._suffix = suffix_of(number)
        self._step: int | None = None  # the step of the newest checkpoint
        self._is_outdated = False  # whether an action has changed variables since it was saved
        #: Whether a validation that is a run of its own may act on the newest checkpoint.
        self.is_open_to_validation = False
        #: Whether the session has come to a clean end.
        self.is_finished = False

    # The tracker's state

    def load_state(self, step: int) -> None:
        """Resume the tracker from the state beside the checkpoint of ``step``, if there is one.

        The session begins at ``step``, so its saver hook has read or written that checkpoint.
        """
        self._step = step
        tracker = self._tracker
        if not self._can_have_state():
            return
        saved = state_to_resume_from(tracker, self._state_file(), step)
        if saved:
            tracker.load_state_dict(saved)
            Resumes.of(tracker).note_resume()
            Reports.of(tracker).validated = saved.get("validated")
            if EpochPlan.of(tracker).has_no_epoch_left:
                logger.warning(
                    "no epochs are left; remove %s to count them afresh", self._state_file()
                )

    def _can_have_state(self) -> bool:
        """Return whether the newest checkpoint can have a state file. Warn of a remote folder.

        There is none at step 0, nor in a process group, whose other ranks could not follow.
        """
        if "://" in self._prefix:
            self._warn(f"{os.path.dirname(self._prefix)} is not a local folder")
            return False
        return bool(self._step) and self._tracker.group.size == 1

    def _state_file(self) -> str:
        return f"{self._prefix}-{self._step}{self._suffix}"

    def save_state(self) -> None:
        if self._tracker.step == self._step and self._can_have_state():
            self._tracker.flush()  # outside the `try`, which must not catch a callback's error
            try:
                validated = Reports.of(self._tracker).validated
                beside.save_state(
                    self._tracker,
                    self._state_file(),
                    finished=self.is_finished,
                    validated=validated,
                )
            except (TypeError, ValueError) as problem:
                self._warn(str(problem))

    def _warn(self, cause: str) -> None:
        Warner.of(self._tracker).warn_once(
            "no state beside",
            f"{cause}, so a restart from the session's checkpoints begins patience and best "
            "scores afresh; Resume and Snapshot keep them",
        )

    def remove_orphans(self) -> None:
        """Remove the state files of checkpoints that the saver has removed."""
        for path in glob.glob(f"{glob.escape(self._prefix)}-*{self._suffix}"):
            if not os.path.exists(f"{path[: -len(self._suffix)]}.index"):
                with suppress(FileNotFoundError):
                    os.remove(path)

    # The variables

    def note_save(self, step: int) -> None:
        self._step = step
        self._is_outdated = False

    def note_change(self) -> None:
        self._is_outdated = True

    def catch_up(self, session: Any) -> None:
        """Bring the checkpoint of this step up to date with what has happened since its save."""
        if self._tracker.step != self._step:
            return
        if self._is_outdated and session is not None:
            with self._graph.as_default():
                self._rewrite(session)
            self._is_outdated = False
        else:
            self.save_state()

    def _rewrite(self, session: Any) -> None:
        """Write the newest checkpoint again, so that a kill at any moment leaves one that loads.

        A saver replaces the data first and its index afterwards. So a spare copy is saved first,
        and is listed as the newest checkpoint in the meantime.
        """
        folder = os.path.dirname(self._prefix)
        spare = f"{self._prefix}.spare"
        known = v1.train.get_checkpoint_state(folder)
        self._saver.save(session, spare, write_meta_graph=False, write_state=False)
        names = [*(known.all_model_checkpoint_paths if known else ()), spare]
        names = list(map(os.path.basename, names))
        absolute_folder = folder if "://" in folder else os.path.abspath(folder)
        v1.train.update_checkpoint_state(absolute_folder, names[-1], names)
        self.save_state()
        self._saver.save(session, self._prefix, self._step, write_meta_graph=False)
        for path in tf.io.gfile.glob(f"{spare}.*"):
            tf.io.gfile.remove(path)

    def can_stand_in(self) -> bool:
        """Return whether actions may use the newest checkpoint in place of a closed session."""
        tracker = self._tracker
        is_current = tracker.step == self._step and not self._is_outdated
        is_in_use = Progress.of(tracker).is_training or self.is_open_to_validation
        if not (self._is_local and is_current and is_in_use):
            return False
        return self._newest_path().endswith(f"{os.path.basename(self._prefix)}-{self._step}")

    def _newest_path(self) -> str:
        return v1.train.latest_checkpoint(os.path.dirname(self._prefix)) or ""

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """Open a CPU session that holds the newest checkpoint, and write any changes back."""
        config = v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
        config.graph_options.place_pruned_graph = True  # other ops may need an accelerator
        with v1.Session(graph=self._graph, config=config) as session:
            self._saver.restore(session, self._newest_path())
            yield session
            if self._is_outdated:
                self.catch_up(session)
