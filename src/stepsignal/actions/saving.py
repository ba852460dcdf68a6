"""The part of a save that the loop waits for: all ranks decide on it, and capture the state."""

from __future__ import annotations

import json
import os
from functools import partial
from typing import Callable, Mapping, NamedTuple

from stepsignal.actions.capture import (
    capture,
    copy_limit,
    may_check_copy,
    take_part,
    take_whole,
)
from stepsignal.actions.save import Result, Save, Target, Writing
from stepsignal.actions.stored import SnapshotManager, owner_of
from stepsignal.controls import Controls
from stepsignal.core.progress import Progress
from stepsignal.layers.attached import Attached
from stepsignal.layers.health import WeightCheck
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.stages import Stages
from stepsignal.layers.weights import Replacement, WeightHistory
from stepsignal.replay.replay import Replay
from stepsignal.rows.finite import is_finite
from stepsignal.rows.names import names_of_losses
from stepsignal.staging.controls import Staged
from stepsignal.storage.local import RefusedError, collecting_syncs
from stepsignal.storage.snapshots.ranks import files_of_rank
from stepsignal.storage.snapshots.request import Request
from stepsignal.storage.snapshots.saver import Saver
from stepsignal.storage.snapshots.template import Template
from stepsignal.support.errors import naming_path
from stepsignal.support.json_safe import encode, encode_scalars
from stepsignal.support.stops import Stop
from stepsignal.tracker import Tracker

_SCORED_WEIGHTS_REPLACED = (
    "RestoreWeights has replaced the weights that were scored; "
    "to save them first, set that Snapshot's priority to 1"
)


class Order(NamedTuple):
    """What a `Snapshot` wants saved, and how."""

    template: Template
    #: Only rank 0 has one.
    saver: Saver | None
    scores: dict[str, float]
    #: Whether a row's value has fired the save.
    is_for_score: bool
    is_sharded: bool
    #: True or False says whether to make a copy, and None leaves that to the free memory.
    background: bool | None


def prepare_save(
    tracker: Tracker, controls: Controls, order: Order, on_result: Callable[[Result], object]
) -> Save | str:
    """Capture the state, and return the save that will write it; or return why there is none.

    Every rank calls this, and all get the same kind of answer.
    """
    processes, saver = Ranks.of(tracker).processes, order.saver
    if order.is_sharded and not processes.is_together:
        return "the model is sharded, and the ranks save together only during training"
    writes = order.is_sharded or saver is not None
    # A score's trigger must know at once whether its weights count, so their check cannot wait.
    checks_copy = order.background is not False and not order.scores and may_check_copy(controls)
    find_obstacle = _obstacle_finder(tracker)
    obstacle = _why_weights_are_replaced(tracker, order.scores) if saver is not None else None
    if writes and not checks_copy:
        obstacle = find_obstacle(controls.find_non_finite) if obstacle is None else obstacle

    # Rank 0 gets what each rank has for itself, such as its random state, and decides.
    processes.check_same(tracker.step, "the step that they save")
    gathered = processes.gather((_own_files(tracker, controls), obstacle))
    path = order.template.fill(tracker.step, tracker.epoch)
    staging = commit = None
    if saver is not None:
        obstacle = next(filter(None, (found for _, found in gathered)), None)
        if obstacle is None:
            rank_files = {name: files[name] for files, _ in gathered for name in files}
            commit = saver, _request(tracker, controls, order, path, rank_files)
            try:
                staging = saver.storage.stage(path)
            except RefusedError as error:
                obstacle = f"the system refuses it for now: {error}"
    obstacle, path, staging = processes.broadcast((obstacle, path, staging))
    if obstacle is not None:
        return str(obstacle)

    model_path = os.path.join(staging, controls.snapshot_file_name())
    target, writing = Target(order.template, path, staging, model_path), None
    if writes:
        staged = _capture(tracker, controls, order, target)
        if checks_copy and staged.find_non_finite is not None:
            writing = Writing(staged, partial(find_obstacle, staged.find_non_finite))
        else:
            obstacle = find_obstacle(controls.find_non_finite) if checks_copy else None
            writing = Writing(staged, lambda: obstacle)
    return Save(target, processes, order.is_sharded, writing, commit, on_result)


def _own_files(tracker: Tracker, controls: Controls) -> dict[str, bytes]:
    rank = Ranks.of(tracker).rank
    state = {"replay": Replay.of(tracker).save(), "state": encode(tracker.state, "tracker.state")}
    return files_of_rank(rank, state, controls.rank_state() if rank else None)


