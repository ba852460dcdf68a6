"""Each check keeps the device busy while it records, so that a copy which races is caught."""

from __future__ import annotations

import math
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any, Callable, Sequence

import numpy as np

from stepsignal.actions.resume import Resume
from stepsignal.actions.snapshot import Snapshot
from stepsignal.sinks.history import History
from stepsignal.testing.check.rig import Rig
from stepsignal.tracker import Tracker
from stepsignal.triggers.position import AtEnd

_STEPS, _WINDOW = 20, 6
_EDGES = (0.1, 1e-30, -3e38, math.inf, math.nan)


class CheckFailed(Exception):
    pass


def values_are_exact(rig: Rig) -> None:
    known = _known_values()
    expected = [{name: known[name][step].tolist() for name in known} for step in range(_STEPS)]
    _compare(_record_known(rig, overlap=False), expected)


def an_overwritten_value_is_kept(rig: Rig) -> None:
    history, work = History(), rig.long_work()[0]
    cells = {"loss": np.zeros((), np.float32), "array": np.zeros(3, np.float32)}
    cells = {name: rig.cell(array) for name, array in cells.items()}
    with Tracker([history], flush_every=_WINDOW) as tracker:
        for _ in range(_STEPS):
            work()
            tracker.record(cells)
            cells = {name: rig.overwrite(cell) for name, cell in cells.items()}
    expected = [{"loss": float(step), "array": [float(step)] * 3} for step in range(_STEPS)]
    _compare(_rows(history), expected)


def overlap_gives_the_same_rows(rig: Rig) -> None:
    _compare(_record_known(rig, overlap=True), _record_known(rig, overlap=False))


def a_resume_repeats_the_draws(rig: Rig) -> None:
    whole, parts = History(), History()
    rig.record_draws(partial(Tracker, [whole], total_steps=6), seed=1)
    with TemporaryDirectory() as folder:
        for seed, total in ((1, 3), (2, 6)):  # only the snapshot can undo the second seed
            callbacks = [parts, Resume(f"{folder}/last"), Snapshot(f"{folder}/last", AtEnd())]
            rig.record_draws(partial(Tracker, callbacks, total_steps=total), seed)
    if len(set(whole.window()["loss"].tolist())) < 6:
        raise CheckFailed("the device draws the same number twice in six steps")
    _compare(_rows(parts), _rows(whole))


CHECKS: dict[str, Callable[[Rig], None]] = {
    "Values are exact": values_are_exact,
    "A value overwritten after `record` is kept": an_overwritten_value_is_kept,
    "`overlap` gives the same rows": overlap_gives_the_same_rows,
    "A resume repeats the random draws": a_resume_repeats_the_draws,
}


def _known_values() -> dict[str, Any]:
    """For each step. The integers have more digits than float32 holds."""
    steps = np.arange(_STEPS, dtype=np.int32)
    return {
        "loss": (1 / (steps + 3)).astype(np.float32),
        "edge": np.resize(np.array(_EDGES, np.float32), _STEPS),
        "half": (steps / 7).astype(np.float16),
        "count": steps + np.int32(123456789),
        "flag": steps % 3 == 0,
        "array": np.linspace(0, 1, _STEPS * 6, dtype=np.float32).reshape(_STEPS, 2, 3),
    }


def _record_known(rig: Rig, overlap: bool) -> list[dict[str, Any]]:
    known, history, work = _known_values(), History(), rig.long_work()[0]
    rows = [
        {name: rig.put(np.array(known[name][step])) for name in known} for step in range(_STEPS)
    ]
    with Tracker([history], flush_every=_WINDOW, overlap=overlap) as tracker:
        for row in rows:
            work()
            tracker.record(row)
    return _rows(history)


def _rows(history: History) -> list[dict[str, Any]]:
    window = history.window()
    return [
        {name: np.asarray(row.get(name)).tolist() for name in window.names} for row in window.rows()
    ]


def _compare(found: Sequence[dict[str, Any]], expected: Sequence[dict[str, Any]]) -> None:
    if len(found) != len(expected):
        raise CheckFailed(f"{len(found)} rows came, and not {len(expected)}")
    for step, (row, right) in enumerate(zip(found, expected), 1):
        for name in right:
            if repr(row.get(name)) != repr(right[name]):  # so that NaN equals NaN, and 1 not True
                raise CheckFailed(f"at step {step}, {name} is {row.get(name)}, not {right[name]}")
