"""Draws curves with Matplotlib, and saves the picture."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

from stepsignal.cli.labels import shorten
from stepsignal.cli.series import Curve
from stepsignal.sinks.text import printable

_FEW_POINTS = 50  # a curve with fewer points gets a marker on each
_COLORS = 10  # in Matplotlib's default cycle
# A legend with more labels than this, or with a longer one, goes beside the panels.
_MOST_INSIDE = 4
_LONGEST_INSIDE = 45
_MOST_IN_A_COLUMN = 30  # labels in one column of the legend


class Line(NamedTuple):
    label: str
    curve: Curve


def draw(panels: Sequence[tuple[str, str, list[Line]]], x: str, log: bool, output: str) -> None:
    """Draw the panels one above the other, and save the picture to ``output``.

    A panel is a name, a remark to show below the name, and its lines. Lines with the same label
    have the same style in all panels.
    """
    from matplotlib.figure import Figure

    all_lines = [line for _, _, lines in panels for line in lines]
    labels = list(dict.fromkeys(line.label for line in all_lines))
    styles = dict(zip(labels, _styles(len(labels))))
    height = max(1.5 + 2.5 * len(panels), 0.2 * min(len(labels), _MOST_IN_A_COLUMN))
    figure = Figure(figsize=(8, height), dpi=125, constrained_layout=True)
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    handles = {}
    for axes, (name, remark, lines) in zip(all_axes, panels):
        for label, curve in lines:
            handles[label] = _draw_curve(axes, curve, styles[label])
        title = _literal(shorten(name))
        if remark:
            title += f"\n({remark})"
        axes.set(ylabel=title, yscale="log" if log else "linear")
        axes.grid(alpha=0.3)
    all_axes[-1].set_xlabel(_literal(x))

    with_crosses = {line.label for line in all_lines if line.curve.not_finite}
    texts = [
        _literal(label) + (" (x: not finite)" if label in with_crosses else "") for label in labels
    ]
    is_inside = len(texts) <= _MOST_INSIDE and max(map(len, texts)) <= _LONGEST_INSIDE
    # Matplotlib leaves out a label that starts with an underscore, so the texts are set afterwards.
    entries = [handles[label] for label in labels], ["run"] * len(labels)
    if is_inside:
        legend = all_axes[0].legend(*entries)
    else:
        columns = math.ceil(len(texts) / _MOST_IN_A_COLUMN)
        legend = figure.legend(
            *entries, loc="upper left", bbox_to_anchor=(1, 1), ncol=columns, fontsize="small"
        )
    for text, label in zip(legend.get_texts(), texts):
        text.set_text(label)
    figure.savefig(output, bbox_inches=None if is_inside else "tight")


def _draw_curve(axes: Any, curve: Curve, style: dict[str, Any]) -> Any:
    """Draw a curve, and return its line. Crosses at the top mark values that are not finite."""
    xs, values = curve.points()
    marker = "o" if len(xs) < _FEW_POINTS else ""
    (line,) = axes.plot(xs, values, linewidth=0.9, alpha=0.85, marker=marker, ms=3, **style)
    if curve.not_finite:
        top = [1] * len(curve.not_finite)
        transform = axes.get_xaxis_transform()  # y goes from 0 to 1, whatever the values are
        axes.plot(curve.not_finite, top, "x", c=style["color"], transform=transform, clip_on=False)
    return line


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
