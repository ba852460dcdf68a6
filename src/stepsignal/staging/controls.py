"""How the built-in controls copy their state. It is a richer form of the public `Controls.stage`.

These controls copy into the run's reusable buffers. They can also leave the check for NaN to the
worker, and write a sharded model in the background.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

from stepsignal.controls import Controls
from stepsignal.staging.buffers import HostBuffers


class WrittenPart(NamedTuple):
    """What one rank has written of a sharded model."""

    #: The paths of its files. This rank computes their checksums, and checks them at a resume.
    files: Sequence[str]
    #: What rank 0 must know to finish the model's files, such as where each shard lies.
    note: bytes = b""
    #: Those of its files for which a load calls `fetch_on_demand` before it reads them. Another
    #: rank downloads such a file only if it needs it.
    on_demand: Sequence[str] = ()


class Staged(NamedTuple):
    """A copy of the state. Its functions run on the worker, in this order.

    They must not touch the model, the device or other ranks.
    """

    #: Writes what `Controls.save` would have written at that path. In a sharded save, it may return
    #: a `WrittenPart`. It is called again if the disk was full.
    write: Callable[[str], Any]
    #: Returns what `Controls.find_non_finite` would have. Without it, the loop makes that check.
    find_non_finite: Callable[[], Mapping[str, float] | None] | None = None
    #: Takes the path and each rank's note. Rank 0 calls it once all parts have been written. At a
    #: URL, it cannot see the other ranks' files.
    finish: Callable[[str, Sequence[bytes]], object] | None = None


def failed_write(error: Exception) -> Staged:
    """Return a write that raises this error, which one rank has met while it took its state.

    All ranks raise a write's error together. If that one rank left at once, the others would wait
    for it in the collectives of their next step.
    """

    def write(path: str) -> None:
        raise error

    return Staged(write)


class StagingControls(Controls):
    """The base of controls whose file can be written from a copy in host memory."""

    def copy_state(self, buffers: HostBuffers) -> Staged | None:
        """Copy all that `save` writes, or return None if it cannot be written from a copy.

        A `NoRoomError` from the buffers is left to the caller, who then calls `save`.
        """
        raise NotImplementedError

    def stage(self) -> Callable[[str], object]:
        staged = self.copy_state(HostBuffers())
        if staged is None:
            raise NotImplementedError("this model cannot be written from a copy; call save")
        return staged.write

    def begin_save(self, path: str, buffers: HostBuffers) -> Staged | None:
        """Do as `copy_state` does. Override this if the framework must know the path at once."""
        return self.copy_state(buffers)

    def begin_save_part(self, path: str, buffers: HostBuffers) -> Staged | None:
        """Copy this rank's part of a sharded model, or return None to have `save_part` called.

        All ranks call this together, and must agree on returning None. One that gets a
        `NoRoomError`, as all do in a final save, writes its part before it returns.
        """
        return None
