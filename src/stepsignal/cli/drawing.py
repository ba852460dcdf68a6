"""Curves as a picture."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

from stepsignal.cli.labels import shorten
from stepsignal.cli.series import Curve
from stepsignal.sinks.text import printable

_FEW_POINTS, _COLORS = 50, 10
_MOST_INSIDE, _LONGEST_INSIDE, _MOST_IN_A_COLUMN = 4, 45, 30  # of a legend's labels


class Line(NamedTuple):
    label: str
    curve: Curve


def draw(panels: Sequence[tuple[str, str, list[Line]]], x: str, log: bool, output: str) -> None:
    """Each panel is a name, a remark and lines. Lines with one label look the same in all."""
    from matplotlib.figure import Figure

    every = [line for _, _, lines in panels for line in lines]
    labels = list(dict.fromkeys(line.label for line in every))
    styles = dict(zip(labels, _styles(len(labels))))
    height = max(1.5 + 2.5 * len(panels), 0.2 * min(len(labels), _MOST_IN_A_COLUMN))
    figure = Figure(figsize=(8, height), dpi=125, constrained_layout=True)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    handles = {}
    for axes, (name, remark, lines) in zip(column, panels):
        for label, curve in lines:
            handles[label] = _draw_curve(axes, curve, styles[label])
        title = _literal(shorten(name)) + (remark and f"\n({remark})")
        axes.set(ylabel=title, yscale="log" if log else "linear")
        axes.grid(alpha=0.3)
    column[-1].set_xlabel(_literal(x))

    crossed = {line.label for line in every if line.curve.not_finite}
    texts = [_literal(one) + (" (x: not finite)" if one in crossed else "") for one in labels]
    is_inside = len(texts) <= _MOST_INSIDE and max(map(len, texts)) <= _LONGEST_INSIDE
    # A label that starts with an underscore would be left out, so the texts are set afterwards.
    entries = [handles[label] for label in labels], ["run"] * len(labels)
    if is_inside:
        legend = column[0].legend(*entries)
    else:
        columns = math.ceil(len(texts) / _MOST_IN_A_COLUMN)
        legend = figure.legend(
            *entries, loc="upper left", bbox_to_anchor=(1, 1), ncol=columns, fontsize="small"
        )
    for text, label in zip(legend.get_texts(), texts):
        text.set_text(label)
    figure.savefig(output, bbox_inches=None if is_inside else "tight")


def _draw_curve(axes: Any, curve: Curve, style: dict[str, Any]) -> Any:
    places, values = curve.points()
    marker = "o" if len(places) < _FEW_POINTS else ""
    (line,) = axes.plot(places, values, linewidth=0.9, alpha=0.85, marker=marker, ms=3, **style)
    if curve.not_finite:
        top, where = [1] * len(curve.not_finite), axes.get_xaxis_transform()
        axes.plot(curve.not_finite, top, "x", c=style["color"], transform=where, clip_on=False)
    return line


def _styles(count: int) -> list[dict[str, Any]]:
    """Many lines go through a rainbow in order, and neighbours differ in their dashes."""
    from matplotlib import cm

    if count <= _COLORS:
        return [{"color": f"C{index}"} for index in range(count)]
    return [
        {"color": cm.turbo(index / (count - 1)), "linestyle": ("-", "--", "-.")[index % 3]}
        for index in range(count)
    ]


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")
