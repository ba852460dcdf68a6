"""The action that saves a snapshot, which is a checkpoint of the model and the tracker.

One save takes this course:

1. `Snapshot.on_trigger` chooses the moment. Most saves wait for a safe point, from which a resume
   is exact (layers/safe_points.py). A save for a *score*, which a row's value has fired, is made at
   once, while the model still has the weights that were scored. If that row is a step's and
   `Resume` reads this path, it waits too, and is an ordinary save.
2. `Snapshot.act` delivers the pending rows, so that the callbacks' state is as new as the model.
   It then waits for the save before it.
3. saving.py has the ranks agree on the save, and makes the request that describes it. It then has
   the controls copy their state into host memory (capture.py). This is all that the loop waits for.
4. A worker checks the copy for NaN, and writes it into a temporary folder (save.py). The `Saver`
   adds the manifest and commits the folder. Only then does it prune older snapshots.
5. At a later safe point, layers/saves.py finds the worker done, and `Snapshot._note_result` and the
   callbacks' ``on_snapshot`` are called.

A final save makes no copy, and does all of this in the training thread.

resume.py reads the snapshot back.
"""

from __future__ import annotations

import os
from functools import partial
from typing import Any, NamedTuple

from stepsignal.actions.save import Result, Save
from stepsignal.actions.saving import Order, prepare_save, stop_to_save
from stepsignal.actions.sharded import check_sharding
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
from stepsignal.layers.saves import Saves
from stepsignal.layers.stages import Stages
from stepsignal.layers.waiting import do_nothing
from stepsignal.layers.weights import WeightHistory
from stepsignal.process.shutdown import SHUTDOWN
from stepsignal.storage.snapshots.folder import mark_ended
from stepsignal.storage.snapshots.local import LocalStorage
from stepsignal.storage.snapshots.retention import Retention
from stepsignal.storage.snapshots.saver import Saver
from stepsignal.storage.snapshots.scores import Score
from stepsignal.storage.snapshots.worker import wait_for_saves
from stepsignal.support import checks
from stepsignal.support.errors import attempt, logger, raise_first
from stepsignal.support.json_safe import encode
from stepsignal.support.paths import shown
from stepsignal.tracker import Tracker
from stepsignal.triggers.values import Improved, Standing

_LONG_WAIT_STEPS = 1000


class _Occasion(NamedTuple):
    """How things stood when a save began. Its result may come many steps later."""

    path: str
    #: Each trigger whose score is saved, with the best scores that it had.
    standings: list[tuple[Improved, Standing]]
    #: Whether the snapshot holds a final stop.
    has_stop: bool
    is_at_end: bool
    #: Whether it is an error if the snapshot is not saved.
    must_succeed: bool


