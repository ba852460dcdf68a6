"""Draws a sweep as a picture, with Matplotlib."""

from __future__ import annotations

import io
import math
from typing import Any, NamedTuple

import numpy as np

from stepsignal.plotting.curve import is_drawable
from stepsignal.plotting.events import RESUMED, ROLLED_BACK, SAVED, STOPPED
from stepsignal.plotting.labels import axis_label, legend_labels, run_names, shorten
from stepsignal.plotting.sweep import Sweep
from stepsignal.sinks.text import printable

_MOST_RUNS = 30
_MOST_PANELS = 24
_MOST_PANELS_UNASKED = 6
_FEW_POINTS = 50  # a curve with fewer points gets a marker on each
_COLORS = 10  # in Matplotlib's default cycle
_CHARACTERS_TO_AN_INCH = 14  # in a legend
#: For each kind of event, Matplotlib's marker and the character that looks like it.
#: Later ones are drawn on top.
_MARKERS = {SAVED: ("|", "|"), STOPPED: ("s", "■"), RESUMED: (">", "▷"), ROLLED_BACK: ("<", "◁")}


class Line(NamedTuple):
    label: str
    xs: Any
    values: Any
    #: True for the reports of a name that the run's training rows have too.
    is_dotted: bool
    #: Each event's kind and x.
    events: list[tuple[str, float]]


class Picture(NamedTuple):
    """All that is drawn, as plain data that can be sent to another process."""

    #: Each has a title and its lines. Lines with the same label look alike in all panels.
    panels: list[tuple[str, list[Line]]]
    x: str
    log: bool
    notes: list[str]


def picture_of(sweep: Sweep) -> Picture:
    options = sweep.options
    view = sweep.view(_MOST_RUNS, _MOST_PANELS if options.names else _MOST_PANELS_UNASKED)
    if not view.names:
        raise ValueError("there are only images or texts to show; write a page, such as runs.html")
    paths, configs = [run.path for run in view.runs], [run.config for run in view.runs]
    labels = legend_labels(paths, configs, run_names(view.runs)[1])
    events = {run: run.events() for run in view.runs}
    panels = []
    for name in view.names:
        labelled = [
            (run, label, phase == "report" and len(run.drawn_series(name)) > 1, series)
            for run, label in zip(view.runs, labels)
            for phase, series in run.drawn_series(name).items()
        ]
        is_smoothed = 1 < options.smooth <= max(series.raw.count for *_, series in labelled)
        lines = []
        for run, label, is_dotted, series in labelled:
            points = run.drawn_points(series.smoothed if is_smoothed else series.raw)
            axis = run.axes.index(options.x)
            steps = points.places[:, 0]
            marks = [
                (event.kind, places[axis])
                for event, places in events[run]
                if len(steps) and steps.min() <= event.step <= steps.max()
            ]
            lines.append(Line(label, points.places[:, axis], points.values, is_dotted, marks))
        remark = f" (mean of {options.smooth})" if is_smoothed else ""
        panels.append((shorten(name, 44) + remark, lines))
    return Picture(panels, axis_label(options.x), options.log, view.notes)


def draw(picture: Picture) -> Any:
    """Return a Matplotlib figure. Save it with ``bbox_inches="tight"``, to include its legend."""
    from matplotlib.figure import Figure

    panels = picture.panels
    labels = list(dict.fromkeys(line.label for _, lines in panels for line in lines))
    styles = dict(zip(labels, _styles(len(labels))))
    columns = 1 if len(panels) <= 3 else 2 if len(panels) <= 8 else 3
    rows = math.ceil(len(panels) / columns)
    size = (max(7.5, 4.2 * columns), 1.2 + 2.2 * rows)
    figure = Figure(figsize=size, dpi=125, constrained_layout=True)
    grid = figure.add_gridspec(rows, columns)
    handles: dict[str, Any] = {}
    for index, (title, lines) in enumerate(panels):
        axes = figure.add_subplot(grid[index], sharex=figure.axes[0] if index else None)
        for line in lines:
            handles.setdefault(line.label, _draw_line(axes, line, styles[line.label]))
        axes.set_title(_literal(title), loc="left", fontsize="medium")
        if picture.log:
            _make_logarithmic(axes, np.concatenate([line.values for line in lines]))
        if index >= len(panels) - columns:
            axes.set_xlabel(_literal(picture.x))
        axes.grid(alpha=0.3)
    if labels != [""]:
        _add_legend(figure, [handles[label] for label in labels], [*map(_literal, labels)])
    caption = "\n".join(filter(None, [*map(_literal, picture.notes), _key(picture)]))
    if caption:
        figure.text(0.01, 1.01, caption, va="bottom", fontsize="small", color="dimgray")
    return figure


