"""The part of a save that the loop waits for: all ranks decide on it, and capture the state."""

from __future__ import annotations

import json
import os
from functools import partial
from typing import Callable, NamedTuple

from stepsignal.actions.capture import (
    capture,
    copy_limit,
    may_check_copy,
    save_whole,
    size_of_state,
    take_part,
    take_whole,
)
from stepsignal.actions.obstacles import FiniteCheck, why_weights_are_replaced
from stepsignal.actions.room import Commit, Room
from stepsignal.actions.save import Result, Save, Target, Writing, why_refused
from stepsignal.actions.stored import SnapshotManager, owner_of
from stepsignal.controls import Controls
from stepsignal.core.progress import Progress
from stepsignal.layers.attached import Attached
from stepsignal.layers.outcome import RunOutcome
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.resumes import Resumes
from stepsignal.layers.stages import Stages
from stepsignal.layers.weights import WeightHistory
from stepsignal.replay.replay import Replay
from stepsignal.staging.controls import Staged, failed_write
from stepsignal.storage.local import RefusedError
from stepsignal.storage.snapshots.ranks import files_of_rank
from stepsignal.storage.snapshots.request import Request
from stepsignal.storage.snapshots.saver import Saver
from stepsignal.storage.snapshots.space import FULL_DISK, NoSpaceError
from stepsignal.storage.snapshots.storage import Storage
from stepsignal.support import prerequisites
from stepsignal.support.errors import naming_path
from stepsignal.support.json_safe import encode, encode_scalars
from stepsignal.support.stops import Stop
from stepsignal.tracker import Tracker


class Order(NamedTuple):
    """What a `Snapshot` wants saved, and how."""

    storage: Storage
    #: Only rank 0 has one.
    saver: Saver | None
    scores: dict[str, float]
    #: Whether a row's value has fired the save.
    is_for_score: bool
    is_sharded: bool
    #: True or False says whether to make a copy, and None leaves that to the free memory.
    background: bool | None


def prepare_save(
    tracker: Tracker,
    controls: Controls,
    order: Order,
    on_result: Callable[[Target, Result], object],
) -> Save | str:
    """Capture the state, and return the save that will write it; or return why there is none.

    Every rank calls this, and all get the same kind of answer.
    """
    ranks = Ranks.of(tracker)
    if order.is_sharded and not ranks.is_together:
        return "the model is sharded, and the ranks save together only during training"
    writes = order.is_sharded or order.saver is not None
    # A score's trigger must know at once whether its weights count, so their check cannot wait.
    checks_later = order.background is not False and not order.scores and may_check_copy(controls)

    own_obstacle = None
    if writes and not checks_later:
        own_obstacle = FiniteCheck(tracker).why_not_finite(controls.find_non_finite)
    target, commit = _agree(tracker, controls, order, own_obstacle)
    if isinstance(target, str):
        return target

    manager = SnapshotManager.of(tracker)
    # The ranks of a sharded model cannot repeat a write one by one, so they save again together.
    make_room = None if commit is None or order.is_sharded else commit.make_room
    room = Room(target.staging, make_room, partial(_needed_bytes, order, manager))
    writing = None
    if writes:
        staged = _capture(tracker, controls, order, target, room)
        writing = _with_check(tracker, controls, staged) if checks_later else Writing(staged)
    return Save(target, ranks, order.is_sharded, writing, commit, room, on_result)


def _last_size(order: Order, manager: SnapshotManager) -> int | None:
    return manager.last_size or (None if order.saver is None else order.saver.earlier_size)


def _needed_bytes(order: Order, manager: SnapshotManager) -> int | None:
    return max(_last_size(order, manager) or 0, manager.buffers.last_request or 0) or None


