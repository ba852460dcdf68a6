"""The sink that hands rows to a function, in lists of a fixed length."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Callable

from stepsignal.core.callback import Sink
from stepsignal.core.protocols import WantsRows
from stepsignal.rows.window import Window
from stepsignal.support import checks
from stepsignal.support.errors import attempt, raise_first
from stepsignal.tracker import Tracker


class Output(Sink, WantsRows):
    """Calls ``fn(rows)`` with exactly ``every`` rows of a phase as soon as they exist.

    The remaining rows follow when the outermost run ends; with ``every=0``, all of them do.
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

    def rows_per_call(self) -> int:
        return self._every
