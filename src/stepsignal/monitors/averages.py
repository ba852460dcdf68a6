"""The monitor that sums up each epoch and each evaluation."""

from __future__ import annotations

from typing import Any, Dict, List

import numpy as np

from stepsignal.core.monitor import Monitor
from stepsignal.monitors.columns import checked_names
from stepsignal.rows.rules import Weighted
from stepsignal.rows.window import Window
from stepsignal.support.errors import logger
from stepsignal.support.sums import array_of, narrowed, widened
from stepsignal.tracker import Tracker

#: For each name, the value so far and the total weight so far. For a mean, the value is a
#: weighted sum.
_Parts = Dict[str, List[Any]]
_EVALUATIONS = ("eval", "test")
_JOINS = {"max": np.maximum, "min": np.minimum, "last": lambda earlier, later: later}


class Averages(Monitor):
    """Reports ``epoch/<name>`` after each epoch, and ``eval/<name>`` after each evaluation.

    After a test, the name is ``test/<name>``. The values are combined by the tracker's ``reduce``,
    or else by their mean. Without names, it averages "loss".

    A name that is reported during the evaluation, as an adapter does, is left alone. In a group,
    every rank must enter the evaluation.
    """

    phases = ("train", *_EVALUATIONS)
    rolls_back = True
    priority = 100  # so that other callbacks find its reports in their on_epoch_end

    def __init__(self, *names: str) -> None:
        self.reads = checked_names(self, names or ["loss"])
        self._epoch = 0
        self._training: _Parts = {}
        self._evaluation: _Parts = {}
        #: The names that have been reported since the last evaluation began.
        self._reported: set[str] = set()
        #: The step of each name's latest report.
        self._reported_at: dict[str, int] = {}
        self._is_training = False
        #: The names that this monitor gave for the last evaluation. Each has None until its report
        #: arrives, then that report's step, and -1 after another report.
        self._given_at: dict[str, int | None] = {}
        #: The names that the user's loop reports too, and that this monitor therefore leaves out.
        self._left_to_loop: set[str] = set()

    def on_begin(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._is_training = True

    def on_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            self._is_training = False

    def on_epoch_begin(self, tracker: Tracker) -> None:
        if tracker.phase in _EVALUATIONS:
            self._evaluation, self._reported, self._given_at = {}, set(), {}

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "report":
            self._reported.update(window.names)
            self._reported_at.update(dict.fromkeys(window.names, int(window.steps[-1])))
            self._note_duplicates(window)
        elif window.phase in _EVALUATIONS:
            self._accumulate(tracker, window, self._evaluation)
        elif window.phase == "train":
            epoch = int(window.epochs[0])
            if epoch != self._epoch:  # the last one was cut short
                self._epoch, self._training = epoch, {}
            self._accumulate(tracker, window, self._training)

    def _note_duplicates(self, window: Window) -> None:
        """Notice a name that the loop reports at the same step as this monitor, and give it up."""
        for name in filter(self._given_at.__contains__, window.names):
            if self._given_at[name] == window.steps[0]:
                self._left_to_loop.add(name)
                logger.warning("%r is reported twice, so Averages now leaves it to the loop", name)
            self._given_at[name] = window.steps[0] if self._given_at[name] is None else -1

    def _accumulate(self, tracker: Tracker, window: Window, parts: _Parts) -> None:
        for name in filter(window.__contains__, self.reads):
            rule, values = tracker.rule_for(name), window[name]
            if values.dtype.kind in "US":
                raise TypeError(f"Averages needs numbers in {name!r}, got {values[-1]!r}")
            weights: Any = [1] * len(values)
            if isinstance(rule, Weighted):
                weights = [row.get(rule.name, 1) for row in window.rows() if name in row]
            addends = values.tolist() if values.ndim == 1 else list(map(widened, values))
            skipped = self.skipped_places(tracker, window, name)
            for index, (value, weight) in enumerate(zip(addends, weights)):
                if weight and index not in skipped:  # a batch without tokens has a NaN loss
                    parts[name] = _joined(rule, parts.get(name), [value * weight, weight])

    def on_epoch_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            parts = self._training if self._epoch == tracker.epoch - 1 else {}
            self._training = {}
            values = {f"epoch/{name}": _result(tracker, name, parts[name]) for name in parts}
            values = {n: values[n] for n in values if self._reported_at.get(n) != tracker.step}
        elif tracker.phase in _EVALUATIONS:
            parts = self._evaluation_of_all_ranks(tracker)
            # An adapter may learn that an evaluation is a test only when it reports it.
            names = (name for name in parts if f"test/{name}" not in self._reported)
            values = {f"{tracker.phase}/{n}": _result(tracker, n, parts[n]) for n in names}
            taken = self._reported | self._left_to_loop | self.promised_names(tracker)
            values = {name: values[name] for name in values if name not in taken}
            self._given_at = dict.fromkeys(values)
        else:
            return
        if values:
            # In a group only rank 0 gives the values. Otherwise a rule that matches the new name
            # would combine them a second time.
            tracker.report({} if self._is_training and tracker.group.rank else values)

    def _evaluation_of_all_ranks(self, tracker: Tracker) -> _Parts:
        """Return the evaluation's sums. During training, those of all ranks are combined."""
        if not self._is_training or tracker.group.size == 1:
            return self._evaluation

        def merge(of_ranks: list[_Parts]) -> _Parts:
            merged: _Parts = {}
            for parts in of_ranks:
                for name, part in parts.items():
                    merged[name] = _joined(tracker.rule_for(name), merged.get(name), part)
            return merged

        tracker.flush()  # its rows may be queued behind some that wait for the other ranks
        return tracker.group.exchange(self._evaluation, merge)  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self._epoch,
            "training": self._training,
            "left": sorted(self._left_to_loop),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._left_to_loop = state["epoch"], set(state["left"])
        self._training = {
            name: [array_of(value) if isinstance(value, list) else value, weight]
            for name, (value, weight) in state["training"].items()
            if name in self.reads
        }


def _joined(rule: Any, earlier: list[Any] | None, later: list[Any]) -> list[Any]:
    """Combine two pairs of a value and a weight by the rule."""
    if earlier is None:
        return later
    join: Any = _JOINS.get(rule)
    return [join(earlier[0], later[0]) if join else earlier[0] + later[0], earlier[1] + later[1]]


def _result(tracker: Tracker, name: str, part: list[Any]) -> Any:
    value, weight = part
    result = value if tracker.rule_for(name) in ("sum", *_JOINS) else value / weight
    return narrowed(result) if isinstance(result, np.ndarray) else result
