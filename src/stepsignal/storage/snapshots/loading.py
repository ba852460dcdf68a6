"""Loads a snapshot outside any run."""

from __future__ import annotations

import os
from typing import Any, Callable, NamedTuple

from stepsignal.controls import Controls, as_controls
from stepsignal.storage.snapshots.finding import Finder
from stepsignal.storage.snapshots.folder import ALONE, DamagedSnapshotError, Folder, Reader
from stepsignal.storage.snapshots.opening import storage_at, storage_for
from stepsignal.storage.snapshots.template import Template
from stepsignal.storage.snapshots.worker import wait_for_saves
from stepsignal.support.config import differences
from stepsignal.support.errors import logger
from stepsignal.support.json_safe import decode
from stepsignal.support.paths import absolute, shown


class LoadedSnapshot(NamedTuple):
    step: int
    epoch: int
    latest: dict[str, Any]
    path: str


def load_snapshot(
    path: str | os.PathLike[str], controls: Controls, weights_only: bool = True
) -> LoadedSnapshot:
    """Load a snapshot into ``controls``.

    ``path`` is a snapshot's folder or a template, and may be a URL. From a template the best
    snapshot is loaded, or the newest if none has a score. The result has its ``step``, ``epoch``,
    ``latest`` values and ``path``. If a run of this process is still writing it, this waits.

    With ``weights_only=False`` it loads the optimizer too, including its settings. To train on with
    the script's own settings, use ``start_from`` instead. In a group, one rank alone cannot wait
    for the other ranks' shards, or for rank 0's upload. Load such a snapshot in ``on_snapshot``, or
    after training.
    """
    operation = "load_weights" if weights_only else "load"
    checked = as_controls(controls) or Controls()
    obstacle = checked.why_unable(operation)
    if obstacle is not None:
        raise ValueError(f"load_snapshot cannot work: {obstacle}")
    folder = find_snapshot(path, is_on_all_ranks=checked.is_sharded)
    before = {} if weights_only else dict(checked.optimizer_settings())
    getattr(checked, operation)(folder.model_path)
    replaced = differences(before, checked.optimizer_settings()) if before else []
    if replaced:
        logger.warning(
            "%s has replaced the script's settings: %s. To train on from it with the script's own, "
            "pass it to defaults or Resume as start_from",
            shown(folder.path),
            "; ".join(replaced),
        )
    return LoadedSnapshot(*folder.position, decode(folder.manifest["latest"]), folder.path)


def find_snapshot(
    given: str | os.PathLike[str],
    reader: Reader = ALONE,
    is_on_all_ranks: Callable[[], bool] = lambda: False,
) -> Folder:
    """Return the snapshot in a folder, or a template's best one, or without scores its newest."""
    full = absolute(given).rstrip("/" + os.sep)
    wait_for_saves(full, is_on_all_ranks)
    storage = storage_at(full)
    exact = storage.find_exact(full)
    if exact is not None:
        damage = Finder(storage, reader).find_damage(exact)
        if damage is not None:
            raise DamagedSnapshotError(damage)
        return exact
    folder = Finder(storage_for(Template(given)), reader).best_of_any_run()
    if folder is None:
        raise FileNotFoundError(
            f"there is no snapshot at {os.fspath(given)}; give a snapshot's own folder, or the "
            "template that saved it, such as 'snapshots/{step}'"
        )
    return folder
