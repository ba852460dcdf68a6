"""The sink that hands rows to a function, in lists of a fixed length."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Callable

from stepsignal.core import checks
from stepsignal.core.callback import Sink
from stepsignal.core.failures import attempt, raise_first
from stepsignal.core.tracker import Tracker
from stepsignal.core.window import Window


class Output(Sink):
    """Calls ``fn(rows)`` with exactly ``every`` rows of a phase as soon as they exist.

    The rest follow when the outermost run ends; with ``every=0``, all of them do.
    """

    def __init__(self, fn: Callable[[list[dict[str, Any]]], object], every: int = 0) -> None:
        checks.function("fn", fn)
        self._fn = fn
        self._every = checks.whole_number("every", every, 0)
        self._waiting: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def on_window(self, tracker: Tracker, window: Window) -> None:
        waiting, every = self._waiting[window.phase], self._every
        waiting.extend(window.rows())
        if every:
            due = len(waiting) - len(waiting) % every
            lists = [waiting[start : start + every] for start in range(0, due, every)]
            del waiting[:due]
            self._send(lists)

    def __exit__(self, *details: object) -> None:
        lists = [rows for rows in self._waiting.values() if rows]
        self._waiting.clear()
        self._send(lists)

    def _send(self, lists: list[list[dict[str, Any]]]) -> None:
        errors: list[BaseException] = []
        for rows in lists:
            attempt(errors, self._fn, rows)
        raise_first(errors)

    def _rows_wanted(self, phase: str) -> float:
        return self._every - len(self._waiting[phase]) if self._every else math.inf
