"""A save in which every rank writes its part. Rank 0 decides, and alone makes it a snapshot."""

from __future__ import annotations

import zlib
from collections import ChainMap
from contextlib import suppress
from typing import Any, Mapping

from stepsignal.controls import Controls
from stepsignal.groups.process_group import SingleProcess
from stepsignal.layers.protocols import KnowsWeights


class JointSave:
    """Stands in for the controls, on every rank, during one snapshot."""

    def __init__(
        self, controls: Controls, processes: SingleProcess, broken: Mapping[str, float] | None
    ) -> None:
        self._controls, self._processes = controls, processes
        of_ranks = processes.gather(broken)
        #: What is not finite in any rank's part, or None if some rank cannot tell.
        self.broken = None if None in of_ranks else dict(ChainMap(*of_ranks))
        self._is_decided = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._controls, name)

    def save(self, path: str | None) -> None:
        self._is_decided = True
        path = self._processes.broadcast(path)
        if path is not None:
            self._controls.save_part(path)
            self._processes.check_same(
                path, "the snapshot that they write"
            )  # so every part is whole

    def finish(self) -> None:
        """The other ranks now write their parts, or learn that rank 0 saves nothing."""
        if not self._is_decided:
            self.save(None)


def check_sharding(controls: Controls, processes: SingleProcess, has_own_path: bool) -> bool:
    """Return whether the ranks must save together. With ``{rank}``, each may also save alone."""
    is_in_group = processes.is_together
    is_joint = controls.is_sharded() and (is_in_group or not has_own_path)
    obstacle = controls.why_unable("save_part") if is_joint else None
    if obstacle is None and is_joint and not is_in_group:
        obstacle = (
            "the model is sharded, so every rank must save its part; "
            "pass Tracker(group=DistributedGroup())"
        )
    if is_in_group and isinstance(controls, KnowsWeights):
        shapes = processes.gather(
            zlib.crc32(str([*map(_shape_of, controls.weight_objects())]).encode())
        )
        if processes.broadcast(any(own != shapes[0] for own in shapes)):
            obstacle = obstacle or (
                "the ranks have weights of other shapes, as in a pipeline, and all would load rank "
                "0's; give each rank a tracker without a group and a path with {rank}"
            )
    if obstacle is not None:
        raise ValueError(f"Snapshot cannot work: {obstacle}")
    return is_joint


def _shape_of(weight: Any) -> str:
    with suppress(RuntimeError):  # a lazy one has none yet
        return str(getattr(weight, "shape", ""))
    return ""
