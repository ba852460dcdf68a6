"""``stepsignal summary``."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from stepsignal.cli.series import Pace
from stepsignal.rows.window import ROW_PHASES
from stepsignal.sinks.text import format_value, printable
from stepsignal.storage.runfile.reader import iter_rows


class _Extremes:
    def __init__(self) -> None:
        self.count = self.nans = 0
        self.last: Any = None
        self.lowest: Any = None
        self.highest: Any = None

    def add(self, value: Any) -> None:
        self.count += 1
        self.last = value
        if not isinstance(value, (int, float)):
            return
        if value != value:
            self.nans += 1
        elif self.lowest is None:
            self.lowest = self.highest = value
        elif value < self.lowest:
            self.lowest = value
        elif value > self.highest:
            self.highest = value

    def cells(self) -> list[str]:
        values = (self.last, self.lowest, self.highest)
        count = f"{self.count} ({self.nans} NaN)" if self.nans else str(self.count)
        return [*("-" if one is None else format_value(one) for one in values), count]


def summary(run: str) -> None:
    """Print the steps, the rate, and the last, lowest and highest of each name."""
    names: dict[str, dict[str, _Extremes]] = {phase: defaultdict(_Extremes) for phase in ROW_PHASES}
    pace, first, last, rows = Pace(), None, None, 0
    for row in iter_rows(run):
        step, _, phase, time = row.pop("step"), row.pop("epoch"), row.pop("phase"), row.pop("time")
        if phase == "train":
            first, last, rows = step if first is None else first, step, rows + 1
            pace.add(step, time)
        for name, value in row.items():
            names[phase][name].add(value)

    rate = f", {pace.rate:.6g} steps/s" if pace.rate else ""
    print(f"steps {first} to {last}, in {rows} rows{rate}" if rows else "no training steps")
    table = [
        [phase, printable(name), *extremes.cells()]
        for phase in ROW_PHASES
        for name, extremes in names[phase].items()
    ]
    if table:
        table.insert(0, ["phase", "name", "last", "lowest", "highest", "values"])
    widths = [max(map(len, column)) for column in zip(*table)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
