"""Checks, before training, whether the ranks must save a model together, and whether they can."""

from __future__ import annotations

import zlib
from contextlib import suppress
from typing import Any

from stepsignal.controls import Controls
from stepsignal.groups.process_group import SingleProcess
from stepsignal.layers.protocols import KnowsWeights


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
