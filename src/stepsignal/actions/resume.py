"""The action that lets a restarted script go on from its newest snapshot."""

from __future__ import annotations

import os
from typing import Any, Iterable, NamedTuple

from stepsignal.actions import experiment
from stepsignal.actions.experiment import Change, Experiment, Saved
from stepsignal.actions.stored import SavingAction
from stepsignal.controls import Controls
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Progress
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumed, Resumes
from stepsignal.layers.saved import state_for_branch
from stepsignal.layers.stages import Stages
from stepsignal.layers.stopping import identity_of
from stepsignal.process.rank import process_rank
from stepsignal.replay.replay import Replay
from stepsignal.rows.window import Window
from stepsignal.storage.snapshots.folder import Folder
from stepsignal.storage.snapshots.loading import find_snapshot
from stepsignal.storage.snapshots.ranks import read_rank
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import decode, update_in_place
from stepsignal.support.lines import log_resume
from stepsignal.support.paths import absolute, shown
from stepsignal.support.stops import Stop, StopKind
from stepsignal.tracker import Tracker


class _Comparison(NamedTuple):
    """Of the script with the snapshot. In a group, all ranks go by rank 0's."""

    changes: list[Change]
    #: Why the changes cannot be taken, if they cannot.
    refusal: str | None
    #: Whether the script is as an earlier stage of the run was, which a restart passes through.
    is_earlier_stage: bool


