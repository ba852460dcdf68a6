"""``stepsignal plot``: reads the curves of several runs, and has them drawn."""

from __future__ import annotations

from collections import defaultdict
from typing import Dict

from stepsignal.cli.drawing import Line, draw
from stepsignal.cli.labels import legend_labels
from stepsignal.cli.runs import missing_name_message, print_problems, read_each
from stepsignal.cli.series import Curve, RecentMean, is_drawable
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.runfile.reader import iter_rows
from stepsignal.support.extras import require

_BUCKETS = 2000  # enough for each pixel of a panel's width to have at least one


class _Series:
    """One name's values in one phase of a run."""

    def __init__(self, smooth: int) -> None:
        self.count = 0
        self._smooth = smooth
        self._mean = RecentMean(smooth)
        self.smoothed = Curve(_BUCKETS)
        #: The first values as they were recorded, to draw if there are too few to smooth.
        self.raw = Curve(_BUCKETS)

    def add(self, x: float, value: float) -> None:
        self.count += 1
        if self.count < self._smooth:
            self.raw.add(self.count, value, x)
        if self._smooth > 1 and is_drawable(value):
            value = self._mean.add(value)
        self.smoothed.add(self.count, value, x)


_ByNameAndPhase = Dict[str, Dict[str, _Series]]


def plot(
    runs: list[str],
    output: str,
    name: list[str] | None = None,
    x: str = "step",
    smooth: int = 1,
    log: bool = False,
) -> int:
    """Draw values of several runs, each name in a panel of its own."""
    require("matplotlib", extra="cli")
    names = list(dict.fromkeys(name or ["loss"]))
    gaps: list[str] = []
    found, problems = read_each(runs, lambda run: _read(run, names, x, smooth, gaps), needed=runs)
    metas = [read_meta(run) for run in found]
    print_problems([*problems, *gaps, *(meta.problem for meta in metas if meta.problem)])
    found_names = {value_name for by_name in found.values() for value_name in by_name}
    if not found_names.issuperset(names):
        return 1

    labels = legend_labels(list(found), [meta.config for meta in metas])
    panels = []
    for value_name in names:
        labelled = [
            (label if len(by_name[value_name]) == 1 else f"{label} ({phase})", series)
            for label, by_name in zip(labels, found.values())
            for phase, series in by_name.get(value_name, {}).items()
        ]
        is_smoothed = max(series.count for _, series in labelled) >= smooth
        lines = [
            Line(label, series.smoothed if is_smoothed else series.raw)
            for label, series in labelled
        ]
        remark = f"mean of {smooth}" if is_smoothed and smooth > 1 else ""
        panels.append((value_name, remark, lines))
    draw(panels, "seconds since the first row" if x == "time" else x, log, output)
    return 0


def _read(run: str, names: list[str], x: str, smooth: int, gaps: list[str]) -> _ByNameAndPhase:
    """Return a run's series for these names, and add a message to ``gaps`` for each that it lacks.

    Raise ValueError if the run has none of the names, or no value of ``x``.
    """
    found: _ByNameAndPhase = defaultdict(lambda: defaultdict(lambda: _Series(smooth)))
    seen: set[str] = set()
    origin = latest_x = None
    for row in iter_rows(run):
        if origin is None:
            origin = row["time"] if x == "time" else 0
        if row["phase"] not in STEERING_PHASES:
            continue
        seen.update(row)
        if is_drawable(row.get(x)):  # a row without an x, such as a report, uses the latest one
            latest_x = row[x] - origin
        for name in names:
            if latest_x is not None and isinstance(row.get(name), (int, float)):
                found[name][row["phase"]].add(latest_x, row[name])
    if seen and latest_x is None:
        raise ValueError(missing_name_message(run, x, "--x", seen))
    missing = [
        missing_name_message(run, name, "--name", seen) for name in names if name not in found
    ]
    if not found:
        raise ValueError(missing[0])
    gaps += missing
    return dict(found)
