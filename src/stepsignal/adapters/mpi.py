"""A process group on mpi4py, which also serves Horovod and ChainerMN."""

from __future__ import annotations

from stepsignal.support.extras import require

require("mpi4py", extra="mpi")

from typing import Any

from mpi4py import MPI

from stepsignal.groups.point_to_point import PointToPointGroup

__all__ = ["DistributedGroup"]

_TAGS = 32767  # every implementation of MPI has at least this many tags


class DistributedGroup(PointToPointGroup):
    """The processes of the communicator ``comm``, by default all of them.

    It talks over a copy of the communicator, so its messages never mix with yours.
    """

    def __init__(self, comm: Any = None) -> None:
        self._given = MPI.COMM_WORLD if comm is None else getattr(comm, "mpi_comm", comm)
        if not isinstance(self._given, MPI.Intracomm):
            raise TypeError(f"comm must be a communicator of mpi4py or ChainerMN, got {comm!r}")
        # These are read once, because a run may close after MPI has been finalized.
        self._rank, self._size = self._given.Get_rank(), self._given.Get_size()
        self._own: Any = None
        self._tag = 0
        self._sending: list[Any] = []
        self._abandoned: list[Any] = []

    @property
    def rank(self) -> int:
        return int(self._rank)

    @property
    def size(self) -> int:
        return int(self._size)

    def connect(self) -> None:
        self._own = self._given.Dup() if self._own is None else self._own
        self._tag = (self._tag + 1) % _TAGS
        # These messages may never be received, but their buffers must live while MPI holds them.
        self._abandoned += self._sending
        self._sending = []

    def disconnect(self) -> None:
        if not MPI.Is_finalized():
            super().disconnect()

    def exchange(self, message: Any, merge: Any) -> Any:
        merged = super().exchange(message, merge)
        # Without this wait, a long message would be sent only during this rank's next MPI call.
        MPI.Request.Waitall(self._sending)
        self._sending = []
        return merged

    def _send(self, to: int, data: bytes) -> None:
        self._sending.append(self._own.isend(data, to, self._tag))

    def _receive(self, sender: int) -> bytes:
        return bytes(self._own.recv(source=sender, tag=self._tag))
