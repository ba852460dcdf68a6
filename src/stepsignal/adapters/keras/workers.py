"""Keras in several processes."""

from __future__ import annotations

import sys
from contextlib import ExitStack, contextmanager
from typing import Any, ContextManager, Iterator

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.ranks import check_ungrouped, path_on_worker
from stepsignal.groups.group import Group
from stepsignal.process.rank import process_rank
from stepsignal.support.errors import logger

_ROLL_CALL_SECONDS = 60.0


class Workers:
    """Those of a ``MultiWorkerMirroredStrategy`` join by themselves; JAX's and PyTorch's cannot."""

    _have_failed_to_meet = False  # so that a callback on the chief alone waits only once

    def __init__(self, library: Library, model: Any) -> None:
        self._library, self._model = library, model
        self._group: Any = Group()
        if library.backend == "tensorflow" and model.distribute_strategy.num_replicas_in_sync > 1:
            from stepsignal.adapters.tensorflow import DistributedGroup

            self._group = DistributedGroup(model.distribute_strategy)
        self.are_several: bool = self._group.size > 1
        self.is_first: bool = (self._group.rank if self.are_several else process_rank()) == 0
        self._is_in_group = False

    def join(self, adapter: Adapter) -> None:
        """Only if every worker has the callback, or the first exchange would never end."""
        tracker, self._is_in_group = adapter.tracker, adapter.tracker.group.size > 1
        if _process_count(self._library.backend) > 1:  # a roll call would outlast their collectives
            check_ungrouped(tracker, process_rank(), self._library.backend)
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

    def save_together(self) -> bool:
        """Whether a save calls the other processes: for metrics, a new variable or a gather."""
        if _process_count(self._library.backend) == 1:
            return self.are_several
        if self._library.backend == "jax":
            return self._is_in_group
        from stepsignal.adapters.torch.shards import is_spread

        return any(map(is_spread, self._values()))

    def split_beyond_reach(self) -> bool:
        """Keras cannot read a JAX array of which another process has a part."""
        if self._library.backend != "jax" or _process_count("jax") == 1:
            return False
        return not all(
            one.is_fully_addressable or one.is_fully_replicated for one in self._values()
        )

    def _values(self) -> list[Any]:
        return [one.value for one in self._library.synced(self._model).weights]

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keras's first save makes an optimizer, which JAX would wait for every process to make."""
        with ExitStack() as undo:
            if self._library.backend == "jax":
                module = self._library.keras.distribution
                undo.callback(module.set_distribution, module.distribution())
                module.set_distribution(None)
            yield

    def own_path(self, path: str) -> ContextManager[str]:
        """All go through a save together, but only what the first one writes is kept."""
        return path_on_worker(path, self.is_first)


def _process_count(backend: str) -> int:
    """Of JAX or PyTorch."""
    module: Any = sys.modules[backend]
    if backend == "torch" and module.distributed.is_available():
        return module.distributed.get_world_size() if module.distributed.is_initialized() else 1
    return module.process_count() if backend == "jax" else 1
