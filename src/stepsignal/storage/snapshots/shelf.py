"""One live run's snapshots under one template: which may be replaced, and which must stay."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any, Callable, Container, Mapping, NamedTuple

from stepsignal.storage.local import RefusedError
from stepsignal.storage.snapshots.claim import Claim, taken
from stepsignal.storage.snapshots.folder import WAITING, Folder, current, newest_first
from stepsignal.storage.snapshots.scores import Score, best_first, score_of
from stepsignal.storage.snapshots.store import Store, read_or_none, set_aside
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown

#: Of each ranking, so many of those that stay are checked on the disk before any other goes.
_LOOKED_FOR = 16


class Retention(NamedTuple):
    """What a `Snapshot` callback wants kept."""

    keep: int | None
    tops: Mapping[Score, int]  # of each of its `Improved` triggers
    has_only_scores: bool

    def may_prune(self, folder: Folder) -> bool:
        """False for a snapshot that an earlier start, with other triggers, meant to keep."""
        if folder.is_kept_for_good or folder.scores.keys() - {score.key for score in self.tops}:
            return False
        return not self.has_only_scores or bool(folder.scores) or folder.run_id is None

    def kept_of(self, own: list[Folder], position: tuple[int, int]) -> list[list[Folder]]:
        """Return the snapshots that stay by age, and by each score. ``own`` is newest first."""
        assert self.keep is not None
        if self.has_only_scores:
            return [score.best_first(own)[: self.keep] for score in self.tops]
        # Those ahead are from before a resume. Counting them would remove what was just saved.
        ahead = sum(folder.position > position for folder in own)
        kept = [own[: ahead + self.keep]]
        for score, top in self.tops.items():
            best = score.best_first(own)[:top]
            kept.append([folder for folder in best if score.of(folder) is not None])
        return kept


class Shelf:
    """The folder is read once. After that this run is the only writer, and remembers.

    Args:
        verified: The paths of the snapshots that are known to be whole. It adds to them.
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
        self._claim = Claim(store.template)
        try:
            store.prepare_to_write()
            found = store.readable()
        except BaseException:
            self._claim.release()
            raise
        identity = store.template.identity
        self._folders = {one.path: one for one in found if one.manifest["template"] == identity}
        self._known_runs = {one.run_id for one in found}
        self._written: set[str] = set()
        self._warned: set[str] = set()
        self._refused: dict[str, Callable[[], None]] = {}  # by path: what is to be tried again

    def _own_newest_first(self) -> list[Folder]:
        return newest_first(filter(self._is_own, self._folders.values()))

    def _forget(self, path: str) -> None:
        self._folders.pop(path, None)
        self._verified.discard(path)

    def close(self) -> None:
        try:
            self._try_again()
            self._store.place_waiting()
        finally:
            self._claim.release()

    def _try(self, path: str, action: Callable[[], None]) -> None:
        try:
            action()
        except RefusedError as error:
            if path not in self._refused:
                logger.warning("%s cannot be taken away yet, and stays: %s", shown(path), error)
            self._refused[path] = action
        else:
            self._refused.pop(path, None)

    def _try_again(self) -> None:
        for path, action in list(self._refused.items()):
            self._try(path, action)

    def note_other_weights(self) -> None:
        """What is saved at this step from now on is not what has been saved at it."""
        self._written.clear()

    def set_aside_from(self, first: int, last: int) -> None:
        """This run's snapshots of those steps are of a model that has been given up."""
        for path, folder in list(self._folders.items()):
            if self._is_own(folder) and first <= folder.position[0] <= last:
                self._forget(path)
                self._try(path, partial(_give_up, path))

    def best(self, step: int, names: Container[Any]) -> Folder | None:
        """What `Store.best` would find by reading every manifest; None if only it can tell."""
        own = self._own_newest_first()
        if not own or own[0].position[0] > step:
            return None
        folder = read_or_none(best_first(own, names)[0].path)
        return folder if folder is not None and self._is_own(folder) and folder.is_whole() else None

    def make_room(
        self, path: str, scores: dict[str, float], step: int, is_resumed_here: bool
    ) -> dict[str, Any] | None:
        """Return the fields for `write`, or None if the snapshot that is at ``path`` must stay."""
        old = read_or_none(current(path))
        if old is None:
            return {"scores": scores}
        if not self._is_own(old):
            if old.run_id not in self._known_runs:  # on another machine, beyond the lock's reach
                raise taken(self._store.template)
            return {"scores": scores, "displaces": "another run's snapshot"}
        is_same_step, is_better = old.position[0] == step, self._beats(old, scores)
        if is_same_step and (path in self._written or is_resumed_here) and not is_better:
            return {"scores": {**old.scores, **scores}}  # the same weights, saved once more
        loses_score = bool(old.scores) and not scores
        if (is_better or (loses_score and is_same_step)) and old.is_whole():
            logger.warning("%s stays, because it has a better score", shown(path))
            return None
        if old.scores.keys() - scores.keys():
            return {"scores": scores, "displaces": "the snapshot of a best score"}
        return {"scores": scores}

    @staticmethod
    def _beats(old: Folder, scores: Mapping[str, float]) -> bool:
        pairs = [(score_of(key), value) for key, value in scores.items()]
        return bool(pairs) and all(
            score.badness(score.of(old)) < score.badness(value) for score, value in pairs
        )

    def write(self, path: str, fill: Callable[[str], object], **fields: Any) -> None:
        displaces = fields.pop("displaces", None)

        def before_renaming() -> None:
            if displaces is not None:
                target = set_aside(current(path), path)
                self._say(f"{shown(path)} held {displaces}; it is now {shown(target)}")

        self._try_again()
        folder = self._store.write(path, fill, before_renaming, **fields)
        for replaced in (path, path + WAITING):
            self._forget(replaced)
        for saved in (folder.path, path + WAITING):
            self._refused.pop(saved, None)
        self._folders[folder.path] = folder
        self._known_runs.add(folder.run_id)  # a loaded state may give this tracker another id
        self._written.add(path)
        self._verified.add(folder.path)

    def _say(self, message: str) -> None:
        if "displaced" in self._warned:
            logger.info("%s", message)
        else:
            self._warned.add("displaced")
            warnings.warn(f"{message}. Any others in the way move likewise", stacklevel=2)

    def prune(self, position: tuple[int, int]) -> None:
        if self.retention.keep is None:
            return
        self._warn_if_behind(position)
        while True:
            own = self._own_newest_first()
            rankings = self.retention.kept_of(own, position)
            kept = set().union(*rankings)
            spare = [one for one in own if one not in kept and self.retention.may_prune(one)]
            if not spare:
                return
            foremost = {folder for ranking in rankings for folder in ranking[:_LOOKED_FOR]}
            lost = [folder for folder in foremost if not self._is_whole(folder)]
            if not lost:
                break
            for folder in lost:  # it is damaged or taken away, so another stays in its place
                self._forget(folder.path)
        for folder in spare:
            self._forget(folder.path)
            self._try(folder.path, partial(self._store.remove, folder.path, if_=self._is_own))

    def _warn_if_behind(self, position: tuple[int, int]) -> None:
        ahead = [folder for folder in self._folders.values() if folder.position > position]
        if ahead and "ahead" not in self._warned:
            self._warned.add("ahead")
            message = "%s is ahead of this run, and Resume would prefer it; move it away"
            logger.warning(message, shown(newest_first(ahead)[0].path))

    def _is_whole(self, folder: Folder) -> bool:
        """Compare its checksums once, and after that only the sizes of its files."""
        if not (folder.has_its_files() and (folder.path in self._verified or folder.is_whole())):
            return False
        self._verified.add(folder.path)
        return True


def _give_up(path: str) -> None:
    if os.path.exists(path):
        target = shown(set_aside(path, path))
        logger.warning("%s may hold the weights of the spike, and is now %s", shown(path), target)
