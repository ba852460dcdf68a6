"""Sorts what ``stepsignal.plot`` is given into paths and runs in memory."""

from __future__ import annotations

import os
from bisect import bisect_left
from typing import Any, Dict, Iterable, Iterator, Mapping

from stepsignal.rows.table import Table, slice_rows
from stepsignal.rows.window import STEERING_PHASES, Window
from stepsignal.sinks.history import History

_Tables = Dict[str, Table]


def sort_sources(sources: Iterable[Any]) -> tuple[list[str], list[tuple[str, _Tables]]]:
    """Return the paths, and for each run in memory its label and its rows by phase."""
    paths, runs = [], []
    for label, source in _labelled(sources):
        if isinstance(source, (History, Window)):
            parts = _split_runs(_tables_of(source))
            for number, tables in enumerate(parts, 1):
                runs.append((f"{label} ({number})" if label and len(parts) > 1 else label, tables))
        elif label is not None:
            kind = type(source).__name__
            raise TypeError(f"a dict labels History sinks or windows, but {label!r} is a {kind}")
        elif isinstance(source, (str, os.PathLike)):
            paths.append(os.fspath(source))
        else:
            kind = type(source).__name__
            raise TypeError(f"plot takes paths, History sinks and windows; got a {kind}")
    if not (paths or runs):
        raise ValueError("plot has nothing to draw; give it a folder, a run file or a History")
    is_alone = len(paths) + len(runs) == 1
    return paths, [
        (label or ("" if is_alone else f"run {number}"), tables)
        for number, (label, tables) in enumerate(runs, 1)
    ]


def _labelled(sources: Iterable[Any]) -> Iterator[tuple[str | None, Any]]:
    for source in sources:
        if isinstance(source, Mapping):
            yield from ((str(label), item) for label, item in source.items())
        elif isinstance(source, (list, tuple, Iterator)):
            yield from _labelled(source)
        else:
            yield None, source


def _tables_of(source: History | Window) -> _Tables:
    if isinstance(source, History):
        return {phase: source.window(phase).table for phase in STEERING_PHASES}
    if source.phase in STEERING_PHASES:
        return {source.phase: source.table}
    # All batches of an evaluation have one training step, so they are counted instead.
    return {"train": source.table._replace(steps=range(1, len(source) + 1))}


def _split_runs(tables: _Tables) -> list[_Tables]:
    """Begin another run wherever the training steps go back, as when a `History` is used again."""
    steps, _, times, _ = tables.get("train", Table((), (), (), {}))
    restarts = [times[row] for row in range(1, len(steps)) if steps[row] <= steps[row - 1]]
    runs: list[_Tables] = [{} for _ in range(len(restarts) + 1)]
    for phase, table in tables.items():
        cuts = [0, *(bisect_left(table.times, time) for time in restarts), len(table.steps)]
        for run, start, stop in zip(runs, cuts, cuts[1:]):
            run[phase] = slice_rows(table, start, stop) if restarts else table
    return runs
