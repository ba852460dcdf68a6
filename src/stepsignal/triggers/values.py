"""The triggers that read a value in train and report rows."""

from __future__ import annotations

import math
import operator
from itertools import repeat
from typing import Any, List, Optional, Sequence, Tuple

from stepsignal.core.protocols import Labelled, ScansColumn, WatchesName
from stepsignal.core.trigger import Trigger
from stepsignal.core.watched import WatchedName
from stepsignal.layers.protocols import WaitsForScore
from stepsignal.rows.window import Window
from stepsignal.support import checks
from stepsignal.support.words import direction_of
from stepsignal.tracker import Tracker

_REAL = frozenset({float, int, bool})

#: The best score of an `Improved`, and its ``top`` best ones.
Standing = Tuple[Optional[float], List[float]]


class OnValue(Trigger, Labelled, ScansColumn, WatchesName):
    """The base of the triggers that follow one name. A subclass writes `_firing_indices`."""

    def __init__(self, name: str) -> None:
        self._watched = WatchedName(name, type(self).__name__)
        self.name = name
        self._replayed_at: int | None = None

    def _firing_indices(self, values: Sequence[float]) -> list[int]:
        """Take in the next values, and return the indices of those that fire."""
        raise NotImplementedError

    def _filter_step_values(self, tracker: Tracker, values: Sequence[float]) -> Sequence[float]:
        """Return the values of training steps as `_firing_indices` is to see them."""
        return values

    def _note_row_without(self, tracker: Tracker, row: dict[str, Any]) -> None:
        self._watched.note_row_without(tracker, row)

    def scan(self, tracker: Tracker, window: Window) -> list[int] | None:
        if window.phase != "train":
            return None
        if self.name not in window:
            return []
        values, rows = window.table.columns[self.name]
        if not _REAL.issuperset(map(type, values)):
            return None
        return [
            rows[index] for index in self._firing_indices(self._filter_step_values(tracker, values))
        ]

    def after_row(self, tracker: Tracker, row: dict[str, Any]) -> bool:
        is_report = row["phase"] == "report"
        if self.name not in row:
            self._note_row_without(tracker, row)
            return False
        if self._replayed_at is not None and is_report:
            replayed, self._replayed_at = row["step"] == self._replayed_at, None
            if replayed:
                return False
        values = [self._watched.number_in(row, self)]
        return bool(
            self._firing_indices(values if is_report else self._filter_step_values(tracker, values))
        )

    def warn_if_absent(self, tracker: Tracker) -> None:
        self._watched.warn_if_absent(tracker)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A state of release 0.1 has the step of the last report. A resumed run may repeat that
        # report, which must not count twice.
        self._replayed_at = state.get("reported_at")


class _Threshold(OnValue):
    _crosses = staticmethod(operator.lt)

    def __init__(self, name: str, x: float) -> None:
        super().__init__(name)
        self.x = checks.finite_number("x", x)
        self._fired = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {self.x!r})"

    def _firing_indices(self, values: Sequence[float]) -> list[int]:
        if self._fired:
            return []
        crossed = list(map(self._crosses, values, repeat(self.x)))
        self._fired = True in crossed
        return [crossed.index(True)] if self._fired else []

    def state_dict(self) -> dict[str, Any]:
        return {"fired": self._fired}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._fired = state["fired"]

    def state_label(self) -> str:
        return repr(self)


class Below(_Threshold):
    """Fires once, at the first value of ``name`` below ``x``."""


class Above(_Threshold):
    """Fires once, at the first value of ``name`` above ``x``."""

    _crosses = staticmethod(operator.gt)


class _AgainstBest(OnValue, WaitsForScore):
    """The base of the triggers that compare each value with the best so far."""

    def __init__(self, name: str, *, mode: str | None = None, min_delta: float = 0) -> None:
        super().__init__(name)
        self.mode = direction_of(name, mode)
        self.min_delta = checks.non_negative_number("min_delta", min_delta)
        self.best: float | None = None
        self._misses = 0  # the values since the last new best
        self._has_seen_value = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, mode={self.mode!r})"

    @property
    def has_had_score(self) -> bool:
        return self._has_seen_value or self.best is not None

    def _note_row_without(self, tracker: Tracker, row: dict[str, Any]) -> None:
        """Do nothing, since the tracker itself notices a score that does not come."""

    def warn_if_absent(self, tracker: Tracker) -> None:
        """Do nothing, since the tracker itself notices a score that does not come."""

    def _new_bests(self, values: Sequence[float]) -> list[int]:
        """Take in the next values, and return the indices of those that are a new best."""
        is_better = operator.lt if self.mode == "min" else operator.gt
        best, delta, indices = self.best, self.min_delta, []
        for index, value in enumerate(values):
            is_gain = best is None or (is_better(value, best) and abs(value - best) > delta)
            if is_gain and math.isfinite(value):
                best = value
                indices.append(index)
        self.best, self._has_seen_value = best, True
        self._misses = len(values) - 1 - indices[-1] if indices else self._misses + len(values)
        return indices

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best, self._misses = state["best"], state["misses"]
        self._has_seen_value = self._misses > 0

    def state_label(self) -> str:
        return f"{type(self).__name__} {self.mode} {self.name}"


