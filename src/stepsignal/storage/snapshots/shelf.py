"""One live run's snapshots under one template: which may be replaced, and which must stay."""

from __future__ import annotations

import math
import os
import warnings
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from stepsignal.storage.snapshots.claim import Claim, taken
from stepsignal.storage.snapshots.folder import Folder, newest_first
from stepsignal.storage.snapshots.scores import Score, score_of
from stepsignal.storage.snapshots.store import Store, read_or_none, set_aside
from stepsignal.support.errors import logger
from stepsignal.support.paths import shown


class Holder(NamedTuple):
    """What one `Snapshot` callback wants kept."""

    key: str
    keep: int | None
    tops: Mapping[Score, int]  # of each of its `Improved` triggers
    has_only_scores: bool

    def kept_of(self, folders: Sequence[Folder], position: tuple[int, int]) -> list[Folder]:
        """``folders`` are newest first."""
        if self.keep is None:
            return list(folders)
        kept: list[Folder] = []
        if not self.has_only_scores:
            # Those ahead are from before a resume. Counting them would remove what was just saved.
            ahead = [one for one in folders if one.position > position]
            kept += folders[: len(ahead) + self.keep]
        for score, top in self.tops.items():
            ranked = score.best_first(folders)
            scored = [one for one in ranked[:top] if score.of(one) is not None]
            kept += ranked[: self.keep] if self.has_only_scores else scored
        return kept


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
        self._folders = {one.path: one for one in found if one.manifest["template"] == identity}
        self._earlier_runs = {one.run_id for one in found}
        self._written: set[str] = set()
        self._warned: set[str] = set()
        self.holders: dict[str, Holder] = {}

    def add_holder(self, holder: Holder) -> Holder:
        same = sum(key.split(" #")[0] == holder.key for key in self.holders)
        holder = holder._replace(key=f"{holder.key} #{same + 1}") if same else holder
        self.holders[holder.key] = holder
        return holder

    def remove_holder(self, holder: Holder) -> None:
        del self.holders[holder.key]
        if not self.holders:
            self._claim.release()

    def note_other_weights(self) -> None:
        """What is saved at this step from now on is not what has been saved at it."""
        self._written.clear()

    def set_aside_from(self, first: int, last: int) -> None:
        """This run's snapshots of those steps are of a model that has been given up."""
        for path, folder in list(self._folders.items()):
            if self._is_own(folder) and first <= folder.position[0] <= last:
                del self._folders[path]
                if os.path.exists(path):
                    target = shown(set_aside(path, path))
                    logger.warning("%s is from after the spike, and is now %s", shown(path), target)

    def newest_own(self) -> Folder | None:
        return next(iter(newest_first(filter(self._is_own, self._folders.values()))), None)

    def make_room(
        self, path: str, holder: Holder, scores: dict[str, float], step: int, is_resumed_here: bool
    ) -> dict[str, Any] | None:
        """Return the fields for `write`, or None if the snapshot that is at ``path`` must stay."""
        holders = {holder.key: holder.keep is not None or len(self.holders) == 1}
        fields: dict[str, Any] = {"holders": holders, "scores": scores}
        old = read_or_none(path)
        if old is None:
            return fields
        if not self._is_own(old):
            if old.run_id not in self._earlier_runs:  # on another machine, beyond the lock's reach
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
                self._say(
                    f"{shown(path)} held {displaces}; it is now {shown(set_aside(path, path))}"
                )

        self._folders[path] = self._store.write(path, fill, before_renaming, **fields)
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
        folders = newest_first(self._folders.values())
        if folders[0].position > position and "ahead" not in self._warned:
            self._warned.add("ahead")
            message = "%s is ahead of this run, and Resume would prefer it"
            logger.warning(message, shown(folders[0].path))
        own = [one for one in folders if self._is_own(one)]
        kept = self._kept(own, position)
        if len(kept) == len(own):
            return
        gone = [path for path in kept if not os.path.exists(path)]
        for path in gone:  # the user has taken it away, so another stays in its place
            del self._folders[path]
        if gone:
            return self.prune(position)
        for one in own:
            if one.path not in kept:
                del self._folders[one.path]
                self._store.remove(one.path, if_=self._is_own)

    def _kept(self, own: list[Folder], position: tuple[int, int]) -> set[str]:
        # A callback may have changed between starts. Its snapshots pass to the most sparing one.
        by_age = [one for one in self.holders.values() if not one.has_only_scores]
        heir = max(by_age, key=lambda one: one.keep or math.inf).key if by_age else None
        held: dict[str, list[Folder]] = {key: [] for key in self.holders}
        kept = set()
        for folder in own:
            keys = set(folder.holders or held)
            for key in keys - held.keys():
                if heir is None or not folder.holders[key] or folder.scores:
                    kept.add(folder.path)
                else:
                    keys.add(heir)
            for key in keys & held.keys():
                held[key].append(folder)
        for key, holder in self.holders.items():
            kept.update(one.path for one in holder.kept_of(held[key], position))
        return kept
