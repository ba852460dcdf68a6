"""Finds the snapshot to load: the newest or the best one whose files are whole."""

from __future__ import annotations

import warnings
from typing import Any, Container

from stepsignal.storage.snapshots.folder import (
    ALONE,
    DamagedSnapshotError,
    Folder,
    Reader,
)
from stepsignal.storage.snapshots.request import Owner
from stepsignal.storage.snapshots.scores import best_first
from stepsignal.storage.snapshots.storage import Storage
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown


class Finder:
    """Searches a storage. If ``reader`` is a rank of a group, all ranks must search alike."""

    def __init__(self, storage: Storage, reader: Reader = ALONE) -> None:
        self._storage, self._template, self._reader = storage, storage.template, reader

    def newest(self) -> Folder | None:
        """Return the whole snapshot with the highest step, and warn of damaged ones."""
        folders, problems = self._storage.list()
        chosen = self._first_whole(folders, problems)
        self._warn_of_several_runs(folders, chosen, "has the highest step")
        return chosen

    def newest_before(self, owner: Owner, step: int) -> Folder | None:
        folders, problems = self._storage.list()
        earlier = [folder for folder in folders if owner.owns(folder) and folder.position[0] < step]
        return self._first_whole(earlier, problems)

    def best(self, owner: Owner, step: float, names: Container[Any]) -> Folder | None:
        """Return the whole snapshot with the best score, preferring this run's to others'.

        Of several scores, one in ``names`` counts. Without scores, return the newest snapshot up
        to ``step``.
        """
        folders, problems = self._storage.list()
        own = [folder for folder in folders if owner.owns(folder)]
        others = [folder for folder in folders if not owner.owns(folder)]
        own.sort(key=lambda folder: folder.position[0] > step)
        return self._first_whole([*best_first(own, names), *best_first(others, names)], problems)

    def best_of_any_run(self) -> Folder | None:
        folders, problems = self._storage.list()
        chosen = self._first_whole(best_first(folders, ()), problems)
        self._warn_of_several_runs(folders, chosen, "is taken")
        return chosen

    def find_damage(self, folder: Folder) -> str | None:
        """Fetch a snapshot, and return what any rank has found wrong with it."""
        damage = None
        try:
            self._storage.fetch(folder, self._reader)
        except DamagedSnapshotError as error:
            damage = str(error)
        return self._reader.agree(folder, damage)

    def _first_whole(self, folders: list[Folder], problems: list[str]) -> Folder | None:
        """Return the first snapshot whose checksums match. Raise if there are only damaged ones."""
        for folder in folders:
            damage = self.find_damage(folder)
            if damage is not None:
                problems.append(damage)
                continue
            for problem in problems:
                message = f"damaged snapshot: {problem}; using {shown(folder.path)}"
                warnings.warn(message, stacklevel=2)
            return folder
        self._reader.agree(None, None)
        if problems:
            raise DamagedSnapshotError(
                f"every snapshot of {self._template.text} is damaged: {'; '.join(problems)}. "
                "Move them away to go on without them"
            )
        return None

    def _warn_of_several_runs(self, folders: list[Folder], chosen: Folder | None, why: str) -> None:
        if chosen is None:
            return
        runs = {folder.run_id for folder in folders}
        if chosen.inherits:
            runs.discard(None)  # snapshots of release 0.1 have no id, and belong to the chosen run
        if len(runs) > 1:
            warnings.warn(
                f"{self._template.text} has snapshots of several runs, and {shown(chosen.path)} "
                f"{why}; move the others away, or give each run its own path",
                stacklevel=2,
            )

    def warn_of_near_misses(self) -> None:
        """Warn of snapshots that lie near the template's paths, since the path may be mistyped."""
        template = self._template
        inner = [template.fill(0, 0)] if template.is_fixed else []
        for folder in (*inner, template.folder):
            others = self._storage.names_in(folder)
            if others:
                message = "no snapshot matches %s, so training starts afresh; %s holds %s"
                logger.warning(message, template.text, shown(folder), others)
                return
