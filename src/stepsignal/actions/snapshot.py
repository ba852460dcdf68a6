"""The action that saves a snapshot, which is a checkpoint of the model and the tracker.

One save takes this course:

1. `Snapshot.on_trigger` chooses the moment. Most saves wait for a safe point, from which a resume
   is exact (layers/safe_points.py). A save for a *score*, which a row's value has fired, is made at
   once, while the model still has the weights that were scored. If that row is a step's and
   `Resume` reads this path, it waits too, and is an ordinary save.
2. `Snapshot.act` delivers the pending rows, so that the callbacks' state is as new as the model.
3. `Snapshot._save_on_all_ranks` sends each rank's own state to rank 0. That rank refuses weights
   that are not finite or are being rolled back, and otherwise writes while the other ranks wait.
   If the model is sharded, they write their parts too (sharded.py).
4. `Snapshot._write` puts the manifest together and hands it to `RetainedSnapshots`. That has
   `_write_files` fill a temporary folder, adds the manifest, and renames the folder. Only then are
   older snapshots pruned.

resume.py reads the snapshot back.
"""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from typing import Any, Callable, Mapping

from stepsignal.actions.sharded import JointSave, check_sharding
from stepsignal.actions.stored import SavingAction
from stepsignal.controls import Controls
from stepsignal.core.progress import Progress, Warner
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.layers.attached import Attached
from stepsignal.layers.health import WeightCheck
from stepsignal.layers.interruptions import Interruptions
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import SavesRun
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.safe_points import SafePoints
from stepsignal.layers.stages import Stages
from stepsignal.layers.weights import Replacement, WeightHistory
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.replay.replay import Replay
from stepsignal.rows.finite import is_finite
from stepsignal.rows.names import names_of_losses
from stepsignal.storage.local import RefusedError
from stepsignal.storage.snapshots.folder import mark_ended
from stepsignal.storage.snapshots.ranks import RankState, write_ranks
from stepsignal.storage.snapshots.retention import RetainedSnapshots, Retention
from stepsignal.storage.snapshots.scores import Score
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import encode, encode_scalars
from stepsignal.support.paths import shown
from stepsignal.tracker import Tracker
from stepsignal.triggers.values import Improved

_LONG_WAIT_STEPS = 1000
_SCORED_WEIGHTS_REPLACED = (
    "RestoreWeights has replaced the weights that were scored; "
    "to save them first, set that Snapshot's priority to 1"
)


