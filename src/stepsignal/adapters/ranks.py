"""What adapters share when a job has several processes."""

from __future__ import annotations

import os
import re
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Iterator

from stepsignal.actions.action import Action
from stepsignal.actions.resume import Resume
from stepsignal.actions.snapshot import Snapshot
from stepsignal.actions.stop import StopOnNonFinite, StopWhen
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.monitor import Monitor
from stepsignal.core.progress import Warner
from stepsignal.storage.snapshots.template import Template
from stepsignal.tracker import Tracker


def check_ungrouped(tracker: Tracker, rank: int, transport: str) -> None:
    """Refuse or warn of callbacks that are unsafe on one of several ranks without a group.

    It is for an adapter that cannot form a group itself, because it cannot know whether the other
    ranks have a tracker.
    """
    if tracker.group.size > 1:
        return
    where = f"this is rank {rank} of several, and its tracker has no group"
    remedy = (
        f"give every rank a Tracker(group=DistributedGroup()), from stepsignal.adapters.{transport}"
    )
    for callback in Dispatcher.of(tracker).callbacks:
        steers = isinstance(callback, (StopWhen, StopOnNonFinite, Action))
        if steers and not isinstance(callback, (Snapshot, Resume, Monitor)):
            raise ValueError(
                f"{where}, so {type(callback).__name__} could act on it alone; {remedy}"
            )
    if not rank:
        return  # rank 0 often has the only tracker
    # In a sink's path, the number has already replaced "{rank}".
    has_rank = re.compile(rf"{{rank|(?<!\d)0*{rank}(?!\d)").search
    for path in paths_of(tracker):
        if not has_rank(path.replace(os.getcwd(), "")):
            message = f"{where}, so other ranks may use {path} too; {remedy}"
            Warner.of(tracker).warn_once("no group", message)


def paths_of(tracker: Tracker) -> list[str]:
    """Return the paths of the files and folders that the tracker's callbacks use."""
    paths = []
    for callback in Dispatcher.of(tracker).callbacks:
        templates = [part for part in vars(callback).values() if isinstance(part, Template)]
        paths += [os.path.abspath(template.text) for template in templates]
        sink = getattr(callback, "sink", callback)
        candidates = (getattr(sink, name, None) for name in ("path", "directory"))
        paths += [os.fspath(path) for path in candidates if isinstance(path, (str, os.PathLike))]
    return paths


@contextmanager
def path_on_worker(path: str, is_first: bool) -> Iterator[str]:
    """Yield ``path`` on the first worker, and a temporary path on the others.

    Every worker must go through a save, but only what the first one writes is kept.
    """
    if is_first:
        yield path
        return
    with TemporaryDirectory() as folder:
        yield os.path.join(folder, os.path.basename(path))
