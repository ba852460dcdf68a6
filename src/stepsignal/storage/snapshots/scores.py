"""Ranks snapshots by their scores."""

from __future__ import annotations

import math
from typing import Any, Container, Iterable, NamedTuple

from stepsignal.storage.snapshots.folder import Folder


class Score(NamedTuple):
    """The name of a value, and whether its "min" or its "max" is best."""

    mode: str
    name: str

    @property
    def key(self) -> str:
        return f"{self.mode} {self.name}"

    def of(self, folder: Folder) -> float | None:
        """Return a snapshot's value of this score, or None if it has none."""
        if folder.run_id is None:  # release 0.1 stored no score, but had it among the latest values
            value = folder.manifest["latest"].get(self.name)
            return value if isinstance(value, (int, float)) else None
        return folder.scores.get(self.key)

    def badness(self, value: float | None) -> float:
        """Return a sort key that is lower for a better value, and infinite for a missing one."""
        if value is None:
            return math.inf
        return value if self.mode == "min" else -value

    def best_first(self, folders: Iterable[Folder]) -> list[Folder]:
        """Sort snapshots by this score. Equal ones keep their order."""
        return sorted(folders, key=lambda folder: self.badness(self.of(folder)))


def best_first(folders: list[Folder], names: Container[Any]) -> list[Folder]:
    """Sort snapshots by the first score that any of them has, preferring one of ``names``.

    Without any score, their order stays.
    """
    keys = dict.fromkeys([key for folder in folders for key in folder.scores])
    score = min(map(score_of, keys), key=lambda score: score.name not in names, default=None)
    return folders if score is None else score.best_first(folders)


def score_of(key: str) -> Score:
    """Return the score that has this `Score.key`."""
    return Score(*key.split(" ", 1))
