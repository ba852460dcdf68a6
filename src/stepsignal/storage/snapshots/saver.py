"""Carries out a live run's requests on a `Storage`: it commits each snapshot, and then prunes."""

from __future__ import annotations

import json
import os
from functools import partial
from pathlib import Path
from typing import Any, Callable, Container, Sequence

from stepsignal.storage.snapshots.folder import (
    VERSION,
    DamagedSnapshotError,
    Fingerprints,
    Folder,
    newest_first,
    seal,
)
from stepsignal.storage.snapshots.request import Owner, Request
from stepsignal.storage.snapshots.retention import (
    Pruning,
    Replacement,
    Retention,
    plan_early_pruning,
    plan_pruning,
    plan_replacement,
)
from stepsignal.storage.snapshots.scores import best_first
from stepsignal.storage.snapshots.space import free_bytes
from stepsignal.storage.snapshots.storage import Storage
from stepsignal.storage.snapshots.template_lock import in_use_error
from stepsignal.storage.snapshots.worker import warn
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown

#: A save must find this many times the last one's size free, so that the run file has room too.
_ROOM_FACTOR = 1.1


class Saver:
    """The only writer of one template's snapshots, from its construction until `close`.

    It lists them once, and then only has to remember its own changes. The worker and the training
    thread never use it at the same time.

    Args:
        verified: The paths of the snapshots that are known to be whole. This keeps it current.
    """

    def __init__(self, storage: Storage, retention: Retention, verified: set[str]) -> None:
        self.storage, self._retention, self._verified = storage, retention, verified
        storage.open()
        try:
            found = storage.list().folders
        except BaseException:
            storage.close()
            raise
        identity = storage.template.identity
        self._folders = {
            folder.path: folder for folder in found if folder.manifest["template"] == identity
        }
        self._known_runs = {folder.run_id for folder in found}
        self._written: set[str] = set()  # the paths saved since the weights were last replaced
        self._warned: set[str] = set()
        #: The bytes of the newest snapshot that an earlier start has saved, if there is one.
        self.earlier_size = found[0].size if found else None
        self._was_short_of_room = False

    def close(self) -> None:
        self.storage.close()

    def seal(
        self, request: Request, staging: str, parts: Sequence[Fingerprints], **fields: Any
    ) -> Replacement | None:
        """Add the ranks' own files and the manifest to the model's files in the folder ``staging``.

        ``parts`` has, for each rank, the files that it has synced and checksummed already. Return
        the plan for `commit`, or None if the snapshot is dropped because its path has a better one.
        """
        path, storage = request.path, self.storage
        old = storage.find(path)
        is_unchanged = path in self._written or request.is_as_resumed
        plan = plan_replacement(request, old, is_unchanged)
        if old is not None:
            if not (request.owner.owns(old) or old.run_id in self._known_runs):
                raise in_use_error(storage.template)  # it is on another machine, past the lock
            if plan.old_is_better and storage.is_whole(old, was_whole=False):
                logger.warning("%s stays, because it has a better score", shown(path))
                return None
        if not (any(parts) or any(files for _, _, files in os.walk(staging))):
            raise RuntimeError(
                f"Controls.save wrote nothing in {staging}; write to the path it is given"
            )
        for name, content in request.rank_files.items():
            Path(staging, name).write_bytes(content)
        fields.update(json.loads(request.fields), scores=dict(plan.scores))
        seal(staging, parts, template=storage.template.identity, **fields)
        return plan

    def commit(self, request: Request, plan: Replacement) -> Folder:
        """Make the sealed folder the snapshot at its path, and prune older ones."""
        path, storage = request.path, self.storage
        old = storage.find(path)
        on_displaced = partial(self._report_displaced, f"{shown(path)} held {plan.displaced}")
        folder = storage.commit(
            path, request.prerequisites, on_displaced if plan.displaced else None
        )
        for replaced in (path, path if old is None else old.path):
            self._forget(replaced)
        self._folders[folder.path] = folder
        self._known_runs.add(folder.run_id)  # a loaded state may give this tracker another id
        self._written.add(path)
        self._verified.add(folder.path)
        if request.may_prune and self._retention.keep is not None:
            self._warn_if_behind(request.position)
            self._prune(request, lambda own: plan_pruning(self._retention, own, request.position))
        return folder

    def _report_displaced(self, what: str, target: str) -> None:
        """Warn of the first snapshot that is moved out of the way, and only log later ones."""
        message = f"{what}; it is now {shown(target)}"
        if "displaced" in self._warned:
            logger.info("%s", message)
        else:
            self._warned.add("displaced")
            warn(f"{message}. Any others in the way move likewise")

    def _prune(self, request: Request, plan_for: Callable[[list[Folder]], Pruning]) -> list[Folder]:
        """Delete what a plan for the run's own snapshots can do without, and return it."""
        while True:
            plan = plan_for(self._own(request.owner))
            if not plan.surplus:
                return []
            lost = [folder for folder in plan.relied_on if not self._is_whole(folder)]
            if not lost:
                break
            for folder in lost:  # it is damaged or missing, so another stays in its place
                self._forget(folder.path)
        for folder in plan.surplus:
            self._forget(folder.path)
            self.storage.delete(folder)
        return plan.surplus

    def _warn_if_behind(self, position: tuple[int, int]) -> None:
        ahead = [folder for folder in self._folders.values() if folder.position > position]
        if ahead and "ahead" not in self._warned:
            self._warned.add("ahead")
            message = "%s is ahead of this run, and Resume would prefer it; move it away"
            logger.warning(message, shown(newest_first(ahead)[0].path))

    def _is_whole(self, folder: Folder) -> bool:
        """Check a snapshot's files: thoroughly once, and after that only quickly."""
        is_whole = self.storage.is_whole(folder, was_whole=folder.path in self._verified)
        if is_whole:
            self._verified.add(folder.path)
        return is_whole

    def _own(self, owner: Owner) -> list[Folder]:
        """Return the run's own snapshots, newest first."""
        return newest_first(filter(owner.owns, self._folders.values()))

    def _forget(self, path: str) -> None:
        self._folders.pop(path, None)
        self._verified.discard(path)

    # For a full disk

    def lacks_room(self, staging: str, last_size: int | None) -> bool:
        """Return whether the next snapshot is likely not to fit."""
        return self._was_short_of_room or free_bytes(staging) < (last_size or 0) * _ROOM_FACTOR

    def make_room(self, request: Request, is_own: bool = True) -> bool:
        """Free space for a request, which may be another saver's. Return whether any was freed."""
        return self.storage.make_room(partial(self._prune_early, request, is_own))

    def _prune_early(self, request: Request, is_own: bool) -> bool:
        """Delete the snapshots that the next save at this template would prune."""
        if not request.may_prune:
            return False
        scores = dict(request.scores) if is_own else {}
        manifest = {"version": VERSION, "template": "", "files": {}, "scores": scores}
        coming = Folder("", json.dumps({**json.loads(request.fields), **manifest}).encode())
        pruned = self._prune(request, lambda own: plan_early_pruning(self._retention, own, coming))
        if pruned and is_own:
            self._was_short_of_room = True  # a quota does not show in the free space
        if pruned and "room" not in self._warned:
            self._warned.add("room")
            message = "the disk is short of space, so %s is pruned before the next one is saved"
            logger.warning(message, shown(pruned[0].path))
        return bool(pruned)

    # For `Rollback` and `RestoreWeights`

    def note_weights_replaced(self) -> None:
        """Note that the weights were replaced, so a save at this step repeats no earlier one."""
        self._written.clear()

    def discard_steps(self, owner: Owner, first: int, last: int) -> None:
        """Set aside the run's snapshots of steps ``first`` to ``last``, which a rollback undoes."""
        for folder in self._own(owner):
            if first <= folder.position[0] <= last:
                self._forget(folder.path)
                self.storage.set_aside(folder, partial(_log_spike, folder.path))

    def best(self, owner: Owner, step: int, names: Container[Any]) -> Folder | None:
        """Return what `Finder.best` would find, without reading every manifest.

        Return None if the answer needs that full search.
        """
        own = self._own(owner)
        if not own or own[0].position[0] > step:
            return None
        folder = self.storage.find(best_first(own, names)[0].path)
        if folder is None or not owner.owns(folder):
            return None
        try:
            self.storage.fetch(folder)
        except DamagedSnapshotError:
            return None
        return folder


def _log_spike(path: str, target: str) -> None:
    message = "%s may hold the weights of the spike, and is now %s"
    logger.warning(message, shown(path), shown(target))