class Resume(SavingAction):
    """When training begins, loads everything from the newest snapshot at ``path``, if any.

    It raises a ``ValueError`` if the script's config, or a setting of its optimizers or schedulers,
    is not what the run began with.

    Args:
        keep_stop: A run that has had a final stop, as from `StopWhen`, stays stopped.
        accept_changes: The config keys and settings that may differ, as names or ``fnmatch``
            patterns; or True for all. Such a setting takes the script's value, times any `Decay`.
        start_from: Another run's snapshot. If ``path`` has none yet, a new run begins from that
            one's weights and position, with the script's own settings.
    """

    priority = 1000  # so that the others begin at the resumed position
    needs = ("load",)
    _may_be_added_later = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        keep_stop: bool = False,
        *,
        accept_changes: bool | Iterable[str] = False,
        start_from: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(path)
        checks.instance("keep_stop", keep_stop, bool)
        self.keep_stop = keep_stop
        self._accepted = experiment.checked_patterns(accept_changes)
        self._parent = None if start_from is None else absolute(start_from)
        #: Which tracker has trained, and how far. The tracker itself would make a cycle.
        self._reached: tuple[Progress, int] | None = None
        #: While the script passes through a stage that comes before the snapshot's.
        self._is_passing_through = False
        self._refusal_if_it_trains: str | None = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if error is not None:
            self._reached = None

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "train":
            self._reached = Progress.of(tracker), window.table.steps[-1]
            self._is_passing_through = False

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        refusal, self._refusal_if_it_trains = self._refusal_if_it_trains, None
        if refusal is not None and not Progress.of(tracker).is_closing:
            RunOutcome.of(tracker).note_refusal()
            raise ValueError(refusal)

    def on_end(self, tracker: Tracker) -> None:
        is_idle = (
            tracker.phase == "train"
            and Progress.of(tracker).is_ending_cleanly
            and Resumes.of(tracker).repeats_its_end
        )
        if is_idle and not (
            self._is_passing_through or Progress.of(tracker).final_stop or tracker.group.rank
        ):
            log_resume(
                f"this run had already finished at step {tracker.step}, so nothing was trained; "
                "to start a new run, use another folder"
            )

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        script = self._manager.experiments.of_script(tracker, controls)
        Resumes.of(tracker).note_template(self._store.template.key)
        folder, self._refusal_if_it_trains = self._store.newest(), None
        self._check_all_ranks_found(folder, tracker)
        has_trained = self._reached is not None and self._reached[0] is Progress.of(tracker)
        if folder is None:
            if self._parent is None:
                self._store.warn_of_near_misses()
            elif not has_trained:
                self._branch(find_snapshot(self._parent), script, tracker, controls)
        elif not has_trained or self._is_needed_again(tracker, folder.position[0]):
            self._resume(folder, script, tracker, controls)

    def _is_needed_again(self, tracker: Tracker, step: int) -> bool:
        """After a clean end, a snapshot never takes the run back."""
        assert self._reached is not None
        return self._is_passing_through or tracker.step < step >= self._reached[1]

    def _resume(
        self, folder: Folder, script: Experiment, tracker: Tracker, controls: Controls
    ) -> None:
        saved, path = Saved(folder.manifest), shown(folder.path)
        compared = self._comparable(script, saved, tracker, controls)
        found = Ranks.of(tracker).processes.broadcast(self._compare(saved, compared, path))
        if found.refusal is not None and not found.is_earlier_stage:
            raise ValueError(found.refusal)
        self._refusal_if_it_trains = found.refusal
        self._manager.experiments.go_on_from(saved, script, found.changes)
        if folder.position[0] < tracker.step == Resumes.of(tracker).loaded_step:
            return  # the trainer's own checkpoint is newer, and has the tracker's state
        if found.refusal is not None and controls.why_unable("load_weights") is None:
            controls.load_weights(folder.model_path)  # the snapshot's optimizer is a later stage's
        else:
            controls.load(folder.model_path)
            self._take_accepted(saved, compared, found.changes, controls)
        state = folder.manifest["tracker"]
        tracker.load_state_dict({**state, "config": {}} if found.is_earlier_stage else state)
        tracker.latest.clear()
        tracker.latest.update(decode(folder.manifest["latest"]))
        self._finish_loading(folder, tracker, controls)
        logger.info("resumed from %s at step %d", path, tracker.step)
        is_earlier = found.is_earlier_stage or Stages.of(tracker).number < folder.manifest.get(
            "stage", 0
        )
        self._is_passing_through = is_earlier
        stop = self._earlier_stop(folder, tracker) or self._kept_stop(folder, tracker)
        resumed = Resumed.FINISHED if folder.has_ended else Resumed.UNFINISHED
        Resumes.of(tracker).note_resume(Resumed.EARLIER_STAGE if is_earlier else resumed)
        if stop is not None:
            Progress.of(tracker).stop(stop)
        if folder.manifest.get("for_score"):
            logger.warning(
                "%s was saved for a score: the loop's work beside it may be skipped or redone; "
                "give that Snapshot a trigger by step, epoch or end too",
                path,
            )

    def _comparable(
        self, script: Experiment, saved: Saved, tracker: Tracker, controls: Controls
    ) -> Experiment:
        """Return as much of the script's experiment as the snapshot can be asked about."""
        if saved.has_only_rates and script.settings:
            script = script._replace(settings=dict(Controls.optimizer_settings(controls)))
        if (
            process_rank()
            and Ranks.of(tracker).size == 1
            and "{rank" not in self._store.template.text
        ):
            script = script._replace(config={})  # it has rank 0's, whose local_rank differs
        return script

    def _compare(self, saved: Saved, script: Experiment, path: str) -> _Comparison:
        changes = saved.changes(script, saved.experiments[-1])
        refused = [change for change in changes if not change.is_among(self._accepted)]
        return _Comparison(
            changes,
            experiment.refusal(path, refused, self._accepted) if refused else None,
            bool(changes) and saved.is_of_earlier_stage(script),
        )

    def _take_accepted(
        self, saved: Saved, script: Experiment, changes: list[Change], controls: Controls
    ) -> None:
        names = [change.name for change in changes if change.is_setting]
        if not names:
            return
        first = saved.experiments[-1].settings
        loaded = Controls.optimizer_settings(controls) if saved.has_only_rates else saved.settings
        wanted = {
            name: experiment.rescaled(script.settings[name], first.get(name), loaded.get(name))
            for name in names
            if name in script.settings  # rank 0 may have parameter groups that others lack
        }
        if saved.has_only_rates:
            Controls.set_optimizer_settings(controls, wanted)
        else:
            controls.set_optimizer_settings(wanted)

    def _branch(
        self, parent: Folder, script: Experiment, tracker: Tracker, controls: Controls
    ) -> None:
        self._check_all_ranks_found(parent, tracker)
        state = state_for_branch(tracker, parent.manifest["tracker"])
        controls.load(parent.model_path)
        controls.set_optimizer_settings(script.settings)
        tracker.load_state_dict(state)
        self._finish_loading(parent, tracker, controls)
        Resumes.of(tracker).note_resume()
        RunIdentity.of(tracker).note_parent(parent.path, parent.run_id, tracker.step)
        logger.info("began from %s at step %d", shown(parent.path), tracker.step)

    def _finish_loading(self, folder: Folder, tracker: Tracker, controls: Controls) -> None:
        self._manager.resumed_from = folder.model_path
        self._load_own_rank(folder, tracker, controls)
        self._manager.verified.add(folder.path)
        self._reached = Progress.of(tracker), tracker.step

    def _load_own_rank(self, folder: Folder, tracker: Tracker, controls: Controls) -> None:
        rank = Ranks.of(tracker).rank if Ranks.of(tracker).size > 1 else 0
        own, of_controls = read_rank(folder.path, rank)
        if own is not None:
            Replay.of(tracker).load(own["replay"])
            update_in_place(tracker.state, decode(own["state"]))
        elif rank:
            logger.warning(
                "%s lacks rank %d, which goes on from its own seed and rank 0's tracker.state; "
                "for an exact resume, keep the number of ranks, and fork the loaders' workers",
                shown(folder.path),
                rank,
            )
        if of_controls is not None:
            controls.load_rank_state(of_controls)

    def _earlier_stop(self, folder: Folder, tracker: Tracker) -> Stop | None:
        """Return the final stop that ended this stage, if the snapshot is of a later one."""
        stages = Stages.of(tracker)
        stop = stages.saved_stop()
        if stop is None or stages.number >= folder.manifest.get("stage", 0):
            return None
        return stop if _is_still_wanted(stop, folder.manifest, tracker) else None

    def _kept_stop(self, folder: Folder, tracker: Tracker) -> Stop | None:
        """Return the snapshot's final stop, if that still holds."""
        manifest = folder.manifest
        if not (manifest.get("stop_lasts") and (self.keep_stop or folder.is_stopping)):
            return None
        stop = Stop(manifest["stop"], StopKind.FINAL, manifest.get("stop_owner"))
        if not _is_still_wanted(stop, manifest, tracker):
            return None
        if folder.is_stopping:
            self._stopping.append(folder.path)
        remedy = f"pass start_from={shown(folder.path)!r} with another folder"
        if stop.owner is not None:
            remedy = f"change or remove {stop.owner}"
        if tracker.group.rank == 0:
            logger.warning(
                "this run has finished, because %s; to train on, %s", stop.reason, remedy
            )
        return stop


def _is_still_wanted(stop: Stop, manifest: dict[str, Any], tracker: Tracker) -> bool:
    callbacks = Dispatcher.of(tracker).callbacks
    if "stop_owner" in manifest:
        return stop.owner is None or stop.owner in map(identity_of, callbacks)
    # Release 0.2 did not name the callback, so its stop lasts while none has been removed.
    return set(manifest["tracker"]["callbacks"]) <= set(tracker.state_dict()["callbacks"])
