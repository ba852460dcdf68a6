"""Checks that values arrive from a device unchanged, and that a resume repeats its random draws.

The checks of values keep the device busy while they record, to catch a copy that races with it.
"""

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

_STEPS = 20
_WINDOW = 6
_EDGE_CASES = (0.1, 1e-30, -3e38, math.inf, math.nan)


class CheckFailed(Exception):
    """A check ran, and the device gave a wrong result."""


def values_are_exact(rig: Rig) -> None:
    known = _known_values()
    expected = [{name: known[name][step].tolist() for name in known} for step in range(_STEPS)]
    _compare(_record_known(rig, overlap=False), expected)


def an_overwritten_value_is_kept(rig: Rig) -> None:
    history = History()
    work, _ = rig.long_work()
    zeros = {"loss": np.zeros((), np.float32), "array": np.zeros(3, np.float32)}
    variables = {name: rig.variable(array) for name, array in zeros.items()}
    with Tracker([history], flush_every=_WINDOW) as tracker:
        for _ in range(_STEPS):
            work()
            tracker.record(variables)
            variables = {name: rig.overwrite(variable) for name, variable in variables.items()}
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
    """Return each name's values for all steps. The integers have more digits than float32 holds."""
    steps = np.arange(_STEPS, dtype=np.int32)
    return {
        "loss": (1 / (steps + 3)).astype(np.float32),
        "edge": np.resize(np.array(_EDGE_CASES, np.float32), _STEPS),
        "half": (steps / 7).astype(np.float16),
        "count": steps + np.int32(123456789),
        "flag": steps % 3 == 0,
        "array": np.linspace(0, 1, _STEPS * 6, dtype=np.float32).reshape(_STEPS, 2, 3),
    }


def _record_known(rig: Rig, overlap: bool) -> list[dict[str, Any]]:
    """Record the known values from the device, and return the rows that arrive."""
    known = _known_values()
    history = History()
    work, _ = rig.long_work()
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
            # Comparing the texts makes NaN equal to NaN, and 1 different from True.
            if repr(row.get(name)) != repr(right[name]):
                raise CheckFailed(f"at step {step}, {name} is {row.get(name)}, not {right[name]}")
