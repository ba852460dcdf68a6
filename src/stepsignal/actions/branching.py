"""Finds the snapshot that a new run begins from, and does what only such a run needs.

The new run is a *branch*, and the run that saved the snapshot is its *parent*. resume.py loads it.
"""

from __future__ import annotations

import heapq
import math
import os
from itertools import groupby

from stepsignal.actions.decay import Decay
from stepsignal.actions.snapshot import Snapshot
from stepsignal.actions.stored import reader_of
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.protocols import FollowsSchedule, ProtectsParent, is_built_in
from stepsignal.core.trigger import Every, as_trigger, parts_of
from stepsignal.layers.ranks import Ranks
from stepsignal.layers.saved import epochs_done_in
from stepsignal.process.rank import process_rank
from stepsignal.storage.snapshots.folder import Folder
from stepsignal.storage.snapshots.loading import find_snapshot
from stepsignal.support.json_safe import decode
from stepsignal.support.paths import shown
from stepsignal.tracker import Tracker

#: Where `defaults` keeps the snapshots, within a run's folder.
SNAPSHOTS = os.path.join("snapshots", "{step}")


def escaped(folder: str | os.PathLike[str]) -> str:
    """Return a folder as the start of a template, in which only ``{rank}`` is a field.

    A sweep may name its folders after a dict, and so with braces.
    """
    return os.fspath(folder).replace("{", "{{").replace("}", "}}").replace("{{rank}}", "{rank}")


def find_parent(start_from: str, tracker: Tracker) -> Folder:
    """Return the snapshot that ``start_from`` means, or raise if this run cannot begin from it."""
    rank = 0 if Ranks.of(tracker).size > 1 else process_rank()  # a group's snapshot is rank 0's
    given = start_from.replace("{rank}", str(rank))
    # A run's folder comes first, since its name may have braces that are no template's.
    folder = escaped(given)
    for path in (os.path.join(folder, SNAPSHOTS), os.path.join(folder, "{step}"), given):
        try:
            parent = find_snapshot(path, reader_of(tracker))
        except FileNotFoundError:
            continue
        if parent.run_id == tracker.run_id:
            raise ValueError(same_run_message(shown(parent.path)))
        _check_sinks(parent, tracker)
        return parent
    raise FileNotFoundError(
        f"start_from finds no snapshot at {shown(given)}; give a run's folder, one snapshot's "
        "folder, or the template that saved it, such as 'snapshots/{step}'"
    )


def _check_sinks(parent: Folder, tracker: Tracker) -> None:
    """Raise on every rank if one of rank 0's dashboards would write into the parent's."""
    dispatcher = Dispatcher.of(tracker)
    causes = (
        callback.why_unable_to_branch(parent.manifest["tracker"])
        for callback in (dispatcher.callbacks[index] for index in dispatcher.entered)
        if isinstance(callback, ProtectsParent)
    )
    cause = Ranks.of(tracker).processes.broadcast(next(filter(None, causes), None))
    if cause is not None:
        raise ValueError(f"this run cannot begin from {shown(parent.path)}: {cause}")


def same_run_message(parent: str) -> str:
    return (
        f"a new run is to begin from {parent}, but the tracker or its trainer is continuing the "
        "run that saved it; make a new Tracker, and give the trainer a new folder for its own "
        "checkpoints"
    )


def place_decays(parent: Folder, tracker: Tracker) -> None:
    """Tell each `Decay` how often it would have fired, had the script trained up to here itself."""
    step, epoch, total = tracker.step, tracker.epoch, tracker.total_steps
    epochs_done = epochs_done_in(parent.manifest["tracker"])
    latest = decode(parent.manifest["latest"])
    if total is not None and total < step:
        # The script passes through this stage, and may set another rate for the next.
        epochs_done = round((epochs_done or epoch) * total / step, 10)
        step, epoch = total, int(epochs_done)
    for decay in Dispatcher.of(tracker).callbacks:
        if not isinstance(decay, Decay):
            continue
        parts = parts_of(as_trigger(decay.trigger))
        for part in parts:  # the parent may not have had this trigger, and so not counted for it
            count = latest.get(part.of) if isinstance(part, Every) else None
            if isinstance(count, (int, float)) and math.isfinite(count):
                part.load_state_dict({"reached": count})
        moments = [
            part.moments_up_to(tracker, step, epoch, epochs_done)
            for part in parts
            if isinstance(part, FollowsSchedule) and is_built_in(part, "after_step")
        ]
        # Parts that fire at the same moment make one firing.
        steps = sum(1 for _ in groupby(heapq.merge(*(one.steps for one in moments))))
        epochs = len({ended for one in moments for ended in one.epochs})
        rows = max((one.rows for one in moments), default=0)
        decay.make_up_for(_fires_at_start(decay) + steps + epochs + rows)


def save_after_first_step(tracker: Tracker) -> None:
    """Have the snapshots that are due at a run's start saved at the next safe point.

    The parent may then be pruned or deleted. A save before the first step would not do, because a
    trainer reaches its place in the data, and some optimizers get their state, only on the way.
    """
    for callback in Dispatcher.of(tracker).callbacks:
        if isinstance(callback, Snapshot) and _fires_at_start(callback):
            callback.on_trigger(tracker)


def _fires_at_start(callback: Decay | Snapshot) -> bool:
    parts = parts_of(as_trigger(callback.trigger))
    return any(isinstance(part, Every) and part.at_start for part in parts)
