"""Shows a window's rows to the value triggers, and turns what they fire into calls."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from stepsignal.core.calls import Call
from stepsignal.core.dispatch import Dispatcher
from stepsignal.core.layer import Layers
from stepsignal.core.listeners import TriggerCheck
from stepsignal.rows.window import Window, row_at

#: Picking one row out of a window looks at every name. For more rows, it is quicker to make all.
_FEW_ROWS = 100


class ValueTriggers:
    def __init__(self, dispatcher: Dispatcher, layers: Layers) -> None:
        self._dispatcher = dispatcher
        self._layers = layers

    def firings(
        self, tracker: Any, window: Window, serial: int, errors: list[BaseException]
    ) -> list[Call]:
        """Return a call of ``on_trigger`` for each callback and each row that fires it."""
        if self._layers.ask("mutes_triggers"):
            return []
        # By the index of a row, the indices of the callbacks that it fires.
        fired: dict[int, set[int]] = defaultdict(set)
        row_by_row = self._scan(tracker, window, fired, errors)
        rows = window.rows() if row_by_row else []
        for index, row in enumerate(rows):
            fired[index] |= self._dispatcher.check_triggers(row_by_row, (tracker, row), errors)
        if not any(fired.values()):
            return []
        self._layers.call("screen_firings", tracker, fired)
        pairs = self._owners_and_rows(fired)
        wanted = {index for _, index in pairs}
        if not rows and len(wanted) > _FEW_ROWS:
            rows = window.rows()
        found = {index: rows[index] if rows else row_at(window, index) for index in wanted}
        return [Call(owner, "on_trigger", found[index], serial) for owner, index in pairs]

    def _scan(
        self, tracker: Any, window: Window, fired: dict[int, set[int]], errors: list[BaseException]
    ) -> list[TriggerCheck]:
        """Fill ``fired`` for the triggers that can read a whole window. Return the others."""
        listeners, others = self._dispatcher.listeners, []
        for check in listeners.checks["on_window"]:
            scanner = listeners.scanners.get(id(check.trigger))
            try:
                indices = None if scanner is None else scanner.scan(tracker, window)
            except BaseException as error:
                errors += self._dispatcher.policy.handle(check.trigger, "after_row", error)
                continue
            if indices is None:
                others.append(check)
                continue
            for index in indices:
                fired[index].update(check.owners)
        return others

    def _owners_and_rows(self, fired: dict[int, set[int]]) -> list[tuple[int, int]]:
        """Return the pairs in row order. A callback that fires once a window keeps its last row."""
        pairs, last_rows = [], {}
        for index in sorted(fired):
            for owner in fired[index]:
                if owner in self._dispatcher.listeners.once_per_window:
                    last_rows[owner] = index
                else:
                    pairs.append((owner, index))
        return [*pairs, *last_rows.items()]
