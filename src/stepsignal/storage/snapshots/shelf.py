"""One live run's snapshots under one template: which may be replaced, and which must stay."""

from __future__ import annotations

import math
import os
import warnings
from functools import partial
from typing import Any, Callable, Container, Mapping, NamedTuple

from stepsignal.storage.snapshots.claim import Claim, taken
from stepsignal.storage.snapshots.folder import WAITING, Folder, current, newest_first
from stepsignal.storage.snapshots.ranking import Ranking
from stepsignal.storage.snapshots.scores import Score, first_score, score_of
from stepsignal.storage.snapshots.store import Store, read_or_none, set_aside
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown
from stepsignal.support.system import RefusedError

#: Of each ranking, so many of those that stay are looked for on the disk before any other goes.
_LOOKED_FOR = 16


class Holder(NamedTuple):
    """What one `Snapshot` callback wants kept."""

    key: str
    keep: int | None
    tops: Mapping[Score, int]  # of each of its `Improved` triggers
    has_only_scores: bool

    def kept_of(self, held: Ranking, position: tuple[int, int]) -> list[list[str]]:
        """The paths that stay by age, and by each score."""
        if self.keep is None:
            return [held.first(None)]
        if self.has_only_scores:
            return [held.first(score, self.keep) for score in self.tops]
        # Those ahead are from before a resume. Counting them would remove what was just saved.
        newest = held.first(None, held.count_ahead(position) + self.keep)
        tops = self.tops.items()
        return [newest, *(held.first(one, min(top, held.count_scored(one))) for one, top in tops)]


