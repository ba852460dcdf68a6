"""Reduces a run's rows, piece by piece, to what is drawn of it."""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from stepsignal.plotting.curve import Curve, MovingMean, Points, as_floats, is_drawable
from stepsignal.plotting.epochs import EpochScale
from stepsignal.plotting.events import ROLLED_BACK, Event, events_in, on_curve, spaced
from stepsignal.rows.media import Image
from stepsignal.rows.table import Column, Table
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.storage.runfile.format import NUMBERS
from stepsignal.storage.runfile.meta import Meta
from stepsignal.support.words import is_lower_better

MOST_NAMES = 200  # that are kept of each phase
_BUCKETS = 4000  # of a curve
_MOST_TOTALS = 3  # that are offered as x-axes
_MOST_SLIDES = 100  # of one name
_LONGEST_TEXT = 20_000
_SPARE_FOR_LOSSES = 20  # curves that a phase may have beyond its limit
_SMALL_GROUP = 8  # names with one prefix
_TOTAL = "/total"
_ROLLBACK = "rollback/to_step"


class Options(NamedTuple):
    """What the user has asked to see. No ``names`` means all of them."""

    names: tuple[str, ...] = ()
    x: str = "step"
    smooth: int = 1
    log: bool = False
    by: str | None = None
    mode: str = "min"


class Series:
    """One name's numbers in one phase, as they were recorded and smoothed."""

    def __init__(self, smooth: int) -> None:
        self.raw = Curve(_BUCKETS)
        self.smoothed = Curve(_BUCKETS) if smooth > 1 else self.raw
        self._mean = MovingMean(smooth)

    def extend(self, values: Any, places: Any) -> None:
        self.raw.extend(values, places)
        if self.smoothed is not self.raw:
            self.smoothed.extend(self._mean.of(values), places)


class Slides:
    """An evenly spaced sample of one name's images or texts, which includes the last."""

    def __init__(self) -> None:
        self.count = 0
        self.kept: list[tuple[int, Image | str]] = []  # each with its step
        self._stride = 1

    def add(self, step: int, value: Image | str) -> None:
        if isinstance(value, str) and len(value) > _LONGEST_TEXT:
            value = f"{value[:_LONGEST_TEXT]}... ({len(value) - _LONGEST_TEXT:,} more characters)"
        if (self.count - 1) % self._stride:
            self.kept.pop()  # it was kept only for being the last
        if len(self.kept) >= _MOST_SLIDES:
            self.kept, self._stride = self.kept[::2], self._stride * 2
        self.kept.append((step, value))
        self.count += 1


