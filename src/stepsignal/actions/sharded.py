"""A save in which every rank writes its part. Rank 0 decides, and alone makes it a snapshot."""

from __future__ import annotations

import math
from typing import Any, Mapping

from stepsignal.core.controls import Controls
from stepsignal.groups.team import Alone


class JointSave:
    """Stands in for the controls, on every rank, during one snapshot."""

    def __init__(self, controls: Controls, team: Alone) -> None:
        self._controls, self._team = controls, team
        self._found = team.gather(dict(controls.find_non_finite()))
        self._is_decided = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._controls, name)

    def find_non_finite(self) -> Mapping[str, float]:
        pairs = [pair for found in self._found for pair in found.items()]
        return dict(sorted(pairs, key=lambda pair: math.isnan(pair[1])))  # a NaN stays

    def save(self, path: str | None) -> None:
        self._is_decided = True
        path = self._team.broadcast(path)
        if path is not None:
            self._controls.save_part(path)
            self._team.check_same(path, "the snapshot that they write")  # so every part is whole

    def finish(self) -> None:
        """The other ranks now write their parts, or learn that rank 0 saves nothing."""
        if not self._is_decided:
            self.save(None)


def check_sharding(controls: Controls, is_in_group: bool, has_own_path: bool) -> bool:
    """Return whether the ranks must save together. With ``{rank}``, each may also save alone."""
    if not controls.is_sharded() or (has_own_path and not is_in_group):
        return False
    obstacle = controls.why_unable("save_part")
    if obstacle is None and not is_in_group:
        obstacle = (
            "the model is sharded, so every rank must save its part; "
            "pass Tracker(group=DistributedGroup())"
        )
    if obstacle is not None:
        raise ValueError(f"Snapshot cannot work: {obstacle}")
    return True