class Improved(_AgainstBest):
    """Fires at each finite value that beats the best so far by more than ``min_delta``.

    With ``top``, it fires at each value that is among the ``top`` best so far. The attribute
    ``best`` has the best value.

    ``mode`` says whether the "min" or the "max" is best. It may be left out for "min" if one of the
    name's words is loss, error, err, mae, mse, rmse, nll, perplexity, ppl, wer, cer or fid, and
    none is neg or negative.

    If training reports other numbers but never this name, it raises an error after its last save.
    So if the score comes only between two trainings, put one ``with tracker:`` around them all.
    """

    def __init__(
        self, name: str, *, mode: str | None = None, min_delta: float = 0, top: int = 1
    ) -> None:
        super().__init__(name, mode=mode, min_delta=min_delta)
        self.top = checks.whole_number("top", top, 1)
        self._top_values: list[float] = []  # best first
        self._at_last_save: Standing = (None, [])

    def _firing_indices(self, values: Sequence[float]) -> list[int]:
        new_bests = self._new_bests(values)
        if self.top == 1:
            return new_bests
        sign = 1 if self.mode == "min" else -1
        indices = []
        for index, value in enumerate(values):
            is_full = len(self._top_values) >= self.top
            gain = sign * (self._top_values[-1] - value) if is_full else math.inf
            if math.isfinite(value) and gain > self.min_delta:
                self._top_values = sorted([*self._top_values, value], reverse=sign < 0)[: self.top]
                indices.append(index)
        return indices

    @property
    def standing(self) -> Standing:
        return self.best, self._top_values

    def note_save(self, saved: Standing | None) -> None:
        """Note the `standing` at which a snapshot was saved, or None if the save has failed.

        After a failure that score is forgotten, so the next must beat only those that were saved.
        """
        if saved is None:
            self.best, self._top_values = self._at_last_save
        else:
            self._at_last_save = saved

    def score_in(self, row: dict[str, Any]) -> float | None:
        """Return the row's value if it is one of the best, and otherwise None."""
        value = self._watched.number_in(row, self) if self.name in row else math.nan
        return value if value in (self.best, *self._top_values) else None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "leaders": self._top_values} if self.top > 1 else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        leaders = state.get("leaders", [] if self.best is None else [self.best])
        self._top_values = leaders[: self.top] if self.top > 1 else []
        self._at_last_save = self.best, self._top_values


class Stalled(_AgainstBest):
    """Fires at each ``patience``-th value in a row that is not a new best.

    Misses count only after the step ``start_after``. The best is tracked from the start.
    ``mode`` is as for `Improved`.
    """

    def __init__(
        self,
        name: str,
        patience: int = 1,
        *,
        mode: str | None = None,
        min_delta: float = 0,
        start_after: int = 0,
    ) -> None:
        super().__init__(name, mode=mode, min_delta=min_delta)
        self.patience = checks.whole_number("patience", patience, 1)
        self.start_after = checks.whole_number("start_after", start_after, 0)

    def scan(self, tracker: Tracker, window: Window) -> list[int] | None:
        return super().scan(tracker, window) if window.table.steps[0] > self.start_after else None

    def after_row(self, tracker: Tracker, row: dict[str, Any]) -> bool:
        fires = super().after_row(tracker, row)
        if self.start_after and row["step"] <= self.start_after:
            fires, self._misses = False, 0
        return fires

    def __repr__(self) -> str:
        return f"Stalled({self.name!r}, {self.patience}, mode={self.mode!r})"

    def _firing_indices(self, values: Sequence[float]) -> list[int]:
        # `best` is the index of the latest new best. It is negative if that came before `values`.
        best, patience = -1 - self._misses, self.patience
        indices: list[int] = []
        for next_best in (*self._new_bests(values), len(values)):
            if next_best - best > patience:
                first = best + patience if best >= 0 else best % patience
                indices += range(first, next_best, patience)
            best = next_best
        return indices
