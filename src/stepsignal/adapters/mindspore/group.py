"""A job's workers: their group, built on MindSpore's collectives, and whether they hold slices."""

from __future__ import annotations

import os
import pickle
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import communication, mint, nn
from mindspore.parallel.auto_parallel import AutoParallel

from stepsignal.adapters.ranks import check_ungrouped
from stepsignal.groups.group import Group
from stepsignal.tracker import Tracker

_MAGIC = 0x53746570  # tells our header apart from the data of some other collective
_CONNECTING = -1  # sent in place of a message's length by a rank that is connecting
_GONE = "another rank has failed or left the run"
_SLICING_MODES = (ms.ParallelMode.SEMI_AUTO_PARALLEL, ms.ParallelMode.AUTO_PARALLEL)


class DistributedGroup(Group):
    """The processes of ``mindspore.communication.init``, or a single process without a launcher.

    A rank that leaves sends no message, since the other ranks may be inside a collective for
    gradients, which would receive it. They find out when its process ends, or when it connects
    again.

    Call ``init`` before you make the callbacks. The group uses the job's own collectives, so every
    worker must report and evaluate alike. In a data sink, the ranks exchange only between two
    sinks.

    If a worker fails, ``msrun`` ends the others. Without that launcher they wait for MindSpore's
    timeout, ``MS_RECEIVE_MSG_TIMEOUT``. On the CPU, MindSpore 2.10 sometimes crashes as a worker
    exits, after the run has closed.
    """

    @property
    def rank(self) -> int:
        return int(communication.get_rank()) if _is_initialized() else 0

    @property
    def size(self) -> int:
        return int(communication.get_group_size()) if _is_initialized() else 1

    def connect(self) -> None:
        while set(self._lengths(_CONNECTING)) != {_CONNECTING}:
            pass  # those ranks were still in the training that this one had left

    def exchange(self, message: Any, merge: Callable[[list[Any]], Any]) -> Any:
        data = pickle.dumps(message, protocol=4)
        lengths = self._lengths(len(data))
        if _CONNECTING in lengths:
            raise RuntimeError(f"{_GONE}: rank {lengths.index(_CONNECTING)} has begun another")
        padded = self._all_gather(np.frombuffer(data.ljust(max(lengths)), np.int8))
        # Every rank has all the messages, so each merges them, and no broadcast is needed.
        return merge([pickle.loads(payload.tobytes()) for payload in padded])

    def _lengths(self, own: int) -> list[int]:
        """Send this rank's message length, and return the lengths of all ranks."""
        headers = self._all_gather(np.array([_MAGIC, own], np.int32))
        for rank, (magic, _) in enumerate(headers):
            if magic != _MAGIC:
                raise RuntimeError(
                    f"rank {self.rank} is at an exchange and rank {rank} in another collective; "
                    "every rank must train the same steps, and call report() and flush() alike"
                )
        return [int(length) for _, length in headers]

    def _all_gather(self, own: Any) -> list[Any]:
        """Return every rank's array. ``all_gather_object`` would unpickle only a few types."""
        gathered = [ms.Tensor(np.zeros_like(own)) for _ in range(self.size)]
        try:
            mint.distributed.all_gather(gathered, ms.Tensor(own))
            return [tensor.asnumpy() for tensor in gathered]
        except RuntimeError as error:
            raise RuntimeError(f"{_GONE}: {error}") from error


def check_workers(tracker: Tracker) -> None:
    """Refuse to steer one of several workers whose trackers have no group."""
    if _workers() > 1:
        check_ungrouped(tracker, communication.get_rank(), "mindspore")


def why_sharded(cells: list[Any], parameters: dict[str, Any]) -> str | None:
    """Return the reason why the workers may hold different slices, or None.

    It judges by the settings, since MindSpore slices only when it compiles the first step.
    """
    are_several = max(_workers(), ms.get_auto_parallel_context("device_num")) > 1
    for parameter in parameters.values():
        if parameter.layerwise_parallel:
            return f"the parameter {parameter.name!r} is layerwise_parallel"
    for cell in cells:
        if isinstance(cell, nn.Optimizer) and cell.use_parallel:
            return "enable_parallel_optimizer spreads the optimizer's state over the workers"
        if isinstance(cell, AutoParallel) and are_several:
            return "AutoParallel may slice the network"
    mode = ms.get_auto_parallel_context("parallel_mode")
    if mode in _SLICING_MODES and are_several:
        return f"the parallel mode {mode!r} may slice the network"
    return None


def _workers() -> int:
    return int(communication.get_group_size()) if communication.GlobalComm.INITED else 1


def _is_initialized() -> bool:
    """Return whether communication is initialized. Raise if a job of several workers lacks it."""
    if not communication.GlobalComm.INITED and int(os.environ.get("MS_WORKER_NUM", "1")) > 1:
        raise RuntimeError("call mindspore.communication.init() before the run begins")
    return bool(communication.GlobalComm.INITED)
