"""Reduces a run's rows, piece by piece, to what is drawn of it."""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from stepsignal.plotting.curve import Curve, MovingMean, Points, as_floats, is_drawable
from stepsignal.plotting.events import ROLLED_BACK, Event, events_in, spaced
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
_SMALL_GROUP = 8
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

    def _places(self, tables: list[Table]) -> list[Any]:
        """Return the x values of one or two tables. A row that lacks one has the latest."""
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
            xs = np.append(self._latest_places[axis], places[order, axis])
            places[order, axis] = xs[np.maximum.accumulate(is_drawable(xs) * np.arange(len(xs)))][
                1:
            ]
        self._latest_places = places[order[-1]]
        return [places[: len(parts[0])], places[len(parts[0]) :]]

    def _add_table(self, phase: str, table: Table, places: Any) -> None:
        numbers = {}
        for name, column in table.columns.items():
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
        """Give new names their curves. Any loss gets one, since it may rank the runs."""
        options = self._options
        self._seen[phase].update(names)
        self.names.update(dict.fromkeys(names))
        for name in by_importance(names, options):
            is_copy = name.endswith(_TOTAL) and name in self.series  # `Total` adds it to reports
            is_asked_for = name in (*options.names, options.by, "loss")
            is_welcome = not options.names or is_lower_better(name)
            if not is_copy and (is_asked_for or (is_welcome and self._curves[phase] < MOST_NAMES)):
                self._curves[phase] += 1
                self.series[name][phase] = Series(options.smooth)

    def _add_slides(self, name: str, column: Column, table: Table) -> None:
        if name in self.slides or len(self.slides) < MOST_NAMES:
            for value, row in zip(*column):
                if isinstance(value, (str, Image)):
                    self.slides[name].add(table.steps[row], value)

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
        stored = events_in(self.meta, self.last_step) if self.meta else ()
        curves = [series.raw for by_phase in self.series.values() for series in by_phase.values()]
        places = max(curves, key=lambda curve: curve.count).points().places if curves else None
        return [
            (event, [event.step, *(np.interp(event.step, places[:, 0], x) for x in places.T[1:])])
            for event in spaced([*stored, *self.noted_events])
            if places is not None
        ]

    def drawn_points(self, curve: Curve, most_buckets: int | None = None) -> Points:
        """Return a curve's points, without those that came before the first value of the x-axis."""
        points = curve.points(most_buckets)
        return points.where(is_drawable(points.places[:, self.axes.index(self._options.x)]))


def prefix_of(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def by_importance(names: Iterable[str], options: Options) -> list[str]:
    """Sort names: the loss and the score first, and large groups, such as each layer's, last."""
    names = list(names)
    sizes = Counter(map(prefix_of, names))
    return sorted(
        names,
        key=lambda one: (one != "loss", one != options.by, sizes[prefix_of(one)] > _SMALL_GROUP),
    )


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
