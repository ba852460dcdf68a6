"""The callbacks that nearly every run wants."""

from __future__ import annotations

import os
from typing import Any, Iterable

from stepsignal.actions.branching import SNAPSHOTS, escaped
from stepsignal.actions.reshaping import BeforeLoad
from stepsignal.actions.resume import Resume
from stepsignal.actions.snapshot import Snapshot
from stepsignal.actions.stop import StopOnNonFinite
from stepsignal.core.callback import Callback
from stepsignal.core.trigger import Every
from stepsignal.monitors.throughput import Throughput
from stepsignal.sinks.jsonlines import JsonLines
from stepsignal.sinks.progress_bar import ProgressBar
from stepsignal.support import checks
from stepsignal.triggers.position import AtEnd
from stepsignal.triggers.values import Improved

_SNAPSHOT_SECONDS = 15 * 60


def defaults(
    folder: str | os.PathLike[str],
    *,
    snapshot: Any = ...,
    keep: int | None = 2,
    best: str | None = None,
    mode: str | None = None,
    accept_changes: bool | Iterable[str] = False,
    start_from: str | os.PathLike[str] | None = None,
    before_load: BeforeLoad | None = None,
) -> list[Callback]:
    """Return new callbacks that show, measure, log, save and resume a run in ``folder``.

    Args:
        snapshot: When to save. By default at the start, every 15 minutes and at the end.
            With None nothing is saved or resumed, and no controls are needed.
        keep: How many of those snapshots are kept.
        best: The name of a value. The model with its best score is kept in ``folder/best``.
        mode: Whether the best is the "min" or the "max". It may be left out for a loss or an error.
        accept_changes: The config keys and optimizer settings that may differ when the run is
            resumed, or True for all. See `Resume`.
        start_from: Another run's folder or snapshot, from which this run begins. See `Resume`.
        before_load: A function that gives the model the shape that it has in the snapshot which is
            about to be loaded. See `Resume`.
    """
    checks.one_of("mode", "min" if mode is None else mode, ("min", "max"))
    checks.optional_whole_number("keep", keep, 1)
    run_file = JsonLines(os.path.join(folder, "run.jsonl"))
    callbacks: list[Callback] = [ProgressBar(), Throughput(), StopOnNonFinite(), run_file]
    root = escaped(folder)
    if snapshot is ...:
        snapshot = Every(_SNAPSHOT_SECONDS, "second", at_start=True) | AtEnd()
    if snapshot is not None:
        path = os.path.join(root, SNAPSHOTS)
        resume = Resume(
            path,
            keep_stop=True,
            accept_changes=accept_changes,
            start_from=start_from,
            before_load=before_load,
        )
        callbacks += resume, Snapshot(path, snapshot, keep)
    elif accept_changes is not False or start_from is not None or before_load is not None:
        raise ValueError(
            "accept_changes, start_from and before_load need snapshots; leave out snapshot=None"
        )
    if best is not None:
        callbacks.append(Snapshot(os.path.join(root, "best"), Improved(best, mode=mode)))
    return callbacks