def _agree(
    tracker: Tracker, controls: Controls, order: Order, own_obstacle: str | None
) -> tuple[Target | str, Commit | None]:
    """Send rank 0 what each rank has for itself, such as its random state, and let it decide.

    Return where the snapshot goes, or why it is not saved. Rank 0 also gets what it commits with.
    """
    processes = Ranks.of(tracker).processes
    processes.check_same(tracker.step, "the step that they save")
    gathered = processes.gather((_own_files(tracker, controls), own_obstacle))
    path = order.storage.template.fill(tracker.step, tracker.epoch)
    obstacle = commit = None
    staging = ""  # outside training, no other rank hears of rank 0's, and none writes
    if order.saver is not None:
        replaced = why_weights_are_replaced(tracker, bool(order.scores))
        obstacle = replaced or next((found for _, found in gathered if found), None)
        if obstacle is None:
            rank_files = {name: files[name] for files, _ in gathered for name in files}
            request = _request(tracker, controls, order, path, rank_files)
            savers = SnapshotManager.of(tracker).savers.values()
            commit = Commit(order.saver, request, [one for one in savers if one is not order.saver])
            try:
                staging = _stage(commit, _last_size(order, SnapshotManager.of(tracker)))
            except RefusedError as error:
                obstacle = why_refused(error)
    obstacle, path, staging = processes.broadcast((obstacle, path, staging))
    if obstacle is not None:
        return obstacle, None
    if order.is_sharded and order.saver is None:
        staging = order.storage.join(staging)
    model_path = os.path.join(staging, controls.snapshot_file_name())
    return Target(order.storage, path, tracker.step, staging, model_path), commit


def _stage(commit: Commit, last_size: int | None) -> str:
    """Return the folder to write in. If the snapshot is unlikely to fit, make room beforehand.

    A disk that is full even for a moment would fail the run file too.
    """
    saver = commit.saver
    try:
        staging = saver.storage.stage(commit.request.path)
    except OSError as error:
        if error.errno not in FULL_DISK or not commit.make_room():
            raise
        return _stage(commit, last_size)
    if saver.lacks_room(staging, last_size):
        commit.make_room()
    return staging


def _with_check(tracker: Tracker, controls: Controls, staged: Staged) -> Writing:
    """Leave the check for NaN to the worker. If the state has no copy to check, make it now."""
    check = FiniteCheck(tracker)
    if staged.find_non_finite is not None:
        return Writing(staged, partial(check.why_not_finite, staged.find_non_finite))
    obstacle = check.why_not_finite(controls.find_non_finite)
    return Writing(staged, lambda: obstacle)


def _own_files(tracker: Tracker, controls: Controls) -> dict[str, bytes]:
    rank = Ranks.of(tracker).rank
    state = {"replay": Replay.of(tracker).save(), "state": encode(tracker.state, "tracker.state")}
    return files_of_rank(rank, state, controls.rank_state() if rank else None)


def _capture(
    tracker: Tracker, controls: Controls, order: Order, target: Target, room: Room
) -> Staged:
    """Copy or write this rank's part of the model. If that fails, rank 0 deletes the folder."""
    manager, size = SnapshotManager.of(tracker), Ranks.of(tracker).size
    writers = size if order.is_sharded else 1
    manager.buffers.limit = partial(copy_limit, order.background, writers if size > 1 else None)
    if order.is_sharded:
        take = partial(take_part, controls, target.model_path, manager.buffers)
    elif order.background is False:
        take = partial(save_whole, controls, target.model_path)
    else:
        take = partial(take_whole, controls, target.model_path, manager.buffers, manager.last_size)
    states = Attached.of(tracker).trainer_states if order.saver is not None else ()
    if not order.is_sharded:
        known = room.needed_bytes
        room = room._replace(needed_bytes=lambda: known() or size_of_state(controls))
    try:
        # A trainer's state may hold the tracker's, whose prerequisites the request has already.
        with naming_path(target.path), prerequisites.collecting():
            return room.write(partial(capture, states, target.model_path, take))
    except BaseException as error:
        is_raised_together = size > 1 and (not order.is_sharded or isinstance(error, NoSpaceError))
        if is_raised_together and isinstance(error, Exception):
            return failed_write(error)
        if order.saver is not None:
            order.storage.discard(target.path)
        raise


def _request(
    tracker: Tracker, controls: Controls, order: Order, path: str, rank_files: dict[str, bytes]
) -> Request:
    manager, stop = SnapshotManager.of(tracker), stop_to_save(tracker)
    with prerequisites.collecting() as put_off:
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
        prerequisites=tuple(put_off),
        is_as_resumed=Resumes.of(tracker).loaded_step == tracker.step and not has_other_weights,
        may_prune=is_proven,
    )


def stop_to_save(tracker: Tracker) -> Stop | None:
    """Return the final stop, unless the run has diverged, so that a restart may try again."""
    return None if RunOutcome.of(tracker).has_diverged else Progress.of(tracker).final_stop
