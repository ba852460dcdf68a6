"""``stepsignal plot``."""

from __future__ import annotations

from collections import defaultdict

from stepsignal.cli.series import Curve
from stepsignal.rows.names import RESERVED
from stepsignal.rows.window import STEERING_PHASES
from stepsignal.sinks.text import printable
from stepsignal.storage.runfile.reader import iter_rows
from stepsignal.support.extras import require

_STRETCHES = 2000  # at least one to a pixel


def plot(runs: list[str], output: str, name: str = "loss", log: bool = False) -> None:
    """Draw one value of several runs against the step."""
    require("matplotlib", extra="cli")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), dpi=125, constrained_layout=True)
    axes = figure.subplots()
    lines, labels = [], []
    for run in runs:
        curves = _read(run, name)
        for phase, curve in curves.items():
            steps, values = curve.points()
            marker = "o" if len(steps) < 50 else ""
            (line,) = axes.plot(steps, values, linewidth=0.9, alpha=0.85, marker=marker, ms=3)
            label = run if len(curves) == 1 else f"{run} ({phase})"
            if curve.not_finite:
                top, where = [1] * len(curve.not_finite), axes.get_xaxis_transform()
                color = line.get_color()
                axes.plot(curve.not_finite, top, "x", c=color, transform=where, clip_on=False)
                label += " (x: not finite)"
            lines.append(line)
            labels.append(_literal(label))
    axes.set(xlabel="step", ylabel=_literal(name), yscale="log" if log else "linear")
    axes.grid(alpha=0.3)
    for line in lines:
        line.set_label("run")  # a label that starts with an underscore would be left out
    for text, label in zip(axes.legend().get_texts(), labels):
        text.set_text(label)
    figure.savefig(output)


def _read(run: str, name: str) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(lambda: Curve(_STRETCHES))
    seen: set[str] = set()
    for row in iter_rows(run):
        if row["phase"] in STEERING_PHASES:
            seen.update(row)
            if isinstance(row.get(name), (int, float)):
                curves[row["phase"]].add(row["step"], row[name])
    if not curves:
        names = sorted(seen - RESERVED)
        raise ValueError(f"{run} has no number named {name!r}; choose --name among {names}")
    return curves


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")