class Run:
    """A run's curves, images, texts and events. ``path`` is its file, or else a label."""

    def __init__(self, path: str, options: Options, meta: Meta | None = None) -> None:
        self.path, self.meta = path, meta
        #: By name, and then by phase.
        self.series: dict[str, dict[str, Series]] = defaultdict(dict)
        self.slides: dict[str, Slides] = defaultdict(Slides)
        #: Every name that has had a number, with or without a curve, in the order of appearance.
        self.names: dict[str, None] = {}
        #: The names of the columns of each point's ``places``.
        self.axes = list(dict.fromkeys(["step", "epoch", "time", options.x]))
        self.last_step = 0
        self.epochs = EpochScale()
        #: The events that no meta file has.
        self.noted_events: list[Event] = []
        self._options = options
        self._origin = 0.0  # the time of the first row
        self._latest_places: Any = None
        self._seen: dict[str, set[str]] = defaultdict(set)  # the names of each phase
        self._curves: Counter[str] = Counter()  # how many each phase has

    @property
    def config(self) -> dict[str, Any]:
        return self.meta.config if self.meta else {}

    def add(self, tables: Mapping[str, Table]) -> None:
        """Add the next rows, given by phase. Only training rows and reports are drawn."""
        tables = {phase: table for phase, table in tables.items() if table.steps}
        drawn = {phase: tables[phase] for phase in STEERING_PHASES if phase in tables}
        if not drawn:
            return
        if self._latest_places is None:
            self._origin = min(table.times[0] for table in tables.values())
            totals = [
                name for one in drawn.values() for name in one.columns if name.endswith(_TOTAL)
            ]
            self.axes = list(dict.fromkeys([*self.axes, *totals[:_MOST_TOTALS]]))
            self._latest_places = np.full(len(self.axes), np.nan)
        for (phase, table), places in zip(drawn.items(), self._places(list(drawn.values()))):
            self.last_step = max(self.last_step, table.steps[-1])
            self._add_table(phase, table, places)
            if phase == "train":
                self.epochs.extend(places[:, 0], places[:, 1])

    def _places(self, tables: list[Table]) -> list[Any]:
        """Return two arrays, for these tables, that give each row's place on each x-axis.

        If there is only one table, the second array is empty.
        """
        parts = [np.full((len(table.steps), len(self.axes)), np.nan) for table in tables]
        for part, (steps, epochs, times, columns) in zip(parts, tables):
            part[:, 0], part[:, 1], part[:, 2] = map(_packed, (steps, epochs, times))
            part[:, 2] -= self._origin
            for axis, name in enumerate(self.axes[3:], 3):
                values, rows = _numbers_in(columns.get(name, Column((), ())))
                part[slice(None) if len(rows) == len(part) else list(rows), axis] = values
        places = np.concatenate(parts)
        order = np.argsort(places[:, 0], kind="stable")  # a step's row comes before its reports
        for axis in range(3, len(self.axes)):
            places[order, axis] = _filled_forward(places[order, axis], self._latest_places[axis])
        self._latest_places = places[order[-1]]
        return [places[: len(parts[0])], places[len(parts[0]) :]]

    def _add_table(self, phase: str, table: Table, places: Any) -> None:
        numbers, columns = {}, dict(table.columns)
        for name, own in zip(("step", "epoch", "time"), table[:3]):
            if name in self._options.names:
                columns[name] = Column(own, range(len(own)))
        for name, column in columns.items():
            values, rows = _numbers_in(column)
            if len(rows) < len(column.rows):
                self._add_slides(name, column, table)
            if name == _ROLLBACK:
                self.noted_events += (
                    Event(table.steps[row], ROLLED_BACK, f"{ROLLED_BACK} to step {step:.0f}")
                    for step, row in zip(values, rows)
                )
            elif len(rows):
                numbers[name] = values, places if len(rows) == len(places) else places[rows]
        if not self._seen[phase].issuperset(numbers):
            self._add_names([name for name in numbers if name not in self._seen[phase]], phase)
        for name, (values, own_places) in numbers.items():
            if phase in self.series.get(name, ()):
                self.series[name][phase].extend(values, own_places)

    def _add_names(self, names: list[str], phase: str) -> None:
        """Give new names their curves, while there is room. Losses, which may rank, come first."""
        options = self._options
        self._seen[phase].update(names)
        self.names.update(dict.fromkeys(names))
        for name in sorted(by_importance(names, options), key=lambda one: not is_lower_better(one)):
            room = 0 if options.names else MOST_NAMES
            if is_lower_better(name):
                room = MOST_NAMES + _SPARE_FOR_LOSSES
            if name in (*options.names, options.by, "loss") or self._curves[phase] < room:
                self._curves[phase] += 1
                self.series[name][phase] = Series(options.smooth)

    def _add_slides(self, name: str, column: Column, table: Table) -> None:
        if self._options.names:
            is_kept = name in self._options.names
        else:
            is_kept = name in self.slides or len(self.slides) < MOST_NAMES
        if is_kept:
            for value, row in zip(*column):
                if isinstance(value, (str, Image)):
                    self.slides[name].add(table.steps[row], value)

    def all_series(self) -> list[Series]:
        return [series for by_phase in self.series.values() for series in by_phase.values()]

    def is_total(self, name: str) -> bool:
        """Return whether a name is a running count, such as `Total` computes."""
        series = self.series.get(name, {}).get("train")
        if series is None or not name.endswith(_TOTAL):
            return False
        values = series.raw.points().values
        return bool(np.all(np.diff(values[is_drawable(values)]) >= 0))

    def drawn_series(self, name: str) -> dict[str, Series]:
        """Return a name's series by phase, without the copies of a total that reports have."""
        by_phase = self.series.get(name, {})
        return {"train": by_phase["train"]} if self.is_total(name) else by_phase

    def best(self, name: str, mode: str) -> tuple[float, int] | None:
        """Return a name's best finite value and the first step that had it, if it has one."""
        sign, found = -1 if mode == "max" else 1, []
        for series in self.series.get(name, {}).values():
            points = series.raw.points()
            points = points.where(is_drawable(points.values))
            if len(points.values):
                index = np.argmin(sign * points.values)
                found.append((sign * points.values[index], int(points.places[index, 0])))
        return (float(sign * min(found)[0]), min(found)[1]) if found else None

    def events(self) -> list[tuple[Event, list[float]]]:
        """Return each event, with its place on each x-axis."""
        curves = [series.raw for series in self.all_series()]
        if not curves:
            return []
        stored = events_in(self.meta, self.last_step) if self.meta else ()
        steps, *others = self.drawn_points(max(curves, key=lambda curve: curve.count)).places.T
        if not len(steps):
            return []
        events = [on_curve(event, int(steps[0])) for event in (*stored, *self.noted_events)]
        return [
            (event, [event.step, *(np.interp(event.step, steps, xs) for xs in others)])
            for event in spaced(events)
        ]

    def drawn_points(self, curve: Curve, most_buckets: int | None = None) -> Points:
        """Return a curve's points, without those that came before the first value of the x-axis."""
        points = curve.points(most_buckets)
        points = points.where(is_drawable(points.places[:, self.axes.index(self._options.x)]))
        if self.epochs.is_known:
            points.places[:, 1] = self.epochs.at(points.places[:, 0])
        return points


def prefix_of(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def by_importance(names: Iterable[str], options: Options) -> list[str]:
    """Sort names, so that the ones to draw first come first.

    The loss leads, then the score that ranks the runs, and then the names with that score's prefix.
    Names in a large group, such as one for each layer, come last.
    """
    names = list(names)
    sizes = Counter(map(prefix_of, names))
    own_group = prefix_of(options.by or "") or None

    def key(name: str) -> tuple[bool, ...]:
        group = prefix_of(name)
        return name != "loss", name != options.by, sizes[group] > _SMALL_GROUP, group != own_group

    return sorted(names, key=key)


def _filled_forward(values: Any, earlier: float) -> Any:
    """Replace each missing value by the last one before it, which at first is ``earlier``."""
    joined = np.append(earlier, values)
    last_present = np.maximum.accumulate(np.where(is_drawable(joined), np.arange(len(joined)), 0))
    return joined[last_present[1:]]


def _numbers_in(column: Column) -> tuple[Any, Any]:
    """Return a column's numbers as floats, and the rows that have them."""
    values, rows = column
    if values and type(values[0]) in NUMBERS:
        with suppress(struct.error, OverflowError):
            return _packed(values), rows
    rows = [row for value, row in zip(values, rows) if type(value) in NUMBERS]
    return as_floats([value for value in values if type(value) in NUMBERS]), rows


def _packed(numbers: Sequence[float]) -> Any:
    """Return an array of floats, faster than np.array does. Raise if an item is not a number."""
    return np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))