class Snapshot(SavingAction, SavesRun):
    """Saves model, optimizer and tracker state in the folder ``path`` when ``trigger`` fires.

    A report's value saves at once, and a step, an epoch or the clock at the next safe point.
    ``path`` may hold ``{step}`` and ``{epoch}``. With ``keep``, only that many snapshots stay: the
    best if the trigger is `Improved`, and otherwise the newest. A model whose trained weights or
    optimizer state are not finite is not saved, and at the end of training that is an error.
    """

    priority = -100
    needs = ("save",)
    _fires_once_per_window = True
    # If a rollback waits, `act` carries it out after the flush, or refuses to save for a score.
    _lets_rollback_wait = True

    def __init__(
        self, path: str | os.PathLike[str], trigger: TriggerLike, keep: int | None = None
    ) -> None:
        super().__init__(path)
        self.trigger = as_trigger(trigger)
        self.keep = checks.optional_whole_number("keep", keep, 1)
        parts = parts_of(self.trigger)
        self._has_only_value_triggers = all(
            checks.overrides(part, Trigger, "after_row") for part in parts
        )
        self._improved = {
            Score(part.mode, part.name): part for part in parts if isinstance(part, Improved)
        }
        if self._improved and len(parts) > 1 and self._store.template.is_fixed:
            raise ValueError(
                f"{self.trigger!r} would let a worse model replace the best one in "
                f"{self._store.template.text}; put {{step}} in the path, or give Improved a "
                "Snapshot and a path of its own"
            )
        top_counts = {score: trigger.top for score, trigger in self._improved.items()}
        has_only_scores = all(isinstance(part, Improved) for part in parts)
        self._retention = Retention(self.keep, top_counts, has_only_scores)
        self.saves_best = bool(top_counts)
        #: Writes and prunes the snapshots. Only rank 0 has it, and only during a run.
        self._retained: RetainedSnapshots | None = None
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
        #: Whether the model is sharded, so that every rank writes its own part.
        self._is_joint = False

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        if self._others_on_template(tracker, Snapshot):
            raise ValueError(
                f"two Snapshot callbacks save to {self._store.template.text}, and would "
                "replace each other's; join their triggers with | in one, or give each its own path"
            )
        has_path_per_rank = "{rank" in self._store.template.text
        self._is_joint = check_sharding(controls, Ranks.of(tracker).processes, has_path_per_rank)
        self._waiting_since = self._saved_step = None
        is_just_resumed = Resumes.of(tracker).is_just_resumed
        if is_just_resumed:
            self._pending_scores = {}  # they were of the model that the resume replaced
        tracker.state_dict()  # raises before training if some state cannot be saved
        WeightCheck.of(tracker).note_masks(controls, is_just_resumed)
        self._open_retained(tracker)

    def _open_retained(self, tracker: Tracker) -> None:
        """On rank 0, lock the path and read which snapshots it has, once for each run."""
        if Ranks.of(tracker).rank == 0 and self._retained is None:
            self._retained = RetainedSnapshots(
                self._store, self._is_own, self._retention, self._manager.verified
            )
            self._manager.retained[self._store.template.key] = self._retained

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
        if path is not None and Stages.of(tracker).has_ended:
            mark_ended(path)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        retained, self._retained = self._retained, None
        self._path_saved_at_end = None
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if retained is not None:
                self._manager.retained.pop(self._store.template.key, None)
                retained.close()

    def on_trigger(self, tracker: Tracker) -> None:
        """Save at the next safe point, or at once if the save is for a score."""
        row = tracker.trigger_row
        if row is not None:
            self._note_scores(tracker, row)
        if self._is_flushing:
            return  # `act` is delivering these rows, and is about to save
        key = self._store.template.key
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
        # The pending rows may fire a rollback or this very callback, so they come first.
        self._is_flushing = True
        try:
            tracker.flush()
            if not is_score:
                WeightHistory.of(tracker).hasten_rollback(tracker)
        finally:
            self._is_flushing = False
        scores, self._pending_scores = self._pending_scores, {}
        obstacle: str | None = "its save has failed"  # this stays if the save raises
        try:
            with SHUTDOWN.saving():  # a signal's time limit does not cut the save off
                obstacle = self._save_on_all_ranks(tracker, controls, scores, is_score)
        finally:
            for score, trigger in self._improved.items():
                if score.key in scores:
                    trigger.note_save(succeeded=obstacle is None)
        if obstacle is not None:
            self._report_not_saved(tracker, obstacle, is_score)

    def _save_on_all_ranks(
        self, tracker: Tracker, controls: Controls, scores: dict[str, float], is_score: bool
    ) -> str | None:
        """Save the snapshot and return None, or return why it is not saved.

        Every rank calls this, and all get the same answer.
        """
        processes = Ranks.of(tracker).processes
        weight_check = WeightCheck.of(tracker)
        if self._is_joint and not processes.is_together:
            return "the model is sharded, and the ranks save together only during training"
        self._open_retained(tracker)  # an evaluation between two trainings is a run of its own

        # Every rank sends what it has for itself, such as its random state, to rank 0.
        own_state = {
            "replay": Replay.of(tracker).save(),
            "state": encode(tracker.state, "tracker.state"),
        }
        controls_state = controls.rank_state() if processes.rank else None
        rank_states = processes.gather((own_state, controls_state))
        joint: JointSave | None = None
        if self._is_joint:
            joint = JointSave(controls, processes, weight_check.find_broken(controls))

        obstacle = None
        if self._retained is not None:  # only rank 0 decides and writes
            broken = weight_check.find_broken(controls) if joint is None else joint.broken
            obstacle = self._why_weights_are_replaced(tracker, scores)
            if obstacle is None:
                obstacle = self._why_not_finite(tracker, broken)
            if obstacle is None:
                write_files = partial(_write_files, tracker, joint or controls, rank_states)
                try:
                    self._write(tracker, controls, write_files, scores, is_score)
                except RefusedError as error:
                    obstacle = f"the system refuses it for now: {error}"
        if joint is not None:
            joint.finish()

        # All ranks wait here, so that none looks for the snapshot before it is there.
        processes.check_same(tracker.step, "the step that they save")
        return processes.broadcast(obstacle)  # type: ignore[no-any-return]

    def _report_not_saved(self, tracker: Tracker, obstacle: str, is_score: bool) -> None:
        """Log why a snapshot is not saved, or raise if a training that went well would be lost."""
        path = self._store.template.fill(tracker.step, tracker.epoch)
        message = f"{shown(path)} is not saved, because {obstacle}"
        is_final_save = Progress.of(tracker).is_ending_cleanly and not is_score
        is_cut_short = RunOutcome.of(tracker).has_diverged or Interruptions.of(tracker).signal
        if is_final_save and not is_cut_short:
            raise RuntimeError(f"training has ended, but {message}")
        if Ranks.of(tracker).rank == 0:
            logger.warning("%s", message)

    def _why_weights_are_replaced(self, tracker: Tracker, scores: dict[str, float]) -> str | None:
        """Return a reason not to save if the weights have been replaced, or are about to be."""
        weights, row = WeightHistory.of(tracker), tracker.trigger_row
        is_rolled_back = weights.has_spiked
        if scores and row is not None:
            if weights.were_replaced_since_firing(tracker, Replacement.RESTORE):
                return _SCORED_WEIGHTS_REPLACED
            is_row_older = weights.were_replaced_since_firing(tracker, Replacement.ROLLBACK)
            is_rolled_back = is_row_older or weights.is_undone(row["phase"], row["step"])
        return "its training is rolled back" if is_rolled_back else None

    def _why_not_finite(self, tracker: Tracker, broken: Mapping[str, float] | None) -> str | None:
        """Return a reason not to save if the model holds NaN or an infinity.

        ``broken`` has the tensors that do. It is None if the controls cannot tell, and then the
        latest training losses decide.
        """
        if broken is not None:
            return next((f"{name} holds {value}" for name, value in broken.items()), None)
        is_just_rolled_back = WeightHistory.of(tracker).rolled_back_at == tracker.step
        latest = {} if is_just_rolled_back else tracker.latest
        step_names = [name for name in latest if not name.startswith(("eval/", "test/", "epoch/"))]
        has_bad_loss = not all(is_finite(latest[name]) for name in names_of_losses(step_names))
        if has_bad_loss or RunOutcome.of(tracker).has_diverged:
            return "a value is not finite"
        return None

    def _write(
        self,
        tracker: Tracker,
        controls: Controls,
        write_files: Callable[[str], object],
        scores: dict[str, float],
        is_score: bool,
    ) -> None:
        """On rank 0, write the snapshot with its manifest, and then prune the older ones."""
        assert self._retained is not None
        progress, outcome = Progress.of(tracker), RunOutcome.of(tracker)
        tracker_state = tracker.state_dict()
        path = self._store.template.fill(tracker.step, tracker.epoch)
        has_other_weights = WeightHistory.of(tracker).were_replaced_at(tracker.step)
        is_resumed_here = Resumes.of(tracker).loaded_step == tracker.step and not has_other_weights
        planned_fields = self._retained.plan_save(path, scores, tracker.step, is_resumed_here)
        if planned_fields is None:
            return  # the snapshot that is at this path has a better score
        # A stop for divergence is not saved, so that a restart can try again.
        stop = None if outcome.has_diverged else progress.final_stop
        self._retained.write(
            path,
            write_files,
            model=controls.snapshot_file_name(),
            tracker=tracker_state,
            latest=encode_scalars(tracker.latest),
            for_score=is_score,
            stop=None if stop is None else stop.reason,
            stop_lasts=stop is not None,
            stop_owner=None if stop is None else stop.owner,
            stage=Stages.of(tracker).number,
            **self._manager.experiments.manifest_fields(controls),
            **planned_fields,
        )
        if stop is not None:
            self._paths_with_pending_stop.append(path)
        if progress.is_ending_cleanly:
            self._path_saved_at_end = path
        # Weights that may yet turn out to be ruined must not push an older snapshot out.
        if tracker.step > self._manager.unproven_until and not outcome.has_diverged:
            self._retained.prune((tracker.step, tracker.epoch))


def _write_files(
    tracker: Tracker, saver: Controls | JointSave, rank_states: list[RankState], folder: str
) -> None:
    """Write the model, the optimizer, the trainer and each rank's own state into a folder."""
    path = os.path.join(folder, saver.snapshot_file_name())
    with ExitStack() as contexts:
        for state in Attached.of(tracker).trainer_states:
            contexts.enter_context(state.saving(path))
        saver.save(path)
        if not any(files for _, _, files in os.walk(folder)):
            raise RuntimeError(
                f"Controls.save wrote nothing in {folder}; write to the path it is given"
            )
    write_ranks(folder, rank_states)
