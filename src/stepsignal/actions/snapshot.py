"""The action that saves a snapshot, which is a checkpoint of the model and the tracker.

One save takes this course:

1. `Snapshot.on_trigger` chooses the moment. Most saves wait for a safe point, from which a resume
   is exact (layers/safe_points.py). A save for a *score*, which a row's value has fired, is made at
   once, while the model still has the weights that were scored. If that row is a step's and
   `Resume` reads this path, it waits too, and is an ordinary save.
2. `Snapshot.act` delivers the pending rows, so that the callbacks' state is as new as the model.
   It then waits for the save before it, and has its `Series` begin this one.
3. saving.py has the ranks agree on the save, and makes the request that describes it. It then has
   the controls copy their state into host memory (capture.py). This is all that the loop waits for.
4. A worker checks the copy for NaN, and writes it into a temporary folder (save.py). The `Saver`
   adds the manifest and commits the folder. Only then does it prune older snapshots.
5. At a later safe point, layers/saves.py finds the worker done. The `Series` notes the result, and
   the callbacks get ``on_snapshot``.

A final save makes no copy, and does all of this in the training thread.

At a URL, the commit only queues the upload, which the next save does not wait for. The callbacks
then get ``on_snapshot`` once it has arrived (arrivals.py).

resume.py reads the snapshot back.
"""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from stepsignal.actions.saving import stop_to_save
from stepsignal.actions.series import Series
from stepsignal.actions.sharded import check_sharding
from stepsignal.actions.stored import SavingAction
from stepsignal.controls import Controls
from stepsignal.core.progress import Progress, Warner
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.layers.health import WeightCheck
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.protocols import SavesRun
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.safe_points import SafePoints
from stepsignal.layers.saves import Saves
from stepsignal.layers.stages import Stages
from stepsignal.layers.weights import WeightHistory
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.storage.snapshots.opening import mark_ended
from stepsignal.storage.snapshots.retention import Retention
from stepsignal.storage.snapshots.scores import Score
from stepsignal.support import checks
from stepsignal.support.json_safe import encode
from stepsignal.tracker import Tracker
from stepsignal.triggers.values import Improved

_LONG_WAIT_STEPS = 1000