class Shelf:
    """The folder is read once. After that this run is the only writer, and remembers."""

    def __init__(self, store: Store, is_own: Callable[[Folder], bool]) -> None:
        self._store, self._is_own = store, is_own
        self._claim = Claim(store.template)
        try:
            store.prepare_to_write()
            found = store.readable()
        except BaseException:
            self._claim.release()
            raise
        identity = store.template.identity
        self._all = Ranking(one for one in found if one.manifest["template"] == identity)
        self._known_runs = {one.run_id for one in found}
        self._written: set[str] = set()
        self._warned: set[str] = set()
        self._refused: dict[str, Callable[[], None]] = {}  # by path: what is to be tried again
        self.holders: dict[str, Holder] = {}
        self._last_run: object = None
        self._sort()

    def _sort(self) -> None:
        """Anew, when the holders or the run's id have changed. A save adds only its own."""
        self._own, self._held = Ranking(), {key: Ranking() for key in self.holders}
        self._orphans: set[str] = set()  # which no present holder may remove
        for folder in filter(self._is_own, self._all.folders.values()):
            self._place(folder)

    def _place(self, folder: Folder) -> None:
        # A callback may have changed between starts. Its snapshots pass to the most sparing one.
        by_age = [one for one in self.holders.values() if not one.has_only_scores]
        heir = max(by_age, key=lambda one: one.keep or math.inf).key if by_age else None
        keys = set(folder.holders or self._held)
        for key in keys - self._held.keys():
            if heir is None or not folder.holders[key] or folder.scores:
                self._orphans.add(folder.path)
            else:
                keys.add(heir)
        for ranking in (self._own, *(self._held[key] for key in keys & self._held.keys())):
            ranking.add(folder)

    def _forget(self, path: str) -> None:
        self._orphans.discard(path)
        for ranking in (self._all, self._own, *self._held.values()):
            ranking.discard(path)

    def add_holder(self, holder: Holder) -> Holder:
        same = sum(key.split(" #")[0] == holder.key for key in self.holders)
        holder = holder._replace(key=f"{holder.key} #{same + 1}") if same else holder
        self.holders[holder.key] = holder
        self._sort()
        return holder

    def remove_holder(self, holder: Holder) -> None:
        del self.holders[holder.key]
        if self.holders:
            self._sort()
            return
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
        for path, folder in list(self._all.folders.items()):
            if self._is_own(folder) and first <= folder.position[0] <= last:
                self._forget(path)
                self._try(path, partial(_give_up, path))

    def newest_own(self) -> Folder | None:
        return next(iter(newest_first(filter(self._is_own, self._all.folders.values()))), None)

    def best(self, step: int, names: Container[Any]) -> Folder | None:
        """What `Store.best` would find by reading every manifest; None if only it can tell."""
        own = self._own
        if not (self.holders and own.folders) or own.count_ahead((step + 1, -1)):
            return None
        score = first_score(map(own.folders.__getitem__, own.first(None)), names)
        folder = read_or_none(own.first(score, 1)[0])
        return folder if folder is not None and self._is_own(folder) and folder.is_whole() else None

    def make_room(
        self, path: str, holder: Holder, scores: dict[str, float], step: int, is_resumed_here: bool
    ) -> dict[str, Any] | None:
        """Return the fields for `write`, or None if the snapshot that is at ``path`` must stay."""
        holders = {holder.key: holder.keep is not None or len(self.holders) == 1}
        fields: dict[str, Any] = {"holders": holders, "scores": scores}
        old = read_or_none(current(path))
        if old is None:
            return fields
        if not self._is_own(old):
            if old.run_id not in self._known_runs:  # on another machine, beyond the lock's reach
                raise taken(self._store.template)
            return {**fields, "displaces": "another run's snapshot"}
        is_same_step, is_better = old.position[0] == step, self._beats(old, scores)
        loses_score = bool(old.scores) and not scores
        others_scores = old.scores.keys() - {score.key for score in holder.tops}
        if is_same_step and (path in self._written or is_resumed_here) and not is_better:
            fields["scores"] = {**old.scores, **scores}  # the same weights, saved once more
        elif (is_better or (loses_score and is_same_step)) and old.is_whole():
            logger.warning("%s stays, because it has a better score", shown(path))
            return None
        elif others_scores:
            return {**fields, "displaces": "the snapshot of a best score"}
        return {**fields, "holders": {**old.holders, **holders}}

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
        try:
            folder = self._store.write(path, fill, before_renaming, **fields)
        except RefusedError as error:
            logger.warning("%s is not saved, and the next save tries again: %s", shown(path), error)
            return
        for replaced in (path, path + WAITING):
            self._forget(replaced)
        for saved in (folder.path, path + WAITING):
            self._refused.pop(saved, None)
        self._all.add(folder)
        run = folder.run_id, folder.inherits
        if run == self._last_run:
            self._place(folder)
        else:
            self._last_run = run
            self._known_runs.add(folder.run_id)  # a loaded state may give this tracker another id
            self._sort()
        self._written.add(path)

    def _say(self, message: str) -> None:
        if "displaced" in self._warned:
            logger.info("%s", message)
        else:
            self._warned.add("displaced")
            warnings.warn(f"{message}. Any others in the way move likewise", stacklevel=2)

    def prune(self, position: tuple[int, int]) -> None:
        if all(holder.keep is None for holder in self.holders.values()):
            return
        if "ahead" not in self._warned and self._all.count_ahead(position):
            self._warned.add("ahead")
            message = "%s is ahead of this run, and Resume would prefer it"
            logger.warning(message, shown(self._all.first(None, 1)[0]))
        while True:
            kept = [
                paths
                for key, holder in self.holders.items()
                for paths in holder.kept_of(self._held[key], position)
            ]
            spare = set(self._own.folders).difference(self._orphans, *kept)
            foremost = (path for paths in kept if spare for path in paths[:_LOOKED_FOR])
            gone = [path for path in foremost if not os.path.exists(path)]
            if not gone:
                break
            for path in gone:  # the user has taken it away, so another stays in its place
                self._forget(path)
        for path in spare:
            self._forget(path)
            self._try(path, partial(self._store.remove, path, if_=self._is_own))


def _give_up(path: str) -> None:
    if os.path.exists(path):
        target = shown(set_aside(path, path))
        logger.warning("%s is from after the spike, and is now %s", shown(path), target)
