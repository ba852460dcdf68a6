"""The sink that keeps rows in memory."""

from __future__ import annotations

from collections import Counter, defaultdict, deque

from stepsignal.core.callback import Sink
from stepsignal.rows.table import Table, concatenate, slice_rows
from stepsignal.rows.window import ROW_PHASES, Window
from stepsignal.support import checks
from stepsignal.tracker import Tracker


class History(Sink):
    """Keeps every delivered row, or only the newest ``last`` rows of each phase."""

    def __init__(self, last: int | None = None) -> None:
        self._last = checks.optional_whole_number("last", last, 1)
        self._tables: dict[str, deque[Table]] = defaultdict(deque)
        self._rows: Counter[str] = Counter()

    def __repr__(self) -> str:
        counts = [f"{self._count(phase)} {phase}" for phase in ROW_PHASES if self._rows[phase]]
        return f"<History of {', '.join(counts) or 'no'} rows>"

    def _repr_html_(self) -> str | None:
        """Return what a notebook shows: a table for each phase."""
        windows = (self.window(phase) for phase in ROW_PHASES if self._rows[phase])
        return "".join(window._repr_html_() for window in windows) or None

    def _count(self, phase: str) -> int:
        return min(self._rows[phase], self._last or self._rows[phase])

    def on_window(self, tracker: Tracker, window: Window) -> None:
        phase = window.phase
        tables = self._tables[phase]
        tables.append(window.table)
        self._rows[phase] += len(window)
        while self._last is not None and self._rows[phase] - len(tables[0].steps) >= self._last:
            self._rows[phase] -= len(tables.popleft().steps)

    def window(self, phase: str = "train") -> Window:
        """Return the kept rows of one phase, in the order of their delivery."""
        table = concatenate(self._tables[checks.one_of("phase", phase, ROW_PHASES)])
        if self._last is not None and len(table.steps) > self._last:
            table = slice_rows(table, len(table.steps) - self._last, len(table.steps))
        return Window(phase, table)
