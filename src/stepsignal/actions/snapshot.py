"""The action that saves a snapshot."""

from __future__ import annotations

import math
import os
from functools import partial
from typing import Any

from stepsignal.actions.sharded import JointSave, check_sharding
from stepsignal.actions.stop import is_finite
from stepsignal.actions.stored import SavingAction
from stepsignal.core.controls import Controls
from stepsignal.core.protocols import FiresOncePerWindow, LeavesWeights, SavesRun
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger, parts_of
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.storage.snapshots.folder import mark_ended
from stepsignal.storage.snapshots.ranks import RankState, write_ranks
from stepsignal.storage.snapshots.scores import Score
from stepsignal.storage.snapshots.shelf import Holder, Shelf
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import encode, encode_scalars
from stepsignal.support.paths import shown
from stepsignal.triggers.values import Improved

_LONG_WAIT_STEPS = 1000
_RESTORED_FIRST = (
    "{} is not saved, because RestoreWeights has replaced the weights that were scored; "
    "to save them first, set that Snapshot's priority to 1"
)


class Snapshot(SavingAction, FiresOncePerWindow, LeavesWeights, SavesRun):
    """Saves model, optimizer and tracker state in the folder ``path`` when ``trigger`` fires.

    A value trigger saves at once, and any other at the next safe point. ``path`` may hold
    ``{step}`` and ``{epoch}``. With ``keep``, only so many stay: the best if the trigger is
    `Improved`, and otherwise the newest.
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
        self._improved = {Score(p.mode, p.name): p for p in parts if isinstance(p, Improved)}
        self._has_only_scores = all(isinstance(part, Improved) for part in parts)
        self._held: tuple[Shelf, Holder] | None = None  # on rank 0, during a run
        self._scored_step: int | None = None
        self._waiting_since: int | None = None
        self._saved_step: int | None = None  # of the last save at a safe point
        self._saved_at_end: str | None = None  # the folder, during training's clean end
        self._scores: dict[str, float] = {}  # of the save that comes next
        self._is_flushing = self._is_joint = False

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        has_own_path = "{rank" in self._store.template.text
        self._is_joint = check_sharding(controls, self._state.ranks > 1, has_own_path)
        self._waiting_since = self._saved_step = None
        if self._state.is_just_resumed:
            self._scores = {}  # they were of the model that the snapshot has replaced
        tracker.state_dict()  # fails if some state cannot be saved
        key = self._store.template.key
        if not self._is_for_scores:
            self._ledger.saved_at_safe_points.add(key)
        if tracker.internals.team.rank == 0 and self._held is None:
            shelf = self._ledger.shelves.get(key)
            if shelf is None or not shelf.holders:
                shelf = self._ledger.shelves[key] = Shelf(self._store, self._is_own)
            tops = {score: trigger.top for score, trigger in self._improved.items()}
            holder = Holder(repr(self.trigger), self.keep, tops, self._has_only_scores)
            self._held = shelf, shelf.add_holder(holder)

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        encode(tracker.state, "tracker.state")  # the loop may have filled it since `prepare`

    def on_late_safe_point(self, tracker: Tracker) -> None:
        if self._saved_step == tracker.step:
            tracker.at_safe_point(self._save)

    def on_release(self, tracker: Tracker) -> None:
        super().on_release(tracker)
        path, self._saved_at_end = self._saved_at_end, None
        if path is not None and self._state.has_ended:
            mark_ended(path)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        held, self._held, self._saved_at_end = self._held, None, None
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if held is not None:
                held[0].remove_holder(held[1])

    def on_trigger(self, tracker: Tracker) -> None:
        row, state, key = tracker.trigger_row, tracker.internals.state, self._store.template.key
        if row is not None:
            self._note_scores(tracker, row)
        if self._is_flushing:
            return  # the save that is under way comes after these rows
        is_resumed_from = state.is_training and key in state.resume_paths
        # A step's value comes up to a window late, so its weights are gone whether we wait or not.
        if row is None or (is_resumed_from and row["phase"] == "train"):
            self._note_wait(tracker)
            tracker.at_safe_point(self._save)
            return
        self._save(tracker)
        if is_resumed_from and key in self._ledger.saved_at_safe_points:
            self._scored_step = tracker.step
            tracker.at_safe_point(self._save_whole_step)

    def _note_scores(self, tracker: Tracker, row: dict[str, Any]) -> None:
        found = {score.key: one.score_in(row) for score, one in self._improved.items()}
        self._scores = {key: value for key, value in found.items() if value is not None}
        if self._scores and row["phase"] == "train" and row["step"] != tracker.step:
            tracker.internals.state.warn_once(
                "late score",
                f"{self.trigger!r} fired for step {row['step']}, whose value came "
                f"{tracker.step - row['step']} steps late, so the weights of step {tracker.step} "
                "are saved in its place; score with tracker.report, or set flush_every=1",
            )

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
        team, is_score = tracker.internals.team, tracker.trigger_row is not None
        if self._state.is_mid_step:
            return
        if not is_score:
            self._scored_step, self._waiting_since, self._saved_step = None, None, tracker.step
            self._state.note_save()
        self._is_flushing = True
        try:
            tracker.flush()
            if tracker.internals.before_action is not None and not is_score:
                tracker.internals.before_action(tracker)
        finally:
            self._is_flushing = False
        scores, self._scores = self._scores, {}
        with SHUTDOWN.saving():
            own = {"replay": tracker.internals.replay.save()}
            own["state"] = encode(tracker.state, "tracker.state")
            ranks = team.gather((own, controls.rank_state() if team.rank else None))
            joint: Any = JointSave(controls, team) if self._is_joint else None
            if joint and not team.is_together:
                logger.warning("nothing is saved: the model is sharded, and the ranks have parted")
            elif self._held is not None:
                fill = partial(_fill, joint or controls, ranks)
                self._write(tracker, joint or controls, fill, scores, is_score)
            if joint:
                joint.finish()
            # No rank looks for the snapshot before it is there.
            team.check_same(tracker.step, "the step that they save")

    def _write(
        self, tracker: Tracker, controls: Controls, fill: Any, scores: Any, is_score: bool
    ) -> None:
        assert self._held is not None
        (shelf, holder), saved = self._held, tracker.state_dict()
        path = self._store.template.fill(tracker.step, tracker.epoch)
        row, restored_at = tracker.trigger_row, self._ledger.restored_at
        if scores and row is not None and restored_at == (tracker.step, row["time"]):
            self._state.warn_once("restored first", _RESTORED_FIRST.format(shown(path)))
            return
        if self._state.has_spiked or (scores and row is not None and self._is_undone(row)):
            logger.warning("%s is not saved, because its training is rolled back", shown(path))
            return
        infinite = self._check_health(tracker, controls, path)
        has_other_weights = tracker.step in (restored_at[0], self._state.rolled_back_at)
        is_resumed_here = self._state.loaded_step == tracker.step and not has_other_weights
        fields = shelf.make_room(path, holder, scores, tracker.step, is_resumed_here)
        if infinite is None or fields is None:
            return
        stop = self._state.final_stop
        shelf.write(
            path,
            fill,
            model=controls.snapshot_file_name(),
            tracker=saved,
            latest=encode_scalars(tracker.latest),
            for_score=is_score,
            stop=stop and stop.reason,
            stop_lasts=stop is not None,
            stop_owner=stop and stop.owner,
            stage=self._state.stage,
            infinite=infinite,
            **self._ledger.experiments.fields(controls),
            **fields,
        )
        self._ledger.infinite = infinite
        if stop is not None:
            self._stopping.append(path)
        if self._state.is_ending:
            self._saved_at_end = path
        # A copy of what a rollback has put back is unproven, and must push no older one out.
        if self._state.rolled_back_at != tracker.step:
            shelf.prune((tracker.step, tracker.epoch))

    def _is_undone(self, row: dict[str, Any]) -> bool:
        is_same_row = row["time"] == self._ledger.rolled_back_for
        return is_same_row or self._state.is_undone(row["phase"], row["step"])

    def _check_health(self, tracker: Tracker, controls: Controls, path: str) -> list[str] | None:
        """Return the names that hold an infinity, or None if this state must not be saved."""
        assert self._held is not None
        is_current = self._state.rolled_back_at != tracker.step
        if self._state.diverged or (is_current and not is_finite(tracker.latest.get("loss"))):
            logger.warning("%s is not saved, because a value is not finite", shown(path))
            return None
        found, before = controls.find_non_finite(), self._ledger.infinite
        previous = self._held[0].newest_own() if before is None and found else None
        before = before if previous is None else previous.manifest.get("infinite")
        for name, value in found.items():
            if math.isnan(value) or (before is not None and name not in before):
                logger.warning("%s is not saved, because %s holds %s", shown(path), name, value)
                return None
        return sorted(found)


def _fill(controls: Controls, ranks: list[RankState], folder: str) -> None:
    controls.save(os.path.join(folder, controls.snapshot_file_name()))
    if not any(files for _, _, files in os.walk(folder)):
        raise RuntimeError(
            f"Controls.save wrote nothing in {folder}; write to the path it is given"
        )
    write_ranks(folder, ranks)
