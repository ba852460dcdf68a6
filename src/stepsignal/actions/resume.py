"""The action that lets a restarted script continue from its newest snapshot.

One resume takes this course, as training begins:

1. `Action.on_begin` calls `Resume.prepare`. That notes the script's config and optimizer settings,
   before a load can overwrite them, and finds the newest whole snapshot. Without one, the run
   starts afresh, or as a branch of ``start_from`` (branching.py), which is not compared with it.
2. `Resume._resume` compares the script with the snapshot (experiment.py), and raises if it has
   changed in a way that ``accept_changes`` does not allow.
3. It then calls ``before_load``, and loads the model and the optimizer, the tracker's state, and
   the random state.
4. `Resume._note_resume` tells the tracker that it has resumed, and whether training had ended.

The tracker's loops then pass over the epochs and batches that are done (layers/data.py).

A script may train several times with one tracker, and each training is a *stage*. After a restart
it runs through the stages before the snapshot's without taking a step. This is *passing through*.
"""

from __future__ import annotations

import os
from typing import Iterable, NamedTuple

from stepsignal.actions import branching, experiment, saved_stops
from stepsignal.actions.experiment import Change, Experiment, SavedExperiments
from stepsignal.actions.reshaping import BeforeLoad, reshape_for, suggesting_before_load
from stepsignal.actions.stored import SavingAction
from stepsignal.controls import Controls
from stepsignal.core.progress import Progress
from stepsignal.layers.identity import RunIdentity
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.protocols import ExpectsPosition
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumed, Resumes
from stepsignal.layers.saved import position_of, state_for_branch
from stepsignal.process.rank import process_rank
from stepsignal.replay.replay import Replay
from stepsignal.rows.window import Window
from stepsignal.storage.snapshots.folder import Folder
from stepsignal.storage.snapshots.ranks import read_rank
from stepsignal.support import checks
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import decode, update_in_place
from stepsignal.support.lines import log_resume
from stepsignal.support.paths import absolute, shown
from stepsignal.tracker import Tracker


class _Comparison(NamedTuple):
    """How the script differs from the snapshot. In a group, all ranks use rank 0's comparison."""

    changes: list[Change]
    #: The error's text, if ``accept_changes`` does not allow all the changes.
    refusal: str | None
    #: Whether the script matches an earlier stage of the run, which a restart passes through.
    is_earlier_stage: bool


class _Reached(NamedTuple):
    """The step that this callback has last seen a tracker train or resume to."""

    #: This identifies the tracker. Keeping the tracker itself would make a reference cycle.
    progress: Progress
    step: int


