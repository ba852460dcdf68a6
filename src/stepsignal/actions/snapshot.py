"""The action that saves a snapshot."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, Mapping

from stepsignal.actions.sharded import JointSave, check_sharding
from stepsignal.actions.stored import SavingAction
from stepsignal.controls import Controls
from stepsignal.core.progress import Progress, Warner
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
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
_RESTORED_FIRST = (
    "RestoreWeights has replaced the weights that were scored; "
    "to save them first, set that Snapshot's priority to 1"
)


class Snapshot(SavingAction, SavesRun):
    """Saves model, optimizer and tracker state in the folder ``path`` when ``trigger`` fires.

    A value trigger saves at once, and any other at the next safe point. ``path`` may hold
    ``{step}`` and ``{epoch}``. With ``keep``, only so many stay: the best if the trigger is
    `Improved`, and otherwise the newest. A model whose trained weights or optimizer state are not
    finite is not saved, and at the end of training that is an error.
    """

    priority = -100
    needs = ("save",)
    _fires_once_per_window = True
    # `act` hastens a waiting rollback itself, once it has flushed, and refuses a score meanwhile.
    _lets_rollback_wait = True

    def __init__(
        self, path: str | os.PathLike[str], trigger: TriggerLike, keep: int | None = None
    ) -> None:
        super().__init__(path)
        self.trigger = as_trigger(trigger)
        self.keep = checks.optional_whole_number("keep", keep, 1)
        parts = parts_of(self.trigger)
        self._is_for_scores = all(checks.overrides(part, Trigger, "after_row") for part in parts)
        self._improved = {Score(p.mode, p.name): p for p in parts if isinstance(p, Improved)}
        if self._improved and parts[1:] and self._store.template.is_fixed:
            raise ValueError(
                f"{self.trigger!r} would let a worse model replace the best one in "
                f"{self._store.template.text}; put {{step}} in the path, or give Improved a "
                "Snapshot and a path of its own"
            )
        tops = {score: trigger.top for score, trigger in self._improved.items()}
        self._retention = Retention(self.keep, tops, all(isinstance(p, Improved) for p in parts))
        self.saves_best = bool(tops)
        self._retained: RetainedSnapshots | None = None  # on rank 0, during a run
        self._scored_step: int | None = None
        self._waiting_since: int | None = None
        self._saved_step: int | None = None  # of the last save at a safe point
        self._saved_at_end: str | None = None  # the folder, during training's clean end
        self._scores: dict[str, float] = {}  # of the save that comes next
        self._is_flushing = self._is_joint = False

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        if self._others_on_template(tracker, Snapshot):
            raise ValueError(
                f"two Snapshot callbacks save to {self._store.template.text}, and would "
                "replace each other's; join their triggers with | in one, or give each its own path"
            )
        has_own_path = "{rank" in self._store.template.text
        self._is_joint = check_sharding(controls, Ranks.of(tracker).processes, has_own_path)
        self._waiting_since = self._saved_step = None
        if Resumes.of(tracker).is_just_resumed:
            self._scores = {}  # they were of the model that the snapshot has replaced
        tracker.state_dict()  # fails if some state cannot be saved
        WeightCheck.of(tracker).note_masks(controls, Resumes.of(tracker).is_just_resumed)
        self._open_retained(tracker)

    def _open_retained(self, tracker: Tracker) -> None:
        if Ranks.of(tracker).rank == 0 and self._retained is None:
            self._retained = RetainedSnapshots(
                self._store, self._is_own, self._retention, self._manager.verified
            )
            self._manager.retained[self._store.template.key] = self._retained

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        encode(tracker.state, "tracker.state")  # the loop may have filled it since `prepare`

    def on_late_safe_point(self, tracker: Tracker) -> None:
        if self._saved_step == tracker.step:
            tracker.at_safe_point(self._save)

    def on_release(self, tracker: Tracker) -> None:
        super().on_release(tracker)
        path, self._saved_at_end = self._saved_at_end, None
        if path is not None and Stages.of(tracker).has_ended:
            mark_ended(path)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        retained, self._retained, self._saved_at_end = self._retained, None, None
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if retained is not None:
                self._manager.retained.pop(self._store.template.key, None)
                retained.close()

    def on_trigger(self, tracker: Tracker) -> None:
        row, key = tracker.trigger_row, self._store.template.key
        if row is not None:
            self._note_scores(tracker, row)
        if self._is_flushing:
            return  # the save that is under way comes after these rows
        is_resumed_from = Progress.of(tracker).is_training and key in Resumes.of(tracker).templates
        # A step's value comes up to a window late, so its weights are gone whether we wait or not.
        if row is None or (is_resumed_from and row["phase"] == "train"):
            self._note_wait(tracker)
            tracker.at_safe_point(self._save)
            return
        self._save(tracker)
        if is_resumed_from and not self._is_for_scores:
            self._scored_step = tracker.step
            tracker.at_safe_point(self._save_whole_step)

    def _note_scores(self, tracker: Tracker, row: dict[str, Any]) -> None:
        found = {score.key: one.score_in(row) for score, one in self._improved.items()}
        self._scores = {key: value for key, value in found.items() if value is not None}
        if self._scores and row["phase"] == "train" and row["step"] != tracker.step:
            Warner.of(tracker).warn_once(
                "late score",
                f"{self.trigger!r} fired for step {row['step']}, whose value came "
                f"{tracker.step - row['step']} steps late, so the weights of step {tracker.step} "
                "are saved in its place; score with tracker.report, or set flush_every=1",
            )

    def _note_wait(self, tracker: Tracker) -> None:
        if self._waiting_since is None:
            self._waiting_since = tracker.step
        elif tracker.step - self._waiting_since >= _LONG_WAIT_STEPS:
            Warner.of(tracker).warn_once(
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
        if Interruptions.of(tracker).is_mid_step:
            return
        if not is_score:
            self._scored_step, self._waiting_since, self._saved_step = None, None, tracker.step
            SafePoints.of(tracker).note_save()
        self._is_flushing = True
        try:
            tracker.flush()
            if not is_score:
                WeightHistory.of(tracker).hasten_rollback(tracker)
        finally:
            self._is_flushing = False
        scores, self._scores = self._scores, {}
        obstacle: str | None = "its save has failed"
        try:
            with SHUTDOWN.saving():
                obstacle = self._save_on_all_ranks(tracker, controls, scores, is_score)
        finally:
            for score, trigger in self._improved.items():
                if score.key in scores:
                    trigger.note_save(succeeded=obstacle is None)
        if obstacle is not None:
            self._tell_of_refusal(tracker, obstacle, is_score)

    def _save_on_all_ranks(
        self, tracker: Tracker, controls: Controls, scores: dict[str, float], is_score: bool
    ) -> str | None:
        """Return why nothing was saved, if so. All ranks get the same answer."""
        processes, check = Ranks.of(tracker).processes, WeightCheck.of(tracker)
        if self._is_joint and not processes.is_together:
            return "the model is sharded, and the ranks save together only during training"
        self._open_retained(tracker)  # an evaluation between two trainings is a run of its own
        own = {"replay": Replay.of(tracker).save()}
        own["state"] = encode(tracker.state, "tracker.state")
        ranks = processes.gather((own, controls.rank_state() if processes.rank else None))
        joint: Any = self._is_joint and JointSave(controls, processes, check.find_broken(controls))
        obstacle = None
        if self._retained is not None:
            broken = joint.broken if joint else check.find_broken(controls)
            obstacle = self._why_undone(tracker, scores) or self._why_broken(tracker, broken)
        if self._retained is not None and obstacle is None:
            fill = partial(_fill, joint or controls, ranks)
            try:
                self._write(tracker, joint or controls, fill, scores, is_score)
            except RefusedError as error:
                obstacle = f"the system refuses it for now: {error}"
        if joint:
            joint.finish()
        # No rank looks for the snapshot before it is there.
        processes.check_same(tracker.step, "the step that they save")
        return processes.broadcast(obstacle)  # type: ignore[no-any-return]

    def _tell_of_refusal(self, tracker: Tracker, obstacle: str, is_score: bool) -> None:
        path = self._store.template.fill(tracker.step, tracker.epoch)
        message = f"{shown(path)} is not saved, because {obstacle}"
        if Progress.of(tracker).is_ending_cleanly and not (
            is_score or RunOutcome.of(tracker).has_diverged or Interruptions.of(tracker).signal
        ):
            raise RuntimeError(f"training has ended, but {message}")
        if Ranks.of(tracker).rank == 0:
            logger.warning("%s", message)

    def _why_undone(self, tracker: Tracker, scores: dict[str, float]) -> str | None:
        """Return why the weights are not those that this save is for, if they are not."""
        weights, row = WeightHistory.of(tracker), tracker.trigger_row
        is_rolled_back = weights.has_spiked
        if scores and row is not None:
            if weights.were_replaced_since_firing(tracker, Replacement.RESTORE):
                return _RESTORED_FIRST
            is_older = weights.were_replaced_since_firing(tracker, Replacement.ROLLBACK)
            is_rolled_back = is_older or weights.is_undone(row["phase"], row["step"])
        return "its training is rolled back" if is_rolled_back else None

    def _why_broken(self, tracker: Tracker, broken: Mapping[str, float] | None) -> str | None:
        """Where the controls cannot tell what is ``broken``, the loss decides."""
        if broken is not None:
            return next((f"{name} holds {value}" for name, value in broken.items()), None)
        latest = {} if WeightHistory.of(tracker).rolled_back_at == tracker.step else tracker.latest
        of_steps = [name for name in latest if not name.startswith(("eval/", "test/", "epoch/"))]
        has_bad_loss = not all(is_finite(latest[name]) for name in names_of_losses(of_steps))
        return (
            "a value is not finite" if has_bad_loss or RunOutcome.of(tracker).has_diverged else None
        )

    def _write(
        self, tracker: Tracker, controls: Controls, fill: Any, scores: Any, is_score: bool
    ) -> None:
        assert self._retained is not None
        saved = tracker.state_dict()
        path = self._store.template.fill(tracker.step, tracker.epoch)
        has_other_weights = WeightHistory.of(tracker).were_replaced_at(tracker.step)
        is_resumed_here = Resumes.of(tracker).loaded_step == tracker.step and not has_other_weights
        fields = self._retained.plan_save(path, scores, tracker.step, is_resumed_here)
        if fields is None:
            return
        stop = (
            None if RunOutcome.of(tracker).has_diverged else Progress.of(tracker).final_stop
        )  # a restart may well try again
        self._retained.write(
            path,
            fill,
            model=controls.snapshot_file_name(),
            tracker=saved,
            latest=encode_scalars(tracker.latest),
            for_score=is_score,
            stop=stop and stop.reason,
            stop_lasts=stop is not None,
            stop_owner=stop and stop.owner,
            stage=Stages.of(tracker).number,
            **self._manager.experiments.fields(controls),
            **fields,
        )
        if stop is not None:
            self._stopping.append(path)
        if Progress.of(tracker).is_ending_cleanly:
            self._saved_at_end = path
        # Weights that may yet turn out to be ruined must push no older snapshot out.
        if tracker.step > self._manager.unproven_until and not RunOutcome.of(tracker).has_diverged:
            self._retained.prune((tracker.step, tracker.epoch))


def _fill(controls: Controls, ranks: list[RankState], folder: str) -> None:
    controls.save(os.path.join(folder, controls.snapshot_file_name()))
    if not any(files for _, _, files in os.walk(folder)):
        raise RuntimeError(
            f"Controls.save wrote nothing in {folder}; write to the path it is given"
        )
    write_ranks(folder, ranks)
