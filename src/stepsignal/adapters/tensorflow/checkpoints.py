"""Keeps the tracker's state, and what actions change, with a session's own checkpoints."""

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
from stepsignal.adapters.tensorflow.restarts import state_to_go_on_from, suffix_of
from stepsignal.core.progress import Progress, Warner
from stepsignal.layers.epochs import EpochPlan
from stepsignal.layers.resumes import Resumes
from stepsignal.support.errors import logger
from stepsignal.tracker import Tracker


class Checkpoints:
    """Those of one ``CheckpointSaverHook``."""

    def __init__(self, tracker: Tracker, saver_hook: Any, session: Any, number: int) -> None:
        self._tracker, self._graph = tracker, session.graph
        self._saver, self._prefix = internals.saver_of(saver_hook)
        self._is_local = not session.sess_str
        self._suffix = suffix_of(number)
        self._step: int | None = None  # of the newest
        self._is_outdated = False
        #: Whether a validation that is a run of its own may act on the newest.
        self.is_lent = False
        #: Whether the session has come to a clean end.
        self.is_finished = False

    # The tracker's state

    def load_state(self, step: int) -> None:
        """The session begins at ``step``, which its saver hook has read or written."""
        self._step, tracker = step, self._tracker
        saved = self._has_state() and state_to_go_on_from(tracker, self._file(), step)
        if saved:
            tracker.load_state_dict(saved)
            Resumes.of(tracker).note_resume()
            Reports.of(tracker).validated = saved.get("validated")
            if EpochPlan.of(tracker).has_no_epoch_left:
                logger.warning("no epochs are left; remove %s to count them afresh", self._file())

    def _has_state(self) -> bool:
        """Not in a group, whose other ranks could not follow."""
        if "://" in self._prefix:
            self._warn(f"{os.path.dirname(self._prefix)} is not a local folder")
            return False
        return bool(self._step) and self._tracker.group.size == 1

    def _file(self) -> str:
        return f"{self._prefix}-{self._step}{self._suffix}"

    def save_state(self) -> None:
        if self._tracker.step == self._step and self._has_state():
            self._tracker.flush()  # so that a callback's error is not taken for one of these
            try:
                validated = Reports.of(self._tracker).validated
                beside.save_state(
                    self._tracker, self._file(), finished=self.is_finished, validated=validated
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
        """The states of checkpoints that the saver has removed."""
        for path in glob.glob(f"{glob.escape(self._prefix)}-*{self._suffix}"):
            if not os.path.exists(f"{path[: -len(self._suffix)]}.index"):
                with suppress(FileNotFoundError):
                    os.remove(path)

    # The variables

    def note_save(self, step: int) -> None:
        self._step, self._is_outdated = step, False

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
        """A saver replaces the data and then its index, so a spare is the newest in between."""
        folder, spare = os.path.dirname(self._prefix), f"{self._prefix}.spare"
        known = v1.train.get_checkpoint_state(folder)
        self._saver.save(session, spare, write_meta_graph=False, write_state=False)
        names = [*(known.all_model_checkpoint_paths if known else ()), spare]
        names = list(map(os.path.basename, names))
        whole_folder = folder if "://" in folder else os.path.abspath(folder)
        v1.train.update_checkpoint_state(whole_folder, names[-1], names)
        self.save_state()
        self._saver.save(session, self._prefix, self._step, write_meta_graph=False)
        for path in tf.io.gfile.glob(f"{spare}.*"):
            tf.io.gfile.remove(path)

    def can_stand_in(self) -> bool:
        """Whether the newest checkpoint is the model in training, though no session is open."""
        tracker = self._tracker
        is_current = tracker.step == self._step and not self._is_outdated
        is_in_use = Progress.of(tracker).is_training or self.is_lent
        if not (self._is_local and is_current and is_in_use):
            return False
        return self._newest().endswith(f"{os.path.basename(self._prefix)}-{self._step}")

    def _newest(self) -> str:
        return v1.train.latest_checkpoint(os.path.dirname(self._prefix)) or ""

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """A session on the CPU that holds the newest checkpoint. Changes are written back."""
        config = v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
        config.graph_options.place_pruned_graph = True  # the rest may need an accelerator
        with v1.Session(graph=self._graph, config=config) as session:
            self._saver.restore(session, self._newest())
            yield session
            if self._is_outdated:
                self.catch_up(session)
