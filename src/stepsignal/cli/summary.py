"""``stepsignal summary``."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Sequence

from stepsignal.cli.runs import complain, read_each
from stepsignal.cli.series import Pace
from stepsignal.cli.tables import aligned
from stepsignal.rows.window import ROW_PHASES
from stepsignal.sinks.text import format_value, printable
from stepsignal.storage.runfile.format import NUMBERS
from stepsignal.storage.runfile.reader import iter_tables


class _Extremes:
    def __init__(self) -> None:
        self.count = self.nans = 0
        self.last: Any = None
        self.lowest: Any = None
        self.highest: Any = None

    def extend(self, values: Sequence[Any]) -> None:
        self.count += len(values)
        self.last = values[-1]
        if not ({*map(type, values)} == {float} and math.isfinite(sum(values))):
            numbers = [value for value in values if type(value) in NUMBERS]
            values = [number for number in numbers if number == number]
            self.nans += len(numbers) - len(values)
        if values:
            lowest, highest = min(values), max(values)
            self.lowest = lowest if self.lowest is None else min(self.lowest, lowest)
            self.highest = highest if self.highest is None else max(self.highest, highest)

    def cells(self) -> list[str]:
        values = (self.last, self.lowest, self.highest)
        count = f"{self.count} ({self.nans} NaN)" if self.nans else str(self.count)
        return [*("-" if one is None else format_value(one) for one in values), count]


def summary(runs: list[str]) -> int:
    """Print the steps, the rate, and the last, lowest and highest of each name."""
    texts, problems = read_each(runs, _summarize)
    if list(texts) != runs[:1] or problems:
        texts = {run: f"{printable(run)}\n{text}" for run, text in texts.items()}
    if texts:
        print("\n\n".join(texts.values()))
    complain(problems)
    return 1 if problems else 0


def _summarize(run: str) -> str:
    names: dict[str, dict[str, _Extremes]] = {phase: defaultdict(_Extremes) for phase in ROW_PHASES}
    pace, first, last, rows = Pace(), None, None, 0
    for phase, (steps, _, times, columns) in iter_tables(run):
        if phase == "train":
            first, last, rows = steps[0] if first is None else first, steps[-1], rows + len(steps)
            pace.extend(steps, times)
        for name, column in columns.items():
            names[phase][name].extend(column.values)

    rate = f", {pace.rate:.6g} steps/s" if pace.rate else ""
    heading = f"steps {first} to {last}, in {rows} rows{rate}" if rows else "no training steps"
    table = [
        [phase, printable(name), *extremes.cells()]
        for phase in ROW_PHASES
        for name, extremes in names[phase].items()
    ]
    if table:
        table.insert(0, ["phase", "name", "last", "lowest", "highest", "values"])
    return "\n".join([heading, *aligned(table)])
