"""Decides whether the trackers of a job's workers are one run, and so may form a group."""

from __future__ import annotations

import hashlib
import os
import warnings
from typing import Any

import mindspore as ms
from mindspore import communication

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.mindspore import internals
from stepsignal.adapters.mindspore.group import DistributedGroup
from stepsignal.adapters.mindspore.roll_call import roll_call
from stepsignal.adapters.ranks import paths_of
from stepsignal.core.dispatch import Dispatcher
from stepsignal.groups.group import Group
from stepsignal.tracker import Tracker

#: How long a worker waits to hear that the others have the callback too.
WAIT_SECONDS = 20.0
_REMEDY = "if all workers train and report alike, pass Tracker(group=DistributedGroup())"
_failed_roll_calls: set[str] = set()  # so that a job waits in vain only once


class _JoinedGroup(DistributedGroup):
    """A group that the user has not asked for. Each training decides anew whether to form it."""


def join_workers(adapter: Adapter, params: Any) -> None:
    """Give the tracker a process group, if it has none and all workers run the same training."""
    tracker = adapter.tracker
    if type(tracker.group) not in (Group, _JoinedGroup) or not communication.GlobalComm.INITED:
        return
    if tracker.phase is None:
        tracker.group = Group()
    group = _JoinedGroup()
    paths = paths_of(tracker)
    if group.size == 1 or any("{rank" in path for path in paths):
        return
    if params.get("parallel_mode") == ms.ParallelMode.STAND_ALONE and not paths:
        return  # the workers may train models of their own, and they share no file
    obstacle = _why_unable_to_join(adapter, params)
    if obstacle is not None:
        if type(tracker.group) is Group:
            warnings.warn(f"this worker's tracker stays alone: {obstacle}; {_REMEDY}", stacklevel=2)
    elif _are_all_alike(group, _description(tracker, params, paths)):
        adapter.join(group)


def _why_unable_to_join(adapter: Adapter, params: Any) -> str | None:
    """Return the reason why this worker's tracker cannot safely join a group, or None."""
    if adapter.tracker.phase is not None:
        return "its run was opened before the model's training"
    if ms.get_auto_parallel_context("pipeline_stages") > 1:
        return "only a pipeline's last stage has the loss"
    for callback in params.get("list_callback") or []:
        held = () if isinstance(callback, Adapter) else vars(callback).values()
        if any(isinstance(part, (ms.Model, Tracker, Adapter)) for part in held):
            return f"{type(callback).__name__} may evaluate or report on one worker alone"
    return None


def _description(tracker: Tracker, params: Any, paths: list[str]) -> str:
    """Return a hash of what must be the same on all workers for them to form a group."""
    kinds = [type(callback).__name__ for callback in Dispatcher.of(tracker).callbacks]
    length = tracker.step, params.epoch_num, params.train_dataset.get_dataset_size()
    validates = internals.validation_frequency()
    return hashlib.sha256(ascii((kinds, paths, length, validates)).encode()).hexdigest()


def _are_all_alike(group: Group, description: str) -> bool:
    """Return whether every worker answers the roll call with the same description."""
    names = ("MS_SCHED_HOST", "MS_SCHED_PORT", "RANK_TABLE_FILE", "PMIX_NAMESPACE")
    job = " ".join(os.environ.get(name, "") for name in names)
    answers = None
    if job.strip() and job not in _failed_roll_calls:
        problem = f"not all {group.size} workers began with one on this machine"
        try:
            answers = roll_call(job, group.rank, group.size, description, WAIT_SECONDS)
        except (OSError, ValueError) as error:
            problem = f"it could not look for the others ({error})"
        if answers is None:
            _failed_roll_calls.add(job)
            warnings.warn(f"this worker's tracker stays alone: {problem}; {_REMEDY}", stacklevel=2)
    return answers is not None and len(set(answers)) == 1