def _capture(tracker: Tracker, controls: Controls, order: Order, target: Target) -> Staged:
    """Copy or write this rank's part of the model. If that fails, rank 0 deletes the folder."""
    manager, size = SnapshotManager.of(tracker), Ranks.of(tracker).size
    writers = size if order.is_sharded else 1
    manager.buffers.limit = partial(copy_limit, order.background, writers if size > 1 else None)
    take = partial(take_whole, controls, target.model_path, manager.buffers, manager.last_size)
    if order.is_sharded:
        take = partial(take_part, controls, target.model_path, manager.buffers)
    states = Attached.of(tracker).trainer_states if order.saver is not None else ()
    try:
        with naming_path(target.path):
            return capture(states, target.model_path, take)
    except BaseException:
        if order.saver is not None:
            order.saver.storage.discard(target.path)
        raise


def _request(
    tracker: Tracker, controls: Controls, order: Order, path: str, rank_files: dict[str, bytes]
) -> Request:
    manager, stop = SnapshotManager.of(tracker), stop_to_save(tracker)
    with collecting_syncs() as files_to_sync:
        tracker_state = tracker.state_dict()
    fields = {
        "model": controls.snapshot_file_name(),
        "tracker": tracker_state,
        "latest": encode_scalars(tracker.latest),
        "for_score": order.is_for_score,
        "stop": None if stop is None else stop.reason,
        "stop_lasts": stop is not None,
        "stop_owner": None if stop is None else stop.owner,
        "stage": Stages.of(tracker).number,
        **manager.experiments.manifest_fields(controls),
    }
    has_other_weights = WeightHistory.of(tracker).were_replaced_at(tracker.step)
    is_proven = tracker.step > manager.unproven_until and not RunOutcome.of(tracker).has_diverged
    return Request(
        path=path,
        position=(tracker.step, tracker.epoch),
        owner=owner_of(tracker),
        scores=dict(order.scores),
        fields=json.dumps(fields),
        rank_files=rank_files,
        files_to_sync=tuple(files_to_sync),
        is_as_resumed=Resumes.of(tracker).loaded_step == tracker.step and not has_other_weights,
        may_prune=is_proven,
    )


def stop_to_save(tracker: Tracker) -> Stop | None:
    """Return the final stop, unless the run has diverged, so that a restart may try again."""
    return None if RunOutcome.of(tracker).has_diverged else Progress.of(tracker).final_stop


def _why_weights_are_replaced(tracker: Tracker, scores: dict[str, float]) -> str | None:
    """Return a reason not to save if the weights have been replaced, or are about to be."""
    weights, row = WeightHistory.of(tracker), tracker.trigger_row
    is_rolled_back = weights.has_spiked
    if scores and row is not None:
        if weights.were_replaced_since_firing(tracker, Replacement.RESTORE):
            return _SCORED_WEIGHTS_REPLACED
        is_row_older = weights.were_replaced_since_firing(tracker, Replacement.ROLLBACK)
        is_rolled_back = is_row_older or weights.is_undone(row["phase"], row["step"])
    return "its training is rolled back" if is_rolled_back else None


def _obstacle_finder(
    tracker: Tracker,
) -> Callable[[Callable[[], Mapping[str, float] | None]], str | None]:
    """Return a function that says why a state of this step must not be saved, or gives None.

    That function takes the state's check for NaN. It does not read the tracker, so the worker may
    call it. If the check cannot tell, the latest training losses decide.
    """
    weight_check = WeightCheck.of(tracker)
    is_just_rolled_back = WeightHistory.of(tracker).rolled_back_at == tracker.step
    latest = {} if is_just_rolled_back else tracker.latest
    step_names = [name for name in latest if not name.startswith(("eval/", "test/", "epoch/"))]
    has_bad_loss = not all(is_finite(latest[name]) for name in names_of_losses(step_names))
    has_bad_value = has_bad_loss or RunOutcome.of(tracker).has_diverged

    def find_obstacle(find_non_finite: Callable[[], Mapping[str, float] | None]) -> str | None:
        broken = weight_check.broken_by(find_non_finite)
        if broken is None:
            return "a value is not finite" if has_bad_value else None
        return next((f"{name} holds {value}" for name, value in broken.items()), None)

    return find_obstacle
