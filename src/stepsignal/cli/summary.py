"""``stepsignal summary``: prints a table of each run's values."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Sequence

from stepsignal.cli.problems import print_problems
from stepsignal.cli.rate import StepRate
from stepsignal.cli.tables import aligned
from stepsignal.rows.window import ROW_PHASES
from stepsignal.sinks.text import format_value, printable
from stepsignal.storage.runfile.format import NUMBERS
from stepsignal.storage.runfile.many import read_each
from stepsignal.storage.runfile.reader import iter_tables


class _Extremes:
    """The last, lowest and highest of one name's values, and how many there were."""

    def __init__(self) -> None:
        self.count = self.nans = 0
        self.last: Any = None
        self.lowest: Any = None
        self.highest: Any = None

    def extend(self, values: Sequence[Any]) -> None:
        self.count += len(values)
        self.last = values[-1]
        # Nearly always all values are finite floats, and need not be checked one by one.
        if not ({*map(type, values)} == {float} and math.isfinite(sum(values))):
            numbers = [value for value in values if type(value) in NUMBERS]
            values = [number for number in numbers if number == number]  # drops NaN
            self.nans += len(numbers) - len(values)
        if values:
            lowest, highest = min(values), max(values)
            self.lowest = lowest if self.lowest is None else min(self.lowest, lowest)
            self.highest = highest if self.highest is None else max(self.highest, highest)

    def cells(self) -> list[str]:
        values = (self.last, self.lowest, self.highest)
        count = f"{self.count} ({self.nans} NaN)" if self.nans else str(self.count)
        return [*("-" if value is None else format_value(value) for value in values), count]


def summary(runs: list[str]) -> int:
    """Print the steps, the rate, and the last, lowest and highest of each name."""
    texts, problems = read_each(runs, _summarize)
    is_one_named_file = list(texts) == runs[:1] and not problems
    if not is_one_named_file:
        texts = {run: f"{printable(run)}\n{text}" for run, text in texts.items()}
    if texts:
        print("\n\n".join(texts.values()))
    print_problems(problems)
    return 1 if problems else 0


def _summarize(run: str) -> str:
    names: dict[str, dict[str, _Extremes]] = {phase: defaultdict(_Extremes) for phase in ROW_PHASES}
    speed = StepRate()
    first = last = None
    rows = 0
    for phase, (steps, _, times, columns) in iter_tables(run):
        if phase == "train":
            if first is None:
                first = steps[0]
            last = steps[-1]
            rows += len(steps)
            speed.extend(steps, times)
        for name, column in columns.items():
            names[phase][name].extend(column.values)

    rate = f", {speed.rate:.6g} steps/s" if speed.rate else ""
    heading = f"steps {first} to {last}, in {rows} rows{rate}" if rows else "no training steps"
    table = [
        [phase, printable(name), *extremes.cells()]
        for phase in ROW_PHASES
        for name, extremes in names[phase].items()
    ]
    if table:
        table.insert(0, ["phase", "name", "last", "lowest", "highest", "values"])
    return "\n".join([heading, *aligned(table)])
