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
from stepsignal.storage.snapshots.store import Store
from stepsignal.tracker import Tracker


def check_ungrouped(tracker: Tracker, rank: int, transport: str) -> None:
    """For one of several ranks that cannot know whether the others have a tracker to join."""
    if tracker.group.size > 1:
        return
    where = f"this is rank {rank} of several, and its tracker has no group"
    remedy = (
        f"give every rank a Tracker(group=DistributedGroup()), from stepsignal.adapters.{transport}"
    )
    for one in Dispatcher.of(tracker).callbacks:
        steers = isinstance(one, (StopWhen, StopOnNonFinite, Action))
        if steers and not isinstance(one, (Snapshot, Resume, Monitor)):
            raise ValueError(f"{where}, so {type(one).__name__} could act on it alone; {remedy}")
    has_rank = re.compile(rf"{{rank|(?<!\d)0*{rank}(?!\d)").search  # a sink's is filled in by now
    for path in paths_of(tracker) if rank else ():  # rank 0 often has the only tracker
        if not has_rank(path.replace(os.getcwd(), "")):
            message = f"{where}, so other ranks may use {path} too; {remedy}"
            Warner.of(tracker).warn_once("no group", message)


def paths_of(tracker: Tracker) -> list[str]:
    paths = []
    for one in Dispatcher.of(tracker).callbacks:
        stores = [part for part in vars(one).values() if isinstance(part, Store)]
        paths += [os.path.abspath(store.template.text) for store in stores]
        sink = getattr(one, "sink", one)
        places = (getattr(sink, name, None) for name in ("path", "directory"))
        paths += [os.fspath(place) for place in places if isinstance(place, (str, os.PathLike))]
    return paths


@contextmanager
def path_on_worker(path: str, is_first: bool) -> Iterator[str]:
    """Every worker must go through a save, but only what the first one writes is kept."""
    if is_first:
        yield path
        return
    with TemporaryDirectory() as folder:
        yield os.path.join(folder, os.path.basename(path))
