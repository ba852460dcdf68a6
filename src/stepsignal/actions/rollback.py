"""The action that undoes the training since a spike."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from stepsignal.actions.decay import Decay
from stepsignal.actions.snapshot import Snapshot
from stepsignal.actions.stored import StoreAction
from stepsignal.controls import Controls, read_setting
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger
from stepsignal.layers.callback_states import CallbackStates
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.safe_points import SafePoints
from stepsignal.layers.stopping import StopRequests
from stepsignal.layers.weights import Replacement, WeightHistory
from stepsignal.rows.names import is_log
from stepsignal.rows.window import Window
from stepsignal.storage.snapshots.folder import DamagedSnapshotError, Folder
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown
from stepsignal.support.stops import StopKind
from stepsignal.tracker import Tracker

#: A spike within so many steps of a rollback means that the rollback has failed.
_SOON = 20
#: Within so many it shows that the weights were already ruined, also those saved in between.
_AT_ONCE = 3


class _Attempt(NamedTuple):
    step: int
    to_step: int
    #: Whether a later report has come without a spike.
    has_passed_report: bool = False

    def steps_until(self, row: dict[str, Any]) -> int:
        """A spike in the first report after the rollback counts as coming at once."""
        is_first_report = row.get("phase") == "report" and not self.has_passed_report
        return 0 if is_first_report else int(row["step"]) - self.step


class Rollback(StoreAction):
    """Puts back the weights and the optimizer's state from before the row that fired ``trigger``.

    They come from this run's newest such snapshot at ``path``. The step, the data and the learning
    rate go on. If the spike comes back at once, the next rollback goes to an older snapshot.
    Without a snapshot, or once ``max_times`` rollbacks in a row have failed, it stops the run.
    """

    priority = 2000
    needs = ("roll_back",)
    _keeps_run_state = True
    _rolls_back_training = True

    def __init__(
        self, path: str | os.PathLike[str], trigger: TriggerLike, *, max_times: int = 3
    ) -> None:
        super().__init__(path)
        self.trigger: Trigger = as_trigger(trigger)
        self.max_times = checks.whole_number("max_times", max_times, 0)
        self._times = 0  # in a row
        self._last: _Attempt | None = None
        self._row: dict[str, Any] | None = None  # that has fired, and is still to be undone

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        if not self._others_on_template(tracker, Snapshot):
            raise ValueError(
                f"no Snapshot saves to {self._store.template.text}, where Rollback looks for one; "
                "give both the same path"
            )
        if Resumes.of(tracker).is_just_resumed:
            self._row = None

    def on_window(self, tracker: Tracker, window: Window) -> None:
        last = self._last
        if last is None or WeightHistory.of(tracker).has_spiked:
            return
        is_score = window.steers and window.phase == "report" and not is_log(window.names)
        if is_score and window.table.steps[-1] > last.step:
            self._last = last._replace(has_passed_report=True)

    def on_trigger(self, tracker: Tracker) -> None:
        row = tracker.trigger_row
        if row is not None and not WeightHistory.of(tracker).has_spiked:
            return  # it came in one window with the row that has been undone
        if self._row is None:
            self._row = row or {"step": tracker.step}
            WeightHistory.of(tracker).expect_rollback(self._take_turn)
            # In the middle of a step, the loop may have yet to apply a gradient of these weights.
            if SafePoints.of(tracker).is_one_coming:
                tracker.at_safe_point(self._take_turn)
            else:
                self._take_turn(tracker)

    def _take_turn(self, tracker: Tracker) -> None:
        if self._row is not None:
            WeightHistory.of(tracker).begin_rollback()
            super().on_trigger(tracker)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._row = None

    def act(self, tracker: Tracker, controls: Controls) -> None:
        if self._row is None:
            return
        tracker.flush()  # so that every row which comes later is of the restored weights
        row, self._row = self._row, None
        if (
            not WeightHistory.of(tracker).has_spiked
            and WeightHistory.of(tracker).rolled_back_at == tracker.step
        ):
            return  # another Rollback has done it
        folder, ruined_from = self._choose(row)
        self._check_all_ranks_found(folder, tracker)
        for retained in self._manager.retained.values():
            retained.note_weights_replaced()
        for key in {self._store.template.key, *Resumes.of(tracker).templates} & {
            *self._manager.retained
        }:
            self._manager.retained[key].discard_steps(ruined_from, tracker.step)
        fired = f"{self.trigger!r} fired at step {row['step']}"
        if folder is None:
            where = self._store.template.text
            self._give_up(tracker, f"{fired}, and {where} has no snapshot to roll back to")
        elif self._times >= self.max_times:
            self._give_up(tracker, f"{fired}, after max_times={self.max_times} rollbacks in a row")
        else:
            logger.warning(
                "%s, so step %d rolls back to %s", fired, tracker.step, shown(folder.path)
            )
            self._restore(tracker, controls, folder)

    def _choose(self, row: dict[str, Any]) -> tuple[Folder | None, int]:
        """Return the snapshot to go back to, and the first step whose snapshots are given up."""
        last, newest = self._last, self._snapshot_before(row["step"])
        if last is None:
            self._times = 0  # release 0.2 counted those of the whole run
            return newest, row["step"]
        lasted = last.steps_until(row)
        has_saved_since = newest is not None and newest.position[0] > last.step
        if has_saved_since and lasted > _SOON:
            self._times = 0
        if lasted <= (_AT_ONCE if has_saved_since else _SOON):
            for ruined_from in (last.to_step, last.to_step + 1):  # or else the same one again
                older = self._snapshot_before(ruined_from)
                if older is not None:
                    return older, ruined_from
        return newest, row["step"]

    def _snapshot_before(self, step: int) -> Folder | None:
        try:
            return self._store.newest_before(self._is_own, step)
        except DamagedSnapshotError as error:
            logger.warning("%s", error)
            return None

    def _restore(self, tracker: Tracker, controls: Controls, folder: Folder) -> None:
        # What the controls take back may include a setting that has decayed since.
        decayed = {one.name for one in Dispatcher.of(tracker).callbacks if isinstance(one, Decay)}
        before = {name: read_setting(controls, name) for name in sorted(decayed)}
        controls.roll_back(folder.model_path)
        for name, value in before.items():
            now = read_setting(controls, name)
            if value is not None and now and now != value:
                controls.scale(name, value / now)
        self._times, self._last = self._times + 1, _Attempt(tracker.step, folder.position[0])
        self._manager.unproven_until = tracker.step + _AT_ONCE
        WeightHistory.of(tracker).note(tracker, Replacement.ROLLBACK)
        CallbackStates.of(tracker).roll_back_to(folder.manifest["tracker"])
        tracker.report({"rollback/to_step": folder.position[0]})

    def _give_up(self, tracker: Tracker, reason: str) -> None:
        logger.warning("stopping: %s", reason)
        StopRequests.of(tracker).request(reason, StopKind.DIVERGED)

    def state_dict(self) -> dict[str, Any]:
        return {"times": self._times, **({"last": list(self._last)} if self._last else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._times = state["times"]
        self._last = _Attempt(*state["last"]) if "last" in state else None
