"""Keras on the workers of a ``MultiWorkerMirroredStrategy``."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ContextManager

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.keras.library import Library
from stepsignal.groups.group import Group
from stepsignal.support.errors import logger

_ROLL_CALL_SECONDS = 60.0


class Workers:
    """Under any other strategy or backend there is one."""

    _have_failed_to_meet = False  # so that a callback on the chief alone waits only once

    def __init__(self, library: Library, model: Any) -> None:
        self._group: Any = Group()
        if library.backend == "tensorflow" and model.distribute_strategy.num_replicas_in_sync > 1:
            from stepsignal.adapters.tensorflow import DistributedGroup

            self._group = DistributedGroup(model.distribute_strategy)
        self.are_several: bool = self._group.size > 1
        self.is_first: bool = self._group.rank == 0

    def join(self, adapter: Adapter) -> None:
        """Only if every worker has the callback, or the first exchange would never end."""
        tracker = adapter.tracker
        if not self.are_several or type(tracker.group) is not Group:
            return
        from stepsignal.adapters.tensorflow.group import roll_call

        if not Workers._have_failed_to_meet and roll_call(
            self._group, tracker.phase is None, _ROLL_CALL_SECONDS
        ):
            adapter.join(self._group)
            return
        Workers._have_failed_to_meet = True
        logger.warning(
            "this worker is tracked by itself, because not every worker has begun a fit with a "
            "TrackerCallback and a tracker that was not open yet; to have them agree, pass "
            "Tracker(group=DistributedGroup(strategy)) on each"
        )

    def own_path(self, path: str) -> ContextManager[str]:
        """All must read a metric together, but only what the first one writes is kept."""
        if not self.are_several:
            return nullcontext(path)
        from stepsignal.adapters.tensorflow.workers import path_on_worker

        return path_on_worker(path, self.is_first)