class Snapshot(SavingAction, SavesRun):
    """Saves model, optimizer and tracker state in the folder ``path`` when ``trigger`` fires.

    A report's value saves at once, and a step, an epoch or the clock at the next safe point.
    ``path`` may hold ``{step}`` and ``{epoch}``. With ``keep``, only that many snapshots stay: the
    best if the trigger is `Improved`, and otherwise the newest. A model whose trained weights or
    optimizer state are not finite is not saved, and at the end of training that is an error.

    The loop waits only while the state is copied, and the copy is written in the background. The
    callbacks get ``on_snapshot`` once the snapshot is whole. By default a copy is made if it fits
    well within the free memory. With ``background=True`` it is always made, and with False the loop
    waits for the whole save. A final save, as for `AtEnd` or a signal, makes no copy.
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
        self._retention = Retention(self.keep, top_counts, has_only_scores)
        self.saves_best = bool(top_counts)
        #: Commits and prunes the snapshots. Only rank 0 has it, and only during a run.
        self._saver: Saver | None = None
        #: The latest save of the open run.
        self._last_save: Save | None = None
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
        self._is_sharded = False

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        if self._others_on_template(tracker, Snapshot):
            raise ValueError(
                f"two Snapshot callbacks save to {self._template.text}, and would "
                "replace each other's; join their triggers with | in one, or give each its own path"
            )
        has_path_per_rank = "{rank" in self._template.text
        self._is_sharded = check_sharding(controls, Ranks.of(tracker).processes, has_path_per_rank)
        self._waiting_since = self._saved_step = None
        is_just_resumed = Resumes.of(tracker).is_just_resumed
        if is_just_resumed:
            self._pending_scores = {}  # they were of the model that the resume replaced
        tracker.state_dict()  # raises before training if some state cannot be saved
        WeightCheck.of(tracker).note_masks(controls, is_just_resumed)
        self._open_saver(tracker)

    def _open_saver(self, tracker: Tracker) -> None:
        """On rank 0, lock the path and read which snapshots it has, once for each run."""
        if Ranks.of(tracker).rank == 0 and self._saver is None:
            wait_for_saves(self._template.full_text)  # a run that was cut off may still write here
            storage = LocalStorage(self._template)
            self._saver = Saver(storage, self._retention, self._manager.verified)
            self._manager.savers[self._template.key] = self._saver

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
        saver, self._saver = self._saver, None
        save, self._last_save = self._last_save, None
        self._path_saved_at_end = None
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if saver is not None:
                self._manager.savers.pop(self._template.key, None)
            close = do_nothing if saver is None else saver.close
            if save is None:
                close()
            else:
                self._manager.buffers.release()
                save.close_after(close)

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
        # The pending rows may fire a rollback or this very callback, so they come first.
        self._is_flushing = True
        errors: list[BaseException] = []
        try:
            tracker.flush()
            if not is_score:
                WeightHistory.of(tracker).hasten_rollback(tracker)
            self._wait_for_earlier_save(tracker, errors)
        finally:
            self._is_flushing = False
        with SHUTDOWN.saving():  # a signal's time limit does not cut the save off
            attempt(errors, self._begin_save, tracker, controls, is_score)
        raise_first(errors)

    def _wait_for_earlier_save(self, tracker: Tracker, errors: list[BaseException]) -> None:
        """Raise that save's error, or put it into ``errors`` if this one is the last chance."""
        try:
            Saves.of(tracker).settle(tracker)
        except Exception as error:
            if not _is_final(tracker):
                raise
            errors.append(error)

    def _begin_save(self, tracker: Tracker, controls: Controls, is_score: bool) -> None:
        scores, self._pending_scores = self._pending_scores, {}
        occasion = self._occasion(tracker, scores, is_score)
        self._open_saver(tracker)  # an evaluation between two trainings is a run of its own
        background = False if _is_final(tracker) else self.background
        order = Order(self._template, self._saver, scores, is_score, self._is_sharded, background)
        on_result = partial(self._note_result, occasion)
        try:
            save = prepare_save(tracker, controls, order, on_result)
        except BaseException as error:
            on_result(Result(failure=repr(error)))
            raise
        if isinstance(save, str):
            on_result(Result(obstacle=save))
        else:
            self._last_save = save
            Saves.of(tracker).begin(tracker, save, in_background=background is not False)

    def _occasion(self, tracker: Tracker, scores: dict[str, float], is_score: bool) -> _Occasion:
        is_at_end = Progress.of(tracker).is_ending_cleanly
        is_cut_short = RunOutcome.of(tracker).has_diverged or Interruptions.of(tracker).signal
        scored = [trigger for score, trigger in self._improved.items() if score.key in scores]
        return _Occasion(
            path=self._template.fill(tracker.step, tracker.epoch),
            standings=[(trigger, trigger.standing) for trigger in scored],
            has_stop=stop_to_save(tracker) is not None,
            is_at_end=is_at_end,
            must_succeed=is_at_end and not is_score and not is_cut_short,
        )

    def _note_result(self, occasion: _Occasion, result: Result) -> None:
        """Note how a save has gone. Raise if a training that went well would be lost."""
        has_succeeded = result.obstacle is None and result.failure is None
        for trigger, standing in occasion.standings:
            trigger.note_save(standing if has_succeeded else None)
        is_rank_0 = self._saver is not None
        if result.path is not None and is_rank_0:
            self._manager.last_size = result.size
            if occasion.has_stop:
                self._paths_with_pending_stop.append(occasion.path)
            if occasion.is_at_end:
                self._path_saved_at_end = occasion.path
        if result.obstacle is not None:
            message = f"{shown(occasion.path)} is not saved, because {result.obstacle}"
            if occasion.must_succeed:
                raise RuntimeError(f"training has ended, but {message}")
            if is_rank_0:
                logger.warning("%s", message)


def _is_final(tracker: Tracker) -> bool:
    """Return whether no step may follow this save, so that a copy would gain nothing."""
    progress = Progress.of(tracker)
    is_ending = not progress.is_training or progress.is_closing or progress.must_end
    return is_ending or Interruptions.of(tracker).is_emergency
