"""Snapshots that stay in order as they come and go, so that no save has to sort them."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from operator import itemgetter
from typing import Any, Iterable

from stepsignal.storage.snapshots.folder import Folder
from stepsignal.storage.snapshots.scores import Score


class Ranking:
    """By a score, the best come first. Of equal ones, or by None, the newest do."""

    def __init__(self, folders: Iterable[Folder] = ()) -> None:
        self.folders = {folder.path: folder for folder in folders}
        self._orders: dict[Score | None, list[tuple[Any, ...]]] = {}

    def add(self, folder: Folder) -> None:
        self.folders[folder.path] = folder
        for score, order in self._orders.items():
            insort(order, _entry(score, folder))

    def discard(self, path: str) -> None:
        folder = self.folders.pop(path, None)
        if folder is not None:
            for score, order in self._orders.items():
                del order[bisect_left(order, _entry(score, folder))]

    def first(self, score: Score | None, count: int | None = None) -> list[str]:
        return [*map(itemgetter(-1), self._order(score)[:count])]

    def count_ahead(self, position: tuple[int, int]) -> int:
        return bisect_left(self._order(None), (0, -position[0], -position[1]))

    def count_scored(self, score: Score) -> int:
        return bisect_left(self._order(score), (math.inf,))

    def _order(self, score: Score | None) -> list[tuple[Any, ...]]:
        if score not in self._orders:
            self._orders[score] = sorted(_entry(score, one) for one in self.folders.values())
        return self._orders[score]


def _entry(score: Score | None, folder: Folder) -> tuple[Any, ...]:
    step, epoch = folder.position
    return 0 if score is None else score.badness(score.of(folder)), -step, -epoch, folder.path
