"""Saves a sharded model, of which every rank must write its own part.

Rank 0 still decides whether to save, and it alone writes the manifest and renames the folder.
"""

from __future__ import annotations

import zlib
from collections import ChainMap
from contextlib import suppress
from typing import Any, Mapping

from stepsignal.controls import Controls
from stepsignal.groups.process_group import SingleProcess
from stepsignal.layers.protocols import KnowsWeights


class JointSave:
    """One save of a sharded model. It stands in for the controls, and every rank makes one.

    Rank 0 calls `save` with the path, if it decides to save. Then all ranks call `finish`, which is
    where the others learn of that path.
    """

    def __init__(
        self, controls: Controls, processes: SingleProcess, broken: Mapping[str, float] | None
    ) -> None:
        self._controls, self._processes = controls, processes
        broken_by_rank = processes.gather(broken)
        #: On rank 0, the tensors of all ranks that are not finite; None if a rank cannot tell.
        self.broken = None if None in broken_by_rank else dict(ChainMap(*broken_by_rank))
        self._has_broadcast_path = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._controls, name)

    def save(self, path: str | None) -> None:
        """Write this rank's part at rank 0's path, unless that is None."""
        self._has_broadcast_path = True
        path = self._processes.broadcast(path)
        if path is not None:
            self._controls.save_part(path)
            # All ranks wait here, so that every part is whole before the manifest is written.
            self._processes.check_same(path, "the snapshot that they write")

    def finish(self) -> None:
        """Join rank 0's save. On rank 0, tell the other ranks if nothing is saved."""
        if not self._has_broadcast_path:
            self.save(None)


def check_sharding(controls: Controls, processes: SingleProcess, has_path_per_rank: bool) -> bool:
    """Return whether the ranks must save together, and raise if the model cannot be saved.

    Without a group, each rank may save its part by itself if the path has ``{rank}``.
    """
    is_in_group = processes.is_together
    is_joint = controls.is_sharded() and (is_in_group or not has_path_per_rank)
    obstacle = controls.why_unable("save_part") if is_joint else None
    if obstacle is None and is_joint and not is_in_group:
        obstacle = (
            "the model is sharded, so every rank must save its part; "
            "pass Tracker(group=DistributedGroup())"
        )
    if is_in_group and isinstance(controls, KnowsWeights):
        shapes = [_shape_of(weight) for weight in controls.weight_objects()]
        checksums = processes.gather(zlib.crc32(str(shapes).encode()))
        if processes.broadcast(any(checksum != checksums[0] for checksum in checksums)):
            obstacle = obstacle or (
                "the ranks have weights of other shapes, as in a pipeline, and all would load rank "
                "0's; give each rank a tracker without a group and a path with {rank}"
            )
    if obstacle is not None:
        raise ValueError(f"Snapshot cannot work: {obstacle}")
    return is_joint


def _shape_of(weight: Any) -> str:
    with suppress(RuntimeError):  # a lazy module's weight has no shape yet
        return str(getattr(weight, "shape", ""))
    return ""
