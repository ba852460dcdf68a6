"""Chooses the score by which runs are ranked, if the user has named none."""

from __future__ import annotations

from collections import Counter
from typing import Iterable

from stepsignal.plotting.run import Options, Run
from stepsignal.support.words import is_lower_better, words_of

_VALIDATION_WORDS = ("eval", "val", "valid", "validation", "dev")
_TRAINING_WORDS = ("train", "epoch")  # `Averages` reports the training loss as epoch/loss


class Ranking:
    """Learns from each run which scores there are."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._counts: Counter[str] = Counter()  # of the runs that have each score
        self._reported: set[str] = set()

    def add(self, run: Run) -> dict[str, float]:
        """Return the run's best value of each possible score, negated if higher is better."""
        by, mode = self._options.by, self._options.mode
        losses = (one for one in run.series if is_lower_better(one) and "test" not in words_of(one))
        bests = {name: run.best(name, mode) for name in (losses if by is None else [by])}
        sign = -1 if mode == "max" else 1
        scores = {name: sign * best[0] for name, best in bests.items() if best is not None}
        self._counts.update(scores.keys())
        self._reported.update(name for name in scores if "train" not in run.series[name])
        return scores

    @property
    def score(self) -> str | None:
        """The preferred score, of those that at least half as many runs have as the commonest."""
        most = max(self._counts.values(), default=0)
        common = (name for name, count in self._counts.items() if 2 * count >= most)
        return min(common, key=self._preference, default=None)

    def _preference(self, name: str) -> tuple[bool, bool, bool, int, str]:
        """Sort a validation's score first, then other reports, and of those the plainest loss."""
        words = words_of(name)
        is_reported = name in self._reported and not _has_any(words, _TRAINING_WORDS)
        is_validation = _has_any(words, _VALIDATION_WORDS)
        return not is_validation, not is_reported, words[-1] != "loss", len(words), name


def _has_any(words: list[str], wanted: Iterable[str]) -> bool:
    return not set(words).isdisjoint(wanted)
