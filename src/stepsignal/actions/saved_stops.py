"""Decides whether a final stop that a snapshot holds still applies to the restarted script."""

from __future__ import annotations

from typing import Any

from stepsignal.core.dispatch import Dispatcher
from stepsignal.layers.stages import Stages
from stepsignal.layers.stopping import identity_of
from stepsignal.storage.snapshots.folder import Folder
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown
from stepsignal.support.stops import Stop, StopKind
from stepsignal.tracker import Tracker


def is_of_later_stage(folder: Folder, tracker: Tracker) -> bool:
    """Return whether a later training of the script has saved the snapshot."""
    return bool(Stages.of(tracker).number < folder.manifest.get("stage", 0))


def stop_of_earlier_stage(folder: Folder, tracker: Tracker) -> Stop | None:
    """Return the final stop that ended this stage, if the snapshot is of a later stage."""
    stop = Stages.of(tracker).saved_stop()
    if stop is None or not is_of_later_stage(folder, tracker):
        return None
    return stop if _is_still_wanted(stop, folder.manifest, tracker) else None


def stop_of_snapshot(folder: Folder, tracker: Tracker, keep_stop: bool) -> Stop | None:
    """Return the snapshot's final stop if it still holds, and log how to train further."""
    manifest = folder.manifest
    if not (manifest.get("stop_lasts") and (keep_stop or folder.is_stopping)):
        return None
    stop = Stop(manifest["stop"], StopKind.FINAL, manifest.get("stop_owner"))
    if not _is_still_wanted(stop, manifest, tracker):
        return None
    remedy = f"pass start_from={shown(folder.path)!r} with another folder"
    if stop.owner is not None:
        remedy = f"change or remove {stop.owner}"
    if tracker.group.rank == 0:
        logger.warning("this run has finished, because %s; to train on, %s", stop.reason, remedy)
    return stop


def _is_still_wanted(stop: Stop, manifest: dict[str, Any], tracker: Tracker) -> bool:
    """Return False if the callback that asked for a saved stop has been changed or removed."""
    callbacks = Dispatcher.of(tracker).callbacks
    if "stop_owner" in manifest:
        return stop.owner is None or stop.owner in map(identity_of, callbacks)
    # Release 0.2 did not name the callback, so its stop lasts until any callback is removed.
    return set(manifest["tracker"]["callbacks"]) <= set(tracker.state_dict()["callbacks"])