def to_png(figure: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", bbox_inches="tight")
    return file.getvalue()


def _draw_line(axes: Any, line: Line, style: dict[str, Any]) -> Any:
    """Draw a curve and its events, and return it. Crosses at the top mark what is not finite."""
    drawable, color = is_drawable(line.values), style["color"]
    xs, values = line.xs[drawable], line.values[drawable]
    style = {**style, "linestyle": ":"} if line.is_dotted else style
    marker = "." if len(xs) < _FEW_POINTS else ""
    (drawn,) = axes.plot(xs, values, linewidth=0.9, alpha=0.85, marker=marker, ms=4, **style)
    if not drawable.all():
        crosses = line.xs[~drawable]
        transform = axes.get_xaxis_transform()  # y goes from 0 to 1, whatever the values are
        axes.plot(crosses, [1] * len(crosses), "x", c=color, transform=transform, clip_on=False)
    order = np.argsort(xs, kind="stable")
    for kind, (marker, _) in _MARKERS.items():
        at = [x for own, x in line.events if own == kind]
        if at and len(xs):
            heights = np.interp(at, xs[order], values[order])
            fill = {SAVED: "black", STOPPED: color}.get(kind, "white")
            edge = {} if kind == SAVED else {"edgecolors": "black"}
            area = 70 if kind in (SAVED, STOPPED) else 40
            axes.scatter(at, heights, area, [fill], marker=marker, lw=0.8, zorder=3, **edge)
    return drawn


def _make_logarithmic(axes: Any, values: Any) -> None:
    """Use a logarithmic axis, unless it could show none of the values."""
    values = values[is_drawable(values)]
    positive = values[values > 0]
    if len(positive):
        axes.set_yscale("log")
        if 1 < positive.max() / positive.min() < 3:  # 0.98 reads better than 9.8 times a power
            axes.yaxis.set_major_formatter("{x:.10g}")
            axes.yaxis.set_minor_formatter("{x:.10g}")


def _key(picture: Picture) -> str:
    """Return a line that explains the marks which the picture has."""
    lines = [line for _, lines in picture.panels for line in lines]
    kinds = {kind for line in lines for kind, _ in line.events}
    parts = [f"{symbol} {kind}" for kind, (_, symbol) in _MARKERS.items() if kind in kinds]
    if not all(is_drawable(line.values).all() for line in lines):
        parts.append("\N{MULTIPLICATION SIGN} not finite")
    if any(line.is_dotted for line in lines):
        parts.append("dotted: the same name in reports")
    return "    ".join(parts)


def _add_legend(figure: Any, handles: list[Any], texts: list[str]) -> None:
    """Put a legend below the panels, with as many columns as fit."""
    fitting = figure.get_figwidth() * _CHARACTERS_TO_AN_INCH / (max(map(len, texts)) + 8)
    place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "ncol": max(1, int(fitting))}
    # Matplotlib leaves out a label that starts with an underscore, so the texts are set afterwards.
    legend = figure.legend(handles, ["run"] * len(texts), fontsize="small", frameon=False, **place)
    for text, label in zip(legend.get_texts(), texts):
        text.set_text(label)


def _styles(count: int) -> list[dict[str, Any]]:
    """Return a style for each of ``count`` lines.

    If the default colors are too few, the lines go through a rainbow in order, and neighbours
    differ in their dashes.
    """
    from matplotlib import cm

    if count <= _COLORS:
        return [{"color": f"C{index}"} for index in range(count)]
    return [
        {"color": cm.turbo(index / (count - 1)), "linestyle": ("-", "--", "-.")[index % 3]}
        for index in range(count)
    ]


def _literal(text: str) -> str:
    """Escape a text, so that Matplotlib does not read a formula between its dollar signs."""
    return printable(text).replace("$", r"\$")
