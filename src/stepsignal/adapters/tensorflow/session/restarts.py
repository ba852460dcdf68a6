"""Decides whether a new tracker resumes from the state file beside a checkpoint."""

from __future__ import annotations

import os
from typing import Any

from stepsignal.adapters import beside
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.progress import Progress
from stepsignal.layers.resumes import Resumes
from stepsignal.sinks.jsonlines import JsonLines
from stepsignal.support.errors import logger
from stepsignal.support.part import LazyPart
from stepsignal.tracker import Tracker


class LastValidation(LazyPart):
    """What a tracker's sessions must remember of the last validation."""

    def __init__(self) -> None:
        self.step: int | None = None
        #: The name that ``Estimator.evaluate`` was given.
        self.name: str | None = None
        #: The step of a state that an evaluation has loaded.
        self.loaded_step: int | None = None
        #: The step and the names of its report, if a checkpoint's save began it.
        self.of_checkpoint: tuple[int | None, list[str]] = (None, [])


def suffix_of(number: int) -> str:
    """Return the suffix of a state file. ``number`` tells a session's trackers apart."""
    return ".stepsignal.json" if number == 1 else f".stepsignal-{number}.json"


def is_new(tracker: Tracker) -> bool:
    """Return whether a tracker has not trained, has loaded no state, and is a single process."""
    return (
        not Progress.of(tracker).training.recorded
        and Resumes.of(tracker).loaded_step is None
        and tracker.group.size == 1
    )


def state_to_resume_from(tracker: Tracker, path: str, step: int) -> dict[str, Any] | None:
    """Return the saved state that the tracker should resume from, or None.

    A run that was cut off is always resumed. A finished run is not, if the tracker seems to belong
    to another program.
    """
    saved = beside.read_state(path, step) if is_new(tracker) else None
    if saved is None:
        return None
    is_finished = saved.get("finished") and not saved.get("midway", {}).get("in_epoch")
    change = change_since(tracker, saved) if is_finished else None
    if change:
        logger.warning("%s, so this run does not go on from the finished one in %s", change, path)
    return None if change else saved


def change_since(tracker: Tracker, saved: dict[str, Any]) -> str | None:
    """Return the reason to think that this tracker is another program's, or None."""
    try:
        own = tracker.state_dict()
    except Exception:  # a callback may have no state before its `on_begin`
        own = saved
    if any(
        set(own.get(group, ())) != set(saved.get(group, ())) for group in ("callbacks", "triggers")
    ):
        return "the callbacks have changed"
    callbacks = Dispatcher.of(tracker).callbacks
    paths = [callback.path for callback in callbacks if isinstance(callback, JsonLines)]
    if paths and not any(os.path.isfile(path) and os.path.getsize(path) for path in paths):
        return "the run file is new"
    return None
