"""Handles a Keras model that trains in several processes."""

from __future__ import annotations

import sys
from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

from stepsignal.adapters.base import Adapter
from stepsignal.adapters.keras.library import Library
from stepsignal.adapters.ranks import check_ungrouped
from stepsignal.groups.group import Group
from stepsignal.process.rank import process_rank
from stepsignal.support.errors import logger

_ROLL_CALL_SECONDS = 60.0


class Workers:
    """The processes that train one model.

    The workers of a ``MultiWorkerMirroredStrategy`` form a process group by themselves. Those of
    JAX and PyTorch cannot, so the user has to give their trackers a group.
    """

    #: Remembered so that a callback that only the chief has waits for the others only once.
    _has_roll_call_failed = False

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
        """Give the tracker the strategy's process group, if every worker has the callback.

        If a worker lacked it, the group's first exchange would never end.
        """
        tracker = adapter.tracker
        self._is_in_group = tracker.group.size > 1
        # JAX and PyTorch get no roll call, since it could outlast their collectives' timeouts.
        if _process_count(self._library.backend) > 1:
            check_ungrouped(tracker, process_rank(), self._library.backend)
        if not self.are_several or type(tracker.group) is not Group:
            return
        from stepsignal.adapters.tensorflow.group import roll_call

        if not Workers._has_roll_call_failed and roll_call(
            self._group, tracker.phase is None, _ROLL_CALL_SECONDS
        ):
            adapter.join(self._group)
            return
        Workers._has_roll_call_failed = True
        logger.warning(
            "this worker is tracked by itself, because not every worker has begun a fit with a "
            "TrackerCallback and a tracker that was not open yet; to have them agree, pass "
            "Tracker(group=DistributedGroup(strategy)) on each"
        )

    def save_together(self) -> bool:
        """Return whether every process must take part in a save.

        A save may communicate to read metrics, to make a variable, or to gather weights.
        """
        if _process_count(self._library.backend) == 1:
            return self.are_several
        if self._library.backend == "jax":
            return self._is_in_group
        from stepsignal.adapters.torch.shards import is_spread

        return any(map(is_spread, self._values()))

    def has_remote_shards(self) -> bool:
        """Return whether another JAX process has a part of a weight, which Keras cannot read."""
        if self._library.backend != "jax" or _process_count("jax") == 1:
            return False
        return not all(
            array.is_fully_addressable or array.is_fully_replicated for array in self._values()
        )

    def _values(self) -> list[Any]:
        return [weight.value for weight in self._library.synced(self._model).weights]

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Turn off Keras's JAX distribution during a save.

        Keras's first save makes an optimizer, and under a distribution JAX would wait for every
        process to make it.
        """
        with ExitStack() as undo:
            if self._library.backend == "jax":
                module = self._library.keras.distribution
                undo.callback(module.set_distribution, module.distribution())
                module.set_distribution(None)
            yield


def _process_count(backend: str) -> int:
    """Return the number of JAX's or PyTorch's processes, and 1 for any other backend."""
    module: Any = sys.modules[backend]
    if backend == "torch" and module.distributed.is_available():
        return module.distributed.get_world_size() if module.distributed.is_initialized() else 1
    return module.process_count() if backend == "jax" else 1