class Snapshot(SavingAction, SavesRun):
    """Saves model, optimizer and tracker state in the folder ``path`` when ``trigger`` fires.

    A report's value saves at once, and a step, an epoch or the clock at the next safe point.
    ``path`` may be a URL, and may hold ``{step}``, ``{epoch}`` and ``{rank}``. With ``keep``, only
    that many snapshots stay: the best if the trigger is `Improved`, and otherwise the newest. A
    model whose trained weights or optimizer state are not finite is not saved, and at the end of
    training that is an error.

    The loop waits only while the state is copied, and the copy is written in the background. The
    callbacks get ``on_snapshot`` once the snapshot is whole. By default a copy is made if it fits
    well within the free memory. With ``background=True`` it is always made, and with False the loop
    waits for the whole save. A final save, as for `AtEnd` or a signal, makes no copy.

    "Fits well" means that the copy takes at most half of what the machine and the container have
    left. Its memory is reused by the next save. At most one save is under way. The next one waits
    for it, and so do a load, a signal and the end of training. If the write fails, its error is
    raised at the next safe point.

    Each `Snapshot` needs its own path, so join triggers with ``|``. `Improved` can be joined with
    another trigger only on a path with a field. The newest ``keep`` snapshots then stay, and the
    best ``top`` beside them. With `Improved` alone, set its ``top`` to ``keep``, or only new
    records are saved.

    ``{epoch}`` is the number of finished epochs, which does not yet include the one that is being
    validated. ``{rank}`` is 0 in a group. Without a group, it comes from the framework, or from
    RANK, RANK_ID, OMPI_COMM_WORLD_RANK, PMI_RANK or SLURM_PROCID.

    Only this run's snapshots are pruned, and one with a score is never replaced by a worse one. If
    a save needs the path of a better snapshot, or of another run's, that one moves to
    ``<path>.kept-N``. A damaged one does not count towards ``keep``. If the disk is full, the
    oldest snapshot is pruned before the save instead of after it, but never the last whole one.

    A second live run on the same path is refused before its first step. For a folder, that check
    sees only the runs on this machine.

    At a URL, a snapshot counts once it is uploaded. One that is pruned while it waits for its
    upload is skipped, unless it is sharded. The end of the run keeps trying a failed store for a
    minute. A trainer's own checkpoints wait for the upload of a best model, so turn them off.
    """

    priority = -100
    needs = ("save",)
    _fires_once_per_window = True
    # If a rollback waits, `act` carries it out after the flush, or refuses to save for a score.
    _lets_rollback_wait = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        trigger: TriggerLike,
        keep: int | None = None,
        *,
        background: bool | None = None,
    ) -> None:
        super().__init__(path)
        self.trigger = as_trigger(trigger)
        self.keep = checks.optional_whole_number("keep", keep, 1)
        if background is not None:
            checks.instance("background", background, bool)
        self.background = background
        parts = parts_of(self.trigger)
        self._has_only_value_triggers = all(
            checks.overrides(part, Trigger, "after_row") for part in parts
        )
        self._improved = {
            Score(part.mode, part.name): part for part in parts if isinstance(part, Improved)
        }
        if self._improved and len(parts) > 1 and self._template.is_fixed:
            raise ValueError(
                f"{self.trigger!r} would let a worse model replace the best one in "
                f"{self._template.text}; put {{step}} in the path, or give Improved a "
                "Snapshot and a path of its own"
            )
        top_counts = {score: trigger.top for score, trigger in self._improved.items()}
        has_only_scores = all(isinstance(part, Improved) for part in parts)
        retention = Retention(self.keep, top_counts, has_only_scores)
        self._series = Series(self._template, retention, self._improved)
        self.saves_best = bool(top_counts)
        #: The step of a save for a score that is to be made again at the next safe point.
        self._step_to_save_again: int | None = None
        #: The step since which a save has been waiting for a safe point.
        self._waiting_since: int | None = None
        #: The step of the last save at a safe point.
        self._saved_step: int | None = None
        #: The snapshot that a clean end of training has saved, until that end is complete.
        self._path_saved_at_end: str | None = None
        #: The scores that the next save will put into its manifest.
        self._pending_scores: dict[str, float] = {}
        self._is_flushing = False

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        if self._others_on_template(tracker, Snapshot):
            raise ValueError(
                f"two Snapshot callbacks save to {self._template.text}, and would "
                "replace each other's; join their triggers with | in one, or give each its own path"
            )
        has_path_per_rank = "{rank" in self._template.text
        processes = Ranks.of(tracker).processes
        self._series.is_sharded = check_sharding(controls, processes, has_path_per_rank)
        self._waiting_since = self._saved_step = None
        is_just_resumed = Resumes.of(tracker).is_just_resumed
        if is_just_resumed:
            self._pending_scores = {}  # they were of the model that the resume replaced
        tracker.state_dict()  # raises before training if some state cannot be saved
        WeightCheck.of(tracker).note_masks(controls, is_just_resumed)
        self._series.open(tracker)

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        encode(tracker.state, "tracker.state")  # the loop may have filled it since `prepare`

    def on_late_safe_point(self, tracker: Tracker) -> None:
        """Save this step again if it was saved in ``record``, before the real safe point."""
        if self._saved_step == tracker.step:
            tracker.at_safe_point(self._save)

    def on_training_succeeded(self, tracker: Tracker) -> None:
        """Flag the last snapshot as that of a finished training, whose end no resume repeats."""
        super().on_training_succeeded(tracker)
        path, self._path_saved_at_end = self._path_saved_at_end, None
        if path is not None and Stages.of(tracker).has_ended and not self._series.has_failed_upload:
            mark_ended(path)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._path_saved_at_end = None
        try:
            super().__exit__(kind, error, traceback)
        finally:
            self._series.close()

    def on_trigger(self, tracker: Tracker) -> None:
        """Save at the next safe point, or at once if the save is for a score."""
        row = tracker.trigger_row
        if row is not None:
            self._note_scores(tracker, row)
        if self._is_flushing:
            return  # `act` is delivering these rows, and is about to save
        key = self._template.key
        is_read_by_resume = (
            Progress.of(tracker).is_training and key in Resumes.of(tracker).templates
        )
        # A path that `Resume` reads is best saved at a safe point. A training row loses nothing
        # by that wait: it comes up to a window late, so its weights are already gone.
        if row is None or (is_read_by_resume and row["phase"] == "train"):
            self._warn_of_long_wait(tracker)
            tracker.at_safe_point(self._save)
            return
        self._save(tracker)
        if is_read_by_resume and not self._has_only_value_triggers:
            self._step_to_save_again = tracker.step
            tracker.at_safe_point(self._save_again_at_safe_point)

    def _note_scores(self, tracker: Tracker, row: dict[str, Any]) -> None:
        """Keep the row's scores for the next save, and warn if they are of an earlier step."""
        found = {score.key: trigger.score_in(row) for score, trigger in self._improved.items()}
        self._pending_scores = {key: value for key, value in found.items() if value is not None}
        if self._pending_scores and row["phase"] == "train" and row["step"] != tracker.step:
            Warner.of(tracker).warn_once(
                "late score",
                f"{self.trigger!r} fired for step {row['step']}, whose value came "
                f"{tracker.step - row['step']} steps late, so the weights of step {tracker.step} "
                "are saved in its place; score with tracker.report, or set flush_every=1",
            )

    def _warn_of_long_wait(self, tracker: Tracker) -> None:
        if self._waiting_since is None:
            self._waiting_since = tracker.step
        elif tracker.step - self._waiting_since >= _LONG_WAIT_STEPS:
            Warner.of(tracker).warn_once(
                "long wait",
                f"the snapshot of step {self._waiting_since} still waits at step {tracker.step}, "
                "because the loop has reached no safe point; call tracker.safe_point() in it",
            )

    def _save(self, tracker: Tracker) -> None:
        """Save now. This fires nothing: `Action.on_trigger` checks the controls and calls `act`."""
        super().on_trigger(tracker)

    def _save_again_at_safe_point(self, tracker: Tracker) -> None:
        """Replace this step's snapshot for a score by one from which a resume is exact."""
        if tracker.step == self._step_to_save_again:
            self._save(tracker)

    def act(self, tracker: Tracker, controls: Controls) -> None:
        is_score = tracker.trigger_row is not None  # a save that has waited has no row
        if Interruptions.of(tracker).is_mid_step:
            return
        if not is_score:
            self._step_to_save_again = self._waiting_since = None
            self._saved_step = tracker.step
            SafePoints.of(tracker).note_save()
        self._catch_up(tracker, is_score)
        scores, self._pending_scores = self._pending_scores, {}
        has_stop = stop_to_save(tracker) is not None
        again = partial(tracker.at_safe_point, self._save)
        with SHUTDOWN.saving():  # a signal's time limit does not cut the save off
            path = self._series.save(tracker, controls, scores, is_score, self.background, again)
        # A save with a stop, or at the end, is a final one. So it is committed by now.
        if path is not None and Ranks.of(tracker).rank == 0:
            if has_stop:
                self._paths_with_pending_stop.append(path)
            if Progress.of(tracker).is_ending_cleanly:
                self._path_saved_at_end = path

    def _catch_up(self, tracker: Tracker, is_score: bool) -> None:
        """Deliver the pending rows, and wait for the save before this one.

        Either may fire a rollback or this very callback, so they come before the save.
        """
        self._is_flushing = True
        try:
            tracker.flush()
            if not is_score:
                WeightHistory.of(tracker).hasten_rollback(tracker)
            Saves.of(tracker).settle(tracker, with_uploads=False)
        except BaseException:
            # The loop may catch the error, and a later save has other weights than were scored.
            scores, self._pending_scores = self._pending_scores, {}
            self._series.forget(scores)
            raise
        finally:
            self._is_flushing = False
