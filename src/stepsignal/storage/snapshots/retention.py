"""Plans which snapshots stay. These functions read no file, and change nothing."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from stepsignal.storage.snapshots.folder import Folder, newest_first
from stepsignal.storage.snapshots.request import Request
from stepsignal.storage.snapshots.scores import Score, score_of

#: Before pruning, the files of this many of the newest, and of the best by each score, are checked.
_MOST_CHECKED = 16


class Retention(NamedTuple):
    """The rules for which snapshots a `Snapshot` callback keeps."""

    keep: int | None
    top_counts: Mapping[Score, int]  # the ``top`` of each of its `Improved` triggers
    has_only_scores: bool  # all its triggers are `Improved`


class Pruning(NamedTuple):
    """The snapshots that may be deleted, provided that those in ``relied_on`` are whole."""

    surplus: list[Folder]
    relied_on: set[Folder]


def plan_pruning(rules: Retention, own: list[Folder], position: tuple[int, int]) -> Pruning:
    """Plan the pruning of a run's snapshots, which are given newest first, at a step and epoch."""
    if rules.keep is None:
        return Pruning([], set())
    if rules.has_only_scores:
        rankings = [score.best_first(own)[: rules.keep] for score in rules.top_counts]
    else:
        # Snapshots ahead of the position are from before a resume. Counting them against ``keep``
        # would remove what was just saved.
        ahead = sum(folder.position > position for folder in own)
        rankings = [own[: ahead + rules.keep]]
        for score, top in rules.top_counts.items():
            best = score.best_first(own)[:top]
            rankings.append([folder for folder in best if score.of(folder) is not None])
    kept = set().union(*rankings)
    surplus = [folder for folder in own if folder not in kept and _may_prune(rules, folder)]
    return Pruning(surplus, {folder for one in rankings for folder in one[:_MOST_CHECKED]})


def plan_early_pruning(rules: Retention, own: list[Folder], coming: Folder) -> Pruning:
    """Plan now the pruning that would follow the snapshot ``coming``, which lacks the space.

    It counts as one more even if it replaces another, since both need room for a while. And it may
    never be saved, so the best and the newest of the others stay in any case.
    """
    later = plan_pruning(rules, newest_first([coming, *own]), coming.position)
    least = plan_pruning(rules._replace(keep=1), own, coming.position)
    surplus = [folder for folder in later.surplus if folder in least.surplus]
    return Pruning(surplus, (later.relied_on | least.relied_on) - {coming})


def _may_prune(rules: Retention, folder: Folder) -> bool:
    """Return False for a snapshot that an earlier start, with other triggers, meant to keep."""
    watched = {score.key for score in rules.top_counts}
    if folder.is_kept_for_good or folder.scores.keys() - watched:
        return False
    return not rules.has_only_scores or bool(folder.scores) or folder.run_id is None


class Replacement(NamedTuple):
    """How a new snapshot takes a path that another one has."""

    #: The scores that the new snapshot records.
    scores: Mapping[str, float]
    #: What the old snapshot is, in words, if it must be moved away and not deleted.
    displaced: str | None = None
    #: Whether the old snapshot is the better one. If it is whole, the new one is then dropped.
    old_is_better: bool = False


def plan_replacement(request: Request, old: Folder | None, is_unchanged: bool) -> Replacement:
    """Plan what becomes of the snapshot ``old``, which lies at the request's path.

    ``is_unchanged`` says that the weights have not been replaced since it was saved or loaded.
    """
    scores = request.scores
    if old is None:
        return Replacement(scores)
    if not request.owner.owns(old):
        return Replacement(scores, "another run's snapshot")
    is_same_step = old.position[0] == request.position[0]
    has_better_scores = bool(scores) and all(_beats(old, key, scores[key]) for key in scores)
    if is_same_step and is_unchanged and not has_better_scores:
        return Replacement({**old.scores, **scores})  # the same weights, saved once more
    loses_score = is_same_step and bool(old.scores) and not scores
    displaced = "the snapshot of a best score" if old.scores.keys() - scores.keys() else None
    return Replacement(scores, displaced, old_is_better=has_better_scores or loses_score)


def _beats(folder: Folder, key: str, value: float) -> bool:
    score = score_of(key)
    return score.badness(score.of(folder)) < score.badness(value)
