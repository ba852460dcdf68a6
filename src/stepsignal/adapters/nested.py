"""Supports a trainer inside ``with tracker:``, whose training begins sooner and ends later."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Callable

from stepsignal.actions.stored import SnapshotManager
from stepsignal.adapters.base import Adapter
from stepsignal.adapters.hooking import wrap
from stepsignal.core.progress import Progress
from stepsignal.layers.resumes import Resumes
from stepsignal.support.part import LazyPart
from stepsignal.tracker import Tracker


class _Patches(ExitStack, LazyPart):
    """The patches of the latest trainer in the ``with tracker:`` block."""


def resumed_early(tracker: Tracker) -> str | None:
    """Return the path that `Resume` loaded before the trainer began, or None.

    That snapshot went only to the tracker's own controls. The path is returned once.
    """
    if tracker.phase != "train" or not Resumes.of(tracker).is_just_resumed:
        return None
    manager = SnapshotManager.find(tracker)
    if manager is None:
        return None
    path, manager.resumed_from = manager.resumed_from, None
    return path


def undo_after_training(adapter: Adapter) -> ExitStack:
    """Return a stack for the patches that the snapshot of `AtEnd` still needs.

    The stack closes when the tracker's training ends, which may be after the trainer's. Call this
    before `Adapter.begin_training`.
    """
    tracker = adapter.tracker
    if tracker.phase != "train":
        return adapter.undo
    undo = _Patches.of(tracker)
    undo.close()

    def end(original: Callable[..., None], error: BaseException | None = None) -> None:
        try:
            original(error)
        finally:
            if not Progress.of(tracker).is_training:
                undo.close()

    wrap(undo, tracker, "end", end)
    return undo
