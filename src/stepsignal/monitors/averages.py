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

#: By name: the value so far, as a weighted sum if it is a mean; and the weight so far.
_Parts = Dict[str, List[Any]]
_EVALUATIONS = ("eval", "test")
_JOINS = {"max": np.maximum, "min": np.minimum, "last": lambda earlier, later: later}


class Averages(Monitor):
    """Reports ``epoch/<name>`` after each epoch, and ``eval/<name>`` after each evaluation.

    After a test, the name is ``test/<name>``.
    The values combine by the tracker's ``reduce``, or else by their mean. The default is "loss".
    """

    phases = ("train", *_EVALUATIONS)
    rolls_back = True
    priority = 100  # so that other callbacks find its reports in their on_epoch_end

    def __init__(self, *names: str) -> None:
        self.reads = checked_names(self, names or ["loss"])
        self._epoch = 0
        self._training: _Parts = {}
        self._evaluation: _Parts = {}
        self._reported: set[str] = set()
        self._reported_at: dict[str, int] = {}
        self._is_training = False
        #: The last evaluation's names, each with the step at which its own report has arrived.
        self._own: dict[str, int | None] = {}
        self._left_to_loop: set[str] = set()

    def on_begin(self, tracker: Tracker) -> None:
        self._is_training |= tracker.phase == "train"

    def on_end(self, tracker: Tracker) -> None:
        self._is_training &= tracker.phase != "train"

    def on_epoch_begin(self, tracker: Tracker) -> None:
        if tracker.phase in _EVALUATIONS:
            self._evaluation, self._reported, self._own = {}, set(), {}

    def on_window(self, tracker: Tracker, window: Window) -> None:
        if window.phase == "report":
            self._reported.update(window.names)
            self._reported_at.update(dict.fromkeys(window.names, int(window.steps[-1])))
            self._note_doubles(window)
        elif window.phase in _EVALUATIONS:
            self._take(tracker, window, self._evaluation)
        elif window.phase == "train":
            epoch = int(window.epochs[0])
            if epoch != self._epoch:  # the last one was cut short
                self._epoch, self._training = epoch, {}
            self._take(tracker, window, self._training)

    def _note_doubles(self, window: Window) -> None:
        for name in filter(self._own.__contains__, window.names):
            if self._own[name] == window.steps[0]:
                self._left_to_loop.add(name)
                logger.warning("%r is reported twice, so Averages now leaves it to the loop", name)
            self._own[name] = window.steps[0] if self._own[name] is None else -1

    def _take(self, tracker: Tracker, window: Window, parts: _Parts) -> None:
        for name in filter(window.__contains__, self.reads):
            rule, values = tracker.rule_for(name), window[name]
            if values.dtype.kind in "US":
                raise TypeError(f"Averages needs numbers in {name!r}, got {values[-1]!r}")
            weights: Any = [1] * len(values)
            if isinstance(rule, Weighted):
                weights = [row.get(rule.name, 1) for row in window.rows() if name in row]
            terms = values.tolist() if values.ndim == 1 else list(map(widened, values))
            skipped = self.skipped_places(tracker, window, name)
            for place, (value, weight) in enumerate(zip(terms, weights)):
                if weight and place not in skipped:  # a batch without tokens has a NaN loss
                    parts[name] = _joined(rule, parts.get(name), [value * weight, weight])

    def on_epoch_end(self, tracker: Tracker) -> None:
        if tracker.phase == "train":
            parts, self._training = self._training if self._epoch == tracker.epoch - 1 else {}, {}
            values = {f"epoch/{name}": _result(tracker, name, parts[name]) for name in parts}
            values = {n: values[n] for n in values if self._reported_at.get(n) != tracker.step}
        elif tracker.phase in _EVALUATIONS:
            parts = self._evaluation_of_all_ranks(tracker)
            # An adapter may learn that an evaluation is a test only when it reports it.
            names = (name for name in parts if f"test/{name}" not in self._reported)
            values = {f"{tracker.phase}/{n}": _result(tracker, n, parts[n]) for n in names}
            taken = self._reported | self._left_to_loop
            values = {name: values[name] for name in values if name not in taken}
            self._own = dict.fromkeys(values)
        else:
            return
        if values:  # from one rank alone, or a rule that matches the new name would apply again
            tracker.report({} if self._is_training and tracker.group.rank else values)

    def _evaluation_of_all_ranks(self, tracker: Tracker) -> _Parts:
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
    if earlier is None:
        return later
    join: Any = _JOINS.get(rule)
    return [join(earlier[0], later[0]) if join else earlier[0] + later[0], earlier[1] + later[1]]


def _result(tracker: Tracker, name: str, part: list[Any]) -> Any:
    result = part[0] if tracker.rule_for(name) in ("sum", *_JOINS) else part[0] / part[1]
    return narrowed(result) if isinstance(result, np.ndarray) else result
