"""``stepsignal plot``."""

from __future__ import annotations

from collections import defaultdict
from typing import Dict

from stepsignal.cli.drawing import Line, draw
from stepsignal.cli.labels import legend_labels
from stepsignal.cli.runs import complain, lacks, read_each
from stepsignal.cli.series import Curve, RecentMean, is_drawable
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.runfile.reader import iter_rows
from stepsignal.support.extras import require

_STRETCHES = 2000  # at least one to a pixel


class _Series:
    """One name's values in one phase of a run."""

    def __init__(self, smooth: int) -> None:
        self.count, self._smooth, self._mean = 0, smooth, RecentMean(smooth)
        self.smoothed = Curve(_STRETCHES)
        self.first = Curve(_STRETCHES)  # as recorded, while they are too few to smooth

    def add(self, x: float, value: float) -> None:
        self.count += 1
        if self.count < self._smooth:
            self.first.add(self.count, value, x)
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
    complain([*problems, *gaps, *(meta.problem for meta in metas if meta.problem)])
    if not all(any(one in own for own in found.values()) for one in names):
        return 1

    labels = legend_labels(list(found), [meta.config for meta in metas])
    panels = []
    for one in names:
        every = [
            (label if len(own[one]) == 1 else f"{label} ({phase})", series)
            for label, own in zip(labels, found.values())
            for phase, series in own.get(one, {}).items()
        ]
        is_smoothed = max(series.count for _, series in every) >= smooth
        lines = [Line(label, s.smoothed if is_smoothed else s.first) for label, s in every]
        panels.append((one, f"mean of {smooth}" if is_smoothed and smooth > 1 else "", lines))
    draw(panels, "seconds since the first row" if x == "time" else x, log, output)
    return 0


def _read(run: str, names: list[str], x: str, smooth: int, gaps: list[str]) -> _ByNameAndPhase:
    found: _ByNameAndPhase = defaultdict(lambda: defaultdict(lambda: _Series(smooth)))
    seen: set[str] = set()
    origin = place = None
    for row in iter_rows(run):
        if origin is None:
            origin = row["time"] if x == "time" else 0
        if row["phase"] not in STEERING_PHASES:
            continue
        seen.update(row)
        if is_drawable(row.get(x)):  # a row without one, such as a report, keeps the latest
            place = row[x] - origin
        for name in names:
            if place is not None and isinstance(row.get(name), (int, float)):
                found[name][row["phase"]].add(place, row[name])
    if seen and place is None:
        raise ValueError(lacks(run, x, "--x", seen))
    missing = [lacks(run, name, "--name", seen) for name in names if name not in found]
    if not found:
        raise ValueError(missing[0])
    gaps += missing
    return dict(found)
