"""Decides which of a live run's snapshots may be replaced or pruned, and which must stay."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any, Callable, Container, Mapping, NamedTuple

from stepsignal.storage.local import RefusedError
from stepsignal.storage.snapshots.folder import WAITING, Folder, current, newest_first
from stepsignal.storage.snapshots.scores import Score, best_first, score_of
from stepsignal.storage.snapshots.store import Store, read_or_none, set_aside
from stepsignal.storage.snapshots.template_lock import TemplateLock, in_use_error
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown

#: Before pruning, the files of this many of the newest, and of the best by each score, are checked.
_MOST_CHECKED = 16


class Retention(NamedTuple):
    """The rules for which snapshots a `Snapshot` callback keeps."""

    keep: int | None
    top_counts: Mapping[Score, int]  # the ``top`` of each of its `Improved` triggers
    has_only_scores: bool  # all its triggers are `Improved`

    def may_prune(self, folder: Folder) -> bool:
        """Return False for a snapshot that an earlier start, with other triggers, meant to keep."""
        watched = {score.key for score in self.top_counts}
        if folder.is_kept_for_good or folder.scores.keys() - watched:
            return False
        return not self.has_only_scores or bool(folder.scores) or folder.run_id is None

    def select_kept(self, own: list[Folder], position: tuple[int, int]) -> list[list[Folder]]:
        """Return the snapshots that stay by age, and by each score. ``own`` is newest first."""
        assert self.keep is not None
        if self.has_only_scores:
            return [score.best_first(own)[: self.keep] for score in self.top_counts]
        # Snapshots ahead of the position are from before a resume. Counting them against
        # ``keep`` would remove what was just saved.
        ahead = sum(folder.position > position for folder in own)
        kept = [own[: ahead + self.keep]]
        for score, top in self.top_counts.items():
            best = score.best_first(own)[:top]
            kept.append([folder for folder in best if score.of(folder) is not None])
        return kept


class RetainedSnapshots:
    """Writes and prunes the snapshots of one template for a live run.

    It reads the folder once. Since it holds the lock, it then only has to remember its own changes.

    Args:
        is_own: Returns whether a snapshot belongs to this run.
        verified: The paths of the snapshots that are known to be whole. This keeps it current.
    """

    def __init__(
        self,
        store: Store,
        is_own: Callable[[Folder], bool],
        retention: Retention,
        verified: set[str],
    ) -> None:
        self._store, self._is_own, self._verified = store, is_own, verified
        self.retention = retention
        self._lock = TemplateLock(store.template)
        try:
            store.prepare_to_write()
            found = store.readable()
        except BaseException:
            self._lock.release()
            raise
        identity = store.template.identity
        self._folders = {
            folder.path: folder for folder in found if folder.manifest["template"] == identity
        }
        self._known_runs = {folder.run_id for folder in found}
        self._written: set[str] = set()  # the paths saved since the weights were last replaced
        self._warned: set[str] = set()
        self._refused: dict[str, Callable[[], None]] = {}  # the removals to retry, by path

    def _own_newest_first(self) -> list[Folder]:
        return newest_first(filter(self._is_own, self._folders.values()))

    def _forget(self, path: str) -> None:
        self._folders.pop(path, None)
        self._verified.discard(path)

    def close(self) -> None:
        try:
            self._retry_refused()
            self._store.place_waiting()
        finally:
            self._lock.release()

    def _attempt(self, path: str, action: Callable[[], None]) -> None:
        """Remove or move a snapshot by ``action``. If it is in use, retry at the next save."""
        try:
            action()
        except RefusedError as error:
            if path not in self._refused:
                logger.warning("%s cannot be taken away yet, and stays: %s", shown(path), error)
            self._refused[path] = action
        else:
            self._refused.pop(path, None)

    def _retry_refused(self) -> None:
        for path, action in list(self._refused.items()):
            self._attempt(path, action)

    def note_weights_replaced(self) -> None:
        """Note that the weights were replaced, so a save at this step repeats no earlier one."""
        self._written.clear()

    def discard_steps(self, first: int, last: int) -> None:
        """Rename this run's snapshots of steps ``first`` to ``last``, which a rollback discards."""
        for path, folder in list(self._folders.items()):
            if self._is_own(folder) and first <= folder.position[0] <= last:
                self._forget(path)
                self._attempt(path, partial(_set_aside_after_spike, path))

    def best(self, step: int, names: Container[Any]) -> Folder | None:
        """Return what `Store.best` would find, without reading every manifest.

        Return None if the answer needs that full search.
        """
        own = self._own_newest_first()
        if not own or own[0].position[0] > step:
            return None
        folder = read_or_none(best_first(own, names)[0].path)
        return folder if folder is not None and self._is_own(folder) and folder.is_whole() else None

    def plan_save(
        self, path: str, scores: dict[str, float], step: int, is_resumed_here: bool
    ) -> dict[str, Any] | None:
        """Decide whether a new snapshot may take ``path``.

        Return the fields for `write`, or None if the snapshot that is there must stay.
        """
        old = read_or_none(current(path))
        if old is None:
            return {"scores": scores}
        if not self._is_own(old):
            if old.run_id not in self._known_runs:  # its run is on another machine, beyond the lock
                raise in_use_error(self._store.template)
            return {"scores": scores, "displaces": "another run's snapshot"}
        is_same_step = old.position[0] == step
        old_is_better = self._has_better_scores(old, scores)
        if is_same_step and (path in self._written or is_resumed_here) and not old_is_better:
            return {"scores": {**old.scores, **scores}}  # the same weights, saved once more
        loses_score = bool(old.scores) and not scores
        if (old_is_better or (loses_score and is_same_step)) and old.is_whole():
            logger.warning("%s stays, because it has a better score", shown(path))
            return None
        if old.scores.keys() - scores.keys():
            return {"scores": scores, "displaces": "the snapshot of a best score"}
        return {"scores": scores}

    @staticmethod
    def _has_better_scores(old: Folder, scores: Mapping[str, float]) -> bool:
        pairs = [(score_of(key), value) for key, value in scores.items()]
        return bool(pairs) and all(
            score.badness(score.of(old)) < score.badness(value) for score, value in pairs
        )

    def write(self, path: str, fill: Callable[[str], object], **fields: Any) -> None:
        """Save a snapshot at ``path``. ``fields`` are the manifest's and those of `plan_save`."""
        displaces = fields.pop("displaces", None)

        def before_renaming() -> None:
            if displaces is not None:
                target = set_aside(current(path), path)
                self._report_displaced(f"{shown(path)} held {displaces}; it is now {shown(target)}")

        self._retry_refused()
        folder = self._store.write(path, fill, before_renaming, **fields)
        for replaced in (path, path + WAITING):
            self._forget(replaced)
        for saved in (folder.path, path + WAITING):
            self._refused.pop(saved, None)
        self._folders[folder.path] = folder
        self._known_runs.add(folder.run_id)  # a loaded state may give this tracker another id
        self._written.add(path)
        self._verified.add(folder.path)

    def _report_displaced(self, message: str) -> None:
        """Warn of the first snapshot that is moved out of the way, and only log later ones."""
        if "displaced" in self._warned:
            logger.info("%s", message)
        else:
            self._warned.add("displaced")
            warnings.warn(f"{message}. Any others in the way move likewise", stacklevel=2)

    def prune(self, position: tuple[int, int]) -> None:
        """Remove the snapshots that the retention rules do not keep at this step and epoch."""
        if self.retention.keep is None:
            return
        self._warn_if_behind(position)
        while True:
            own = self._own_newest_first()
            rankings = self.retention.select_kept(own, position)
            kept = set().union(*rankings)
            surplus = [
                folder for folder in own if folder not in kept and self.retention.may_prune(folder)
            ]
            if not surplus:
                return
            checked = {folder for ranking in rankings for folder in ranking[:_MOST_CHECKED]}
            lost = [folder for folder in checked if not self._is_whole(folder)]
            if not lost:
                break
            for folder in lost:  # it is damaged or missing, so another stays in its place
                self._forget(folder.path)
        for folder in surplus:
            self._forget(folder.path)
            remove = partial(self._store.remove, folder.path, only_if=self._is_own)
            self._attempt(folder.path, remove)

    def _warn_if_behind(self, position: tuple[int, int]) -> None:
        ahead = [folder for folder in self._folders.values() if folder.position > position]
        if ahead and "ahead" not in self._warned:
            self._warned.add("ahead")
            message = "%s is ahead of this run, and Resume would prefer it; move it away"
            logger.warning(message, shown(newest_first(ahead)[0].path))

    def _is_whole(self, folder: Folder) -> bool:
        """Check a snapshot's files: their checksums once, and after that only their sizes."""
        if not (folder.sizes_match() and (folder.path in self._verified or folder.is_whole())):
            return False
        self._verified.add(folder.path)
        return True


def _set_aside_after_spike(path: str) -> None:
    if os.path.exists(path):
        target = shown(set_aside(path, path))
        logger.warning("%s may hold the weights of the spike, and is now %s", shown(path), target)
