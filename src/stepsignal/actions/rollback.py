"""The action that undoes the training since a spike."""

from __future__ import annotations

import os
from typing import Any

from stepsignal.actions.decay import Decay
from stepsignal.actions.stored import StoreAction
from stepsignal.core.controls import Controls
from stepsignal.core.protocols import KeepsRunState, VoidsTraining
from stepsignal.core.tracker import Tracker
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger
from stepsignal.storage.snapshots.folder import DamagedSnapshotError, Folder
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown


class Rollback(StoreAction, VoidsTraining, KeepsRunState):
    """Puts back the weights and the optimizer's state from before the row that fired ``trigger``.

    They come from this run's newest such snapshot at ``path``. The step, the data and the learning
    rate go on. Without such a snapshot, or after ``max_times``, it stops the run.
    """

    priority = 2000
    needs = ("roll_back",)

    def __init__(
        self, path: str | os.PathLike[str], trigger: TriggerLike, *, max_times: int = 3
    ) -> None:
        super().__init__(path)
        self.trigger: Trigger = as_trigger(trigger)
        self.max_times = checks.whole_number("max_times", max_times, 0)
        self._times = 0
        self._row: dict[str, Any] | None = None  # that has fired, and is still to be undone

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        if self._state.is_just_resumed:
            self._row = None

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        template = self._store.template
        if tracker.internals.team.rank == 0 and template.key not in self._ledger.shelves:
            logger.warning("no Snapshot saves to %s, where Rollback looks for one", template.text)

    def on_trigger(self, tracker: Tracker) -> None:
        state, row = tracker.internals.state, tracker.trigger_row
        if row is not None and not state.has_spiked:
            return  # it came in one window with the row that has been undone
        if self._row is None:
            self._row = row or {"step": tracker.step, "time": None}
            state.note_spike()
            tracker.internals.before_action = self._take_turn
            # In the middle of a step, the loop may have yet to apply a gradient of these weights.
            if state.expects_safe_point:
                tracker.at_safe_point(self._take_turn)
            else:
                self._take_turn(tracker)

    def _take_turn(self, tracker: Tracker) -> None:
        if self._row is not None:
            tracker.internals.before_action = None
            super().on_trigger(tracker)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._row = None

    def act(self, tracker: Tracker, controls: Controls) -> None:
        if self._row is None:
            return
        tracker.flush()  # so that every row which comes later is of the restored weights
        row, self._row = self._row, None
        if not self._state.has_spiked and self._state.rolled_back_at == tracker.step:
            return  # another Rollback has done it
        folder = self._snapshot_before(row["step"])
        self._check_all_ranks_found(folder, tracker)
        for shelf in self._ledger.shelves.values():
            shelf.note_other_weights()
        for key in {self._store.template.key, *self._state.resume_paths} & {*self._ledger.shelves}:
            self._ledger.shelves[key].set_aside_from(row["step"], tracker.step)
        fired = f"{self.trigger!r} fired at step {row['step']}"
        if folder is None:
            where = self._store.template.text
            self._give_up(tracker, f"{fired}, and {where} has no snapshot to roll back to")
        elif self._times >= self.max_times:
            self._give_up(tracker, f"{fired}, after max_times={self.max_times} rollbacks")
        else:
            logger.warning(
                "%s, so step %d rolls back to %s", fired, tracker.step, shown(folder.path)
            )
            self._restore(tracker, controls, folder, row)

    def _snapshot_before(self, step: int) -> Folder | None:
        try:
            return self._store.newest_before(self._is_own, step)
        except DamagedSnapshotError as error:
            logger.warning("%s", error)
            return None

    def _restore(
        self, tracker: Tracker, controls: Controls, folder: Folder, row: dict[str, Any]
    ) -> None:
        # What the controls' own `load` takes back may include a setting that has decayed since.
        is_by_load = not checks.overrides(controls, Controls, "roll_back")
        names = tracker.internals.shared.get(Decay, ()) if is_by_load else ()
        before = {name: controls.get(name) for name in names if not controls.why_unable("get")}
        controls.roll_back(folder.model_path)
        for name, value in before.items():
            if controls.get(name) not in (value, 0):
                controls.scale(name, value / controls.get(name))
        self._times += 1
        self._state.note_rollback()
        self._ledger.rolled_back_for = row["time"]
        tracker.internals.follow_weights(folder.manifest["tracker"])
        tracker.report({"rollback/to_step": folder.position[0]})

    def _give_up(self, tracker: Tracker, reason: str) -> None:
        logger.warning("stopping: %s", reason)
        self._state.note_divergence()
        tracker.request_stop(reason, final=True)

    def state_dict(self) -> dict[str, Any]:
        return {"times": self._times}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._times = state["times"]
