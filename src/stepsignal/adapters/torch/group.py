"""A process group on ``torch.distributed``."""

from __future__ import annotations

import os
from typing import Any, Callable

import torch
from torch import distributed

from stepsignal.adapters.torch import internals
from stepsignal.groups.group import Group


class DistributedGroup(Group):
    """The processes of the default process group, or only this process without a launcher.

    It talks over a gloo group of its own, so it never touches the device or its collectives.

    On several machines, gloo may need ``GLOO_SOCKET_IFNAME``.

    If a rank fails, the others get an error at their next exchange. A sharded snapshot that was
    being written is then dropped, and the previous one stays. DTensors on a mesh of only some ranks
    cannot be saved in a group. Give each rank a tracker without a group there, and a path with
    ``{rank}``.
    """

    def __init__(self) -> None:
        self._own: Any = None

    @property
    def rank(self) -> int:
        return int(distributed.get_rank()) if _is_up() else 0

    @property
    def size(self) -> int:
        return int(distributed.get_world_size()) if _is_up() else 1

    def connect(self) -> None:
        try:
            self._own = distributed.new_group(backend="gloo", timeout=internals.default_timeout())
            # Wait for all ranks: one that left here would cut off those that are still connecting.
            distributed.all_reduce(torch.tensor([0], device="cpu"), group=self._own)
        except RuntimeError as error:
            raise RuntimeError(
                f"the ranks could not connect over gloo ({error}); on several machines, set "
                "GLOO_SOCKET_IFNAME to the network interface that they share"
            ) from error

    def disconnect(self) -> None:
        own, self._own = self._own, None
        if distributed.is_initialized():
            distributed.destroy_process_group(own)

    def exchange(self, message: Any, merge: Callable[[list[Any]], Any]) -> Any:
        messages = [None] * self.size if self.rank == 0 else None
        try:
            distributed.gather_object(message, messages, dst=0, group=self._own)
            merged = [None if messages is None else merge(messages)]
            distributed.broadcast_object_list(merged, src=0, group=self._own)
        except RuntimeError as error:
            # The error is not chained, because its frames would keep the sockets open, and so
            # keep the other ranks waiting.
            problem = str(error)
        else:
            return merged[0]
        raise RuntimeError(f"another rank has failed or left the run: {problem}")


def is_distributed() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


def _is_up() -> bool:
    """Return whether the process group is initialized. Raise if a launched job has yet to do so."""
    if not is_distributed() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RuntimeError("call torch.distributed.init_process_group() before the run begins")
    return is_distributed()
