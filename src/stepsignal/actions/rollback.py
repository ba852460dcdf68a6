"""The action that undoes a spike, by loading a snapshot from before it."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from stepsignal.actions.decay import Decay
from stepsignal.actions.snapshot import Snapshot
from stepsignal.actions.stored import StoreAction, owner_of
from stepsignal.controls import Controls, read_setting
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.trigger import Trigger, TriggerLike, as_trigger
from stepsignal.layers.callback_states import CallbackStates
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.safe_points import SafePoints
from stepsignal.layers.saves import Saves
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

#: A spike within this many steps of a rollback means that the rollback has failed.
_SOON_STEPS = 20
#: A spike within this many steps shows that the restored weights were already ruined, and with
#: them any snapshot that has been saved since.
_AT_ONCE_STEPS = 3


class _Attempt(NamedTuple):
    """A rollback that was made at ``step``, to the snapshot of ``to_step``."""

    step: int
    to_step: int
    #: Whether a later report has come without a spike.
    has_passed_report: bool = False

    def steps_until(self, row: dict[str, Any]) -> int:
        """Return the steps from the rollback to a spike, or 0 if the first report since has it."""
        is_first_report = row.get("phase") == "report" and not self.has_passed_report
        return 0 if is_first_report else int(row["step"]) - self.step


class Rollback(StoreAction):
    """Puts back the weights and the optimizer's state from before the row that fired ``trigger``.

    They come from this run's newest such snapshot at ``path``. The step, the data and the learning
    rate are not rolled back. If the spike comes back at once, the next rollback goes to an older
    snapshot. Without a snapshot, or once ``max_times`` rollbacks in a row have failed, it stops the
    run.

    A `Snapshot` must save to the same path, and should keep at least two. The rollback happens at
    the next safe point, and nothing is saved until then. In a loop without safe points it happens
    inside ``record``, so call that after the update. It is reported as ``rollback/to_step``.
    `MovingMean` and `Averages` forget the steps that are undone. A function under ``when(trigger)``
    still sees the ruined model, and a `Decay` with the same trigger lowers the rate each time.

    A rollback counts as failed unless it is followed by both 20 healthy steps and a new snapshot.

    Its snapshot is taken to be ruined if the next spike comes within 3 steps. The same holds for up
    to 20 steps if nothing has been saved since. A ruined snapshot moves to ``<path>.kept-N``.

    Your own controls need ``roll_back``, or else ``load``. With only ``load``, they also need
    ``get`` and ``scale``, or the learning rate is taken back too.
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
        self._times_in_a_row = 0
        self._last_attempt: _Attempt | None = None
        #: The row that has fired the trigger, until its rollback is carried out.
        self._spike_row: dict[str, Any] | None = None

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        if not self._others_on_template(tracker, Snapshot):
            raise ValueError(
                f"no Snapshot saves to {self._template.text}, where Rollback looks for one; "
                "give both the same path"
            )
        if Resumes.of(tracker).is_just_resumed:
            self._spike_row = None

    def on_window(self, tracker: Tracker, window: Window) -> None:
        """Note when a score has come since the last rollback without firing another."""
        last = self._last_attempt
        if last is None or WeightHistory.of(tracker).has_spiked:
            return
        is_score = window.steers and window.phase == "report" and not is_log(window.names)
        if is_score and window.table.steps[-1] > last.step:
            self._last_attempt = last._replace(has_passed_report=True)

    def on_trigger(self, tracker: Tracker) -> None:
        row = tracker.trigger_row
        weights = WeightHistory.of(tracker)
        if row is not None and not weights.has_spiked:
            return  # this row was in the same window as a spike that is already rolled back
        if self._spike_row is None:
            self._spike_row = row or {"step": tracker.step}
            weights.expect_rollback(self._carry_out)
            # In the middle of a step, the loop may have yet to apply a gradient of these weights.
            if SafePoints.of(tracker).is_one_coming:
                tracker.at_safe_point(self._carry_out)
            else:
                self._carry_out(tracker)

    def _carry_out(self, tracker: Tracker) -> None:
        """Call `act` for the waiting rollback, unless another action has brought it forward."""
        if self._spike_row is not None:
            WeightHistory.of(tracker).begin_rollback()
            super().on_trigger(tracker)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._spike_row = None

    def act(self, tracker: Tracker, controls: Controls) -> None:
        if self._spike_row is None:
            return
        tracker.flush()  # so that every row which comes later is of the restored weights
        Saves.of(tracker).settle(tracker, with_uploads=False)
        row, self._spike_row = self._spike_row, None
        weights = WeightHistory.of(tracker)
        if not weights.has_spiked and weights.rolled_back_at == tracker.step:
            return  # another Rollback has done it
        folder, ruined_from = self._choose_snapshot(tracker, row)
        savers = self._manager.savers
        for saver in savers.values():
            saver.note_weights_replaced()
        # Neither a later rollback nor a restart may load the ruined snapshots.
        templates = {self._template.key, *Resumes.of(tracker).templates}
        for key in templates & set(savers):
            savers[key].discard_steps(owner_of(tracker), ruined_from, tracker.step)
        fired = f"{self.trigger!r} fired at step {row['step']}"
        if folder is None:
            where = self._template.text
            self._give_up(tracker, f"{fired}, and {where} has no snapshot to roll back to")
        elif self._times_in_a_row >= self.max_times:
            self._give_up(tracker, f"{fired}, after max_times={self.max_times} rollbacks in a row")
        else:
            logger.warning(
                "%s, so step %d rolls back to %s", fired, tracker.step, shown(folder.path)
            )
            self._restore(tracker, controls, folder)

    def _choose_snapshot(self, tracker: Tracker, row: dict[str, Any]) -> tuple[Folder | None, int]:
        """Return the snapshot to go back to, and the first step whose snapshots are discarded."""
        last = self._last_attempt
        newest = self._snapshot_before(tracker, row["step"])
        if last is None:
            self._times_in_a_row = 0  # a state of release 0.2 counts the whole run's rollbacks
            return newest, row["step"]
        steps_lasted = last.steps_until(row)
        has_saved_since = newest is not None and newest.position[0] > last.step
        if has_saved_since and steps_lasted > _SOON_STEPS:
            self._times_in_a_row = 0
        if steps_lasted <= (_AT_ONCE_STEPS if has_saved_since else _SOON_STEPS):
            # The last rollback has failed. Try an older snapshot, or else the same one again.
            for ruined_from in (last.to_step, last.to_step + 1):
                older = self._snapshot_before(tracker, ruined_from)
                if older is not None:
                    return older, ruined_from
        return newest, row["step"]

    def _snapshot_before(self, tracker: Tracker, step: int) -> Folder | None:
        try:
            return self._finder(tracker).newest_before(owner_of(tracker), step)
        except DamagedSnapshotError as error:
            logger.warning("%s", error)
            return None

    def _restore(self, tracker: Tracker, controls: Controls, folder: Folder) -> None:
        """Load the snapshot, and keep each setting that a `Decay` governs at its current value."""
        callbacks = Dispatcher.of(tracker).callbacks
        decayed = {callback.name for callback in callbacks if isinstance(callback, Decay)}
        before = {name: read_setting(controls, name) for name in sorted(decayed)}
        self._load_model(tracker, controls, "roll_back", folder)
        for name, value in before.items():
            now = read_setting(controls, name)
            if value is not None and now and now != value:
                controls.scale(name, value / now)
        self._times_in_a_row += 1
        self._last_attempt = _Attempt(tracker.step, folder.position[0])
        self._manager.unproven_until = tracker.step + _AT_ONCE_STEPS
        WeightHistory.of(tracker).note(tracker, Replacement.ROLLBACK)
        CallbackStates.of(tracker).roll_back_to(folder.manifest["tracker"])
        tracker.report({"rollback/to_step": folder.position[0]})

    def _give_up(self, tracker: Tracker, reason: str) -> None:
        logger.warning("stopping: %s", reason)
        StopRequests.of(tracker).request(reason, StopKind.DIVERGED)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"times": self._times_in_a_row}
        if self._last_attempt is not None:
            state["last"] = list(self._last_attempt)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._times_in_a_row = state["times"]
        self._last_attempt = _Attempt(*state["last"]) if "last" in state else None