class Resume(SavingAction):
    """When training begins, loads everything from the newest snapshot at ``path``, if any.

    It raises a ``ValueError`` if the script's config, or a setting of its optimizers or schedulers,
    is not what the run began with.

    It loads the snapshot with the highest step, and passes over a damaged one with a warning.
    Prefer snapshots that a step, an epoch or the end has fired. A score saves in the middle of a
    step, so a resume from its snapshot skips the rest of that step's code.

    Some things are not compared: a config that a trainer has offered, text such as ``<Pool object
    at 0x7f...>``, masked secrets, and the configs of ranks other than 0. Code, such as the function
    of a ``LambdaLR``, cannot be compared. In ``accept_changes``, "lr", "optimizer.lr" and
    "optimizer" all match ``optimizer.lr``.

    In a script that trains in stages with one tracker, the settings are compared with those of the
    stage that saved. If your own code ends a stage early, use a final stop. Otherwise a restart
    continues that stage. ``before_load`` is called once for each stage up to the snapshot's, so a
    second call must do no harm.

    A branch takes over ``tracker.state`` and the monitors' counts, and gets a new run id. It needs
    its own dashboard runs, and its own folder for a trainer's checkpoints. It does not repeat what
    your code did at an earlier step, so compute a hand-set rate from the step. In a script with
    stages, set ``total_steps`` for each, so that the branch can tell which scheduled decays belong
    to which stage.

    Args:
        keep_stop: A run that has had a final stop, as from `StopWhen`, stays stopped.
        accept_changes: The config keys and settings that may differ, as names or ``fnmatch``
            patterns; or True for all. Such a setting takes the script's value, times any `Decay`.
        start_from: Another run's snapshot, a template of snapshots, or a folder of `defaults`. If
            ``path`` has no snapshot yet, a new run begins from that one's weights and position,
            with the script's own settings and schedules.
        before_load: A function that gives the model and its optimizers the shape that they have in
            the snapshot. It is called before each load, with an object that has the snapshot's
            ``step``, ``epoch``, ``latest`` values and ``path``.
    """

    priority = 1000  # so that the other callbacks begin at the resumed position
    needs = ("load",)
    _may_be_added_later = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        keep_stop: bool = False,
        *,
        accept_changes: bool | Iterable[str] = False,
        start_from: str | os.PathLike[str] | None = None,
        before_load: BeforeLoad | None = None,
    ) -> None:
        super().__init__(path)
        if before_load is not None:
            checks.function("before_load", before_load)
        self._before_load = before_load
        checks.instance("keep_stop", keep_stop, bool)
        self.keep_stop = keep_stop
        self._accepted_patterns = experiment.checked_patterns(accept_changes)
        self._start_from = None if start_from is None else absolute(start_from)
        #: Whether the run has begun from ``start_from``, and has taken no step yet.
        self._is_new_branch = False
        # In a script that trains once, none of these three fields has any effect.
        #: How far a tracker has got with this callback, so that a later training is not taken back.
        self._reached: _Reached | None = None
        #: Whether the script is passing through a stage that comes before the snapshot's.
        self._is_passing_through = False
        #: An earlier stage may differ from the snapshot, but raises this error if it takes a step.
        self._refusal_if_it_trains: str | None = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if error is not None:
            self._reached = None

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "train":
            self._reached = _Reached(Progress.of(tracker), window.table.steps[-1])
            self._is_passing_through = False

    def on_first_step(self, tracker: Tracker) -> None:
        super().on_first_step(tracker)
        refusal, self._refusal_if_it_trains = self._refusal_if_it_trains, None
        if Progress.of(tracker).is_closing:
            return
        if refusal is not None:
            RunOutcome.of(tracker).note_refusal()
            raise ValueError(refusal)
        if self._is_new_branch:
            self._is_new_branch = False
            branching.save_after_first_step(tracker)

    def on_end(self, tracker: Tracker) -> None:
        """Tell the user if nothing was trained, because the snapshot was already at the end."""
        progress = Progress.of(tracker)
        if tracker.phase != "train" or not progress.is_ending_cleanly or tracker.group.rank:
            return
        is_explained = self._is_passing_through or progress.final_stop is not None
        if self._is_new_branch:
            cause = "is of a later stage" if self._is_passing_through else "is at or past its end"
            log_resume(
                f"this training took no step, since start_from, at step {tracker.step}, {cause}; "
                "steps and epochs count from the parent's beginning"
            )
        elif Resumes.of(tracker).is_rerunning_finished and not is_explained:
            log_resume(
                f"this run had already finished at step {tracker.step}, so nothing was trained; "
                "to start a new run, use another folder"
            )

    def prepare(self, tracker: Tracker, controls: Controls) -> None:
        super().prepare(tracker, controls)
        script = self._manager.experiments.read_script(tracker, controls)
        Resumes.of(tracker).note_template(self._template.key)
        finder = self._finder(tracker)
        folder = finder.newest()
        self._refusal_if_it_trains = None
        has_trained = self._reached is not None and self._reached.progress is Progress.of(tracker)
        if folder is None:
            if self._start_from is None:
                finder.warn_of_near_misses()
            elif not has_trained or (self._is_new_branch and self._is_passing_through):
                self._branch(branching.find_parent(self._start_from, tracker), tracker, controls)
        elif not has_trained or self._should_load_again(tracker, folder.position[0]):
            self._resume(folder, script, tracker, controls)

    def _should_load_again(self, tracker: Tracker, snapshot_step: int) -> bool:
        """Return whether a tracker that has already trained or resumed needs the snapshot.

        After a training that ended cleanly, a snapshot never takes the run back.
        """
        assert self._reached is not None
        is_ahead = snapshot_step > tracker.step and snapshot_step >= self._reached.step
        return self._is_passing_through or is_ahead

    def _resume(
        self, folder: Folder, script: Experiment, tracker: Tracker, controls: Controls
    ) -> None:
        """Check that the snapshot is of the script's experiment, and load everything from it."""
        self._is_new_branch = False
        saved = SavedExperiments(folder.manifest)
        path = shown(folder.path)
        comparable = self._comparable_part(script, saved, tracker, controls)
        comparison = Ranks.of(tracker).processes.broadcast(self._compare(saved, comparable, path))
        if comparison.refusal is not None and not comparison.is_earlier_stage:
            raise ValueError(comparison.refusal)
        self._refusal_if_it_trains = comparison.refusal
        self._manager.experiments.continue_from(saved, script, comparison.changes)
        if _has_newer_checkpoint(tracker, folder):
            return

        # This follows the comparison, which is of the script as it begins with the run as it began.
        reshape_for(folder, self._before_load)
        # Ordinarily the model, the optimizer and the state are loaded as they are. An earlier stage
        # of the script leaves out what belongs to the later stage that saved them.
        if comparison.refusal is None or controls.why_unable("load_weights") is not None:
            self._load(tracker, controls, "load", folder)
            self._apply_accepted_settings(saved, comparable, comparison.changes, controls)
        else:
            self._load(tracker, controls, "load_weights", folder)
        state = folder.manifest["tracker"]
        tracker.load_state_dict({**state, "config": {}} if comparison.is_earlier_stage else state)
        tracker.latest.clear()
        tracker.latest.update(decode(folder.manifest["latest"]))
        self._finish_loading(folder, tracker, controls)
        logger.info("resumed from %s at step %d", path, tracker.step)

        self._note_resume(folder, tracker, comparison.is_earlier_stage)
        if folder.manifest.get("for_score"):
            logger.warning(
                "%s was saved for a score: the loop's work beside it may be skipped or redone; "
                "give that Snapshot a trigger by step, epoch or end too",
                path,
            )

    def _note_resume(self, folder: Folder, tracker: Tracker, matches_earlier_stage: bool) -> None:
        """Tell the tracker of the resume, and whether this stage had ended. Renew its stop."""
        is_of_later_stage = saved_stops.is_of_later_stage(folder, tracker)
        self._is_passing_through = matches_earlier_stage or is_of_later_stage
        stop = saved_stops.stop_of_earlier_stage(folder, tracker)
        if stop is None and not self._is_new_branch:
            stop = saved_stops.stop_of_snapshot(folder, tracker, self.keep_stop)
            if stop is not None and folder.is_stopping:
                self._paths_with_pending_stop.append(folder.path)
        if self._is_passing_through:
            resumed = Resumed.EARLIER_STAGE
        elif not self._is_new_branch and folder.has_ended:
            resumed = Resumed.FINISHED
        else:
            resumed = Resumed.UNFINISHED
        Resumes.of(tracker).note_resume(resumed)
        if stop is not None:
            Progress.of(tracker).stop(stop)

    def _comparable_part(
        self, script: Experiment, saved: SavedExperiments, tracker: Tracker, controls: Controls
    ) -> Experiment:
        """Return the part of the script's experiment that can be compared with the snapshot."""
        if saved.has_only_rates and script.settings:  # an old snapshot knows no other settings
            script = script._replace(settings=dict(Controls.optimizer_settings(controls)))
        is_ungrouped_rank = process_rank() and Ranks.of(tracker).size == 1
        if is_ungrouped_rank and "{rank" not in self._template.text:
            # The snapshot has rank 0's config, in which a key such as local_rank differs.
            script = script._replace(config={})
        return script

    def _compare(self, saved: SavedExperiments, script: Experiment, path: str) -> _Comparison:
        changes = saved.changes(script, saved.experiments[-1])
        refused = [change for change in changes if not change.matches_any(self._accepted_patterns)]
        refusal = None
        if refused:
            refusal = experiment.refusal_message(path, refused, self._accepted_patterns)
        is_earlier_stage = bool(changes) and saved.is_of_earlier_stage(script)
        return _Comparison(changes, refusal, is_earlier_stage)

    def _apply_accepted_settings(
        self, saved: SavedExperiments, script: Experiment, changes: list[Change], controls: Controls
    ) -> None:
        """After a load, give each changed setting the script's value, times its decay so far."""
        names = [change.name for change in changes if change.is_setting]
        if not names:
            return
        initial = saved.experiments[-1].settings
        loaded = Controls.optimizer_settings(controls) if saved.has_only_rates else saved.settings
        wanted = {
            name: experiment.rescaled(script.settings[name], initial.get(name), loaded.get(name))
            for name in names
            if name in script.settings  # rank 0 may have parameter groups that others lack
        }
        if saved.has_only_rates:  # the base class's methods deal only in learning rates
            Controls.set_optimizer_settings(controls, wanted)
        else:
            controls.set_optimizer_settings(wanted)

    def _branch(self, parent: Folder, tracker: Tracker, controls: Controls) -> None:
        """Begin a new run from another run's snapshot, with the script's own settings."""
        if _has_newer_checkpoint(tracker, parent):
            return
        state = state_for_branch(tracker, parent.manifest["tracker"])
        RunIdentity.of(tracker).note_parent(parent.path, parent.run_id, parent.position[0])
        trainings = self._manager.experiments.earlier_trainings
        is_earlier_stage = trainings < parent.manifest.get("earlier_trainings", 0)
        is_earlier_stage |= saved_stops.is_of_later_stage(parent, tracker)
        reshape_for(parent, self._before_load)
        settings = experiment.read_settings(controls)  # with any that ``before_load`` has added
        try:
            self._load(tracker, controls, "branch", parent)
            controls.set_optimizer_settings(settings)
        except Exception as error:
            # A stage that is only passed through need not have the optimizer that was saved.
            if not is_earlier_stage or controls.why_unable("load_weights") is not None:
                raise
            self._refusal_if_it_trains = str(error)
            self._load(tracker, controls, "load_weights", parent)
        tracker.load_state_dict(state)
        branching.place_decays(parent, tracker)
        self._finish_loading(parent, tracker, controls)
        self._is_new_branch = True
        self._note_resume(parent, tracker, is_earlier_stage)
        logger.info("began from %s at step %d", shown(parent.path), tracker.step)

    def _load(self, tracker: Tracker, controls: Controls, operation: str, folder: Folder) -> None:
        if isinstance(controls, ExpectsPosition):
            is_later = saved_stops.is_of_later_stage(folder, tracker)
            controls.expect_position(position_of(folder.manifest["tracker"], is_later))
        with suggesting_before_load():
            self._load_model(tracker, controls, operation, folder)
        for_trainer = "branch" if operation == "branch" else "load"
        self._manager.resumed_from = for_trainer, folder.model_path

    def _finish_loading(self, folder: Folder, tracker: Tracker, controls: Controls) -> None:
        """Load this process's random state, and note which snapshot has been loaded."""
        self._load_rank_and_random_state(folder, tracker, controls)
        self._manager.verified.add(folder.path)
        self._reached = _Reached(Progress.of(tracker), tracker.step)

    def _load_rank_and_random_state(
        self, folder: Folder, tracker: Tracker, controls: Controls
    ) -> None:
        """Load what each rank saves for itself: its random state and its ``tracker.state``."""
        ranks = Ranks.of(tracker)
        rank = ranks.rank if ranks.size > 1 else 0
        own_state, controls_state = read_rank(folder.root, rank)
        if own_state is not None:
            Replay.of(tracker).load(own_state["replay"])
            update_in_place(tracker.state, decode(own_state["state"]))
        elif rank:
            logger.warning(
                "%s lacks rank %d, which goes on from its own seed and rank 0's tracker.state; "
                "for an exact resume, keep the number of ranks, and fork the loaders' workers",
                shown(folder.path),
                rank,
            )
        if controls_state is not None:
            controls.load_rank_state(controls_state)


def _has_newer_checkpoint(tracker: Tracker, folder: Folder) -> bool:
    """Return whether a trainer has loaded its own, newer checkpoint, with the tracker's state."""
    return folder.position[0] < tracker.step == Resumes.of(tracker).loaded_step
