"""Writes a sweep as one HTML file that needs no network. page.js lays it out, and Plotly draws."""

from __future__ import annotations

import math
import pkgutil
from string import Template
from typing import Any

import numpy as np
import orjson

from stepsignal.plotting.curve import is_drawable
from stepsignal.plotting.events import parent_id
from stepsignal.plotting.labels import (
    axis_label,
    differences,
    distinct_texts,
    legend_labels,
    run_names,
    status_text,
    whole_texts,
    without_folders_above,
)
from stepsignal.plotting.run import MOST_NAMES, Run, Series, prefix_of
from stepsignal.plotting.slides import galleries
from stepsignal.plotting.sweep import MOST_RUNS, Sweep
from stepsignal.sinks.text import printable
from stepsignal.storage.runfile.many import without_repeated_advice

_MOST_CURVES = 2000
_MOST_PROBLEMS = 20
_MOST_COLUMNS = 50  # of the config
_BUCKETS = 150_000  # which all curves share; a bucket takes about 55 bytes
_FEWEST_BUCKETS = 100  # of a curve


def page_of(sweep: Sweep) -> bytes:
    from plotly.offline import get_plotlyjs

    template, script, style = (
        (pkgutil.get_data(__package__, f"page.{kind}") or b"").decode()
        for kind in ("html", "js", "css")
    )
    # Users' text is only in this JSON. With "<" escaped, none of it can end the script's element.
    data = orjson.dumps(_data(sweep)).decode().replace("<", "\\u003c")
    parts = {"style": style, "data": data, "plotly": get_plotlyjs(), "script": script}
    return Template(template).substitute(parts).encode()


def _data(sweep: Sweep) -> dict[str, Any]:
    options, score = sweep.options, sweep.score
    view = sweep.view(MOST_RUNS, min(MOST_NAMES, _MOST_CURVES // min(sweep.count, MOST_RUNS)))
    runs, configs = view.ranked, [run.config for run in view.ranked]
    title, names = run_names(runs)
    labels = legend_labels(names, configs, names)
    columns = list(differences(configs, whole_texts).items())
    shown, gallery_notes = galleries(runs)
    notes = [*view.notes, *gallery_notes]
    if len(columns) > _MOST_COLUMNS:
        notes.append(f"{len(columns) - _MOST_COLUMNS:,} more settings differ, and are left out.")
    if len(sweep.problems) > _MOST_PROBLEMS:
        notes.append(f"Of {len(sweep.problems):,} problems, only the first are listed below.")
    columns = [
        *(_score_columns(sweep, runs, score) if score else ()),
        *columns[:_MOST_COLUMNS],
        *_parent_columns(runs, names),
        ("status", [status_text(run.meta and run.meta.status) for run in runs]),
    ]

    curves = [
        (name, index, phase if len(run.drawn_series(name)) > 1 else "", series)
        for name in view.names
        for index, run in enumerate(runs)
        for phase, series in run.drawn_series(name).items()
    ]
    totals = [axis for run in runs for axis in run.axes if run.is_total(axis)]
    epochs = ["epoch" for run in runs if run.epochs.is_known]
    axes = list(dict.fromkeys(["step", *epochs, "time", options.x, *totals]))
    buckets = _share([series.raw.count for *_, series in curves])
    panels: dict[str, list[dict[str, Any]]] = {name: [] for name in view.names}
    for name, index, phase, series in curves:
        panels[name].append({"run": index, "phase": phase, **_curve(runs[index], series, buckets)})
    return {
        "title": title,
        "notes": [*map(printable, notes)],
        "problems": [
            printable(without_folders_above(problem, sweep.given_paths))
            for problem in without_repeated_advice(sweep.problems[:_MOST_PROBLEMS])
        ],
        "columns": [(printable(name), [*map(printable, cells)]) for name, cells in columns],
        "runs": [
            {"name": name, "label": label, **_axes_and_events(run, axes)}
            for run, name, label in zip(runs, names, labels)
        ],
        "axes": [printable(axis_label(axis)) for axis in axes],
        "options": {"axis": axes.index(options.x), "smooth": options.smooth, "log": options.log},
        "panels": [
            {"name": printable(name), "group": printable(prefix_of(name)), "curves": curves}
            for name, curves in panels.items()
        ],
        "galleries": shown,
    }


def _score_columns(sweep: Sweep, runs: list[Run], score: str) -> list[tuple[str, list[str]]]:
    bests = [run.best(score, sweep.options.mode) for run in runs]
    texts = iter(distinct_texts([best[0] for best in bests if best]))
    return [
        (sweep.ranking, [next(texts) if best else "-" for best in bests]),
        ("at step", [str(best[1]) if best else "-" for best in bests]),
    ]


def _parent_columns(runs: list[Run], names: list[str]) -> list[tuple[str, list[str]]]:
    """Return a column that names each branch's parent, unless no run is a branch."""
    known = {
        run.meta.run_id: name for run, name in zip(runs, names) if run.meta and run.meta.run_id
    }
    parents = [parent_id(run.meta) if run.meta else None for run in runs]
    cells = ["-" if one is None else known.get(one, "another run") for one in parents]
    return [("branched from", cells)] if any(one is not None for one in parents) else []


def _share(lengths: list[int]) -> int:
    """Return how many buckets a curve may have. What short curves do not need goes to long ones."""
    left = _BUCKETS
    for done, length in enumerate(sorted(lengths)):
        share = left // (len(lengths) - done)
        if length > share:
            return max(share, _FEWEST_BUCKETS)
        left -= length
    return _BUCKETS


def _curve(run: Run, series: Series, buckets: int) -> dict[str, Any]:
    points = run.drawn_points(series.raw, buckets)
    curve = {
        "count": series.raw.count,
        "values": _rounded(points.values),
        "places": [_rounded(places) for places in points.places.T],
    }
    if np.any(points.counts > 1):
        means = points.sums[points.counts > 0] / points.counts[points.counts > 0]
        curve.update(counts=points.counts.tolist(), means=_rounded(means))
    return curve


def _axes_and_events(run: Run, axes: list[str]) -> dict[str, Any]:
    """Return for each of the page's axes which of the run's it is, or -1; and the run's events."""
    events = [
        {"kind": event.kind, "text": printable(event.text), "places": _rounded(np.array(places))}
        for event, places in run.events()
    ]
    own = [run.axes.index(axis) if axis in run.axes else -1 for axis in axes]
    return {"axes": own, "events": events}


def _rounded(values: Any) -> list[float | None]:
    """Return short numbers, with enough digits to show how they vary, or None if not drawable."""
    drawable = is_drawable(values)
    drawn = values[drawable]
    size = float(np.abs(drawn).max(initial=0))
    if size < 2**53 and np.all(drawn == drawn.round()):
        numbers = drawn.astype(np.int64).tolist()
    else:
        low, middle, high = np.percentile(drawn, [25, 50, 75])  # which a spike does not move
        spread = float(high - low or np.ptp(drawn) or size)
        digits = 6 + round(math.log10(min(max(abs(float(middle)) / spread, 1), 1e11)))
        numbers = [float(f"{value:.{digits}g}") for value in drawn.tolist()]
    short = iter(numbers)
    return [next(short) if is_drawn else None for is_drawn in drawable.tolist()]
