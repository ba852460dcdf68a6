"""Measures what it costs to log each step on a device.

Each round times three cases: no logging, waiting for each loss, and logging with a tracker. The
costs are ratios within a round, so a change in the machine's speed between rounds cancels out.
"""

from __future__ import annotations

from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

from stepsignal.sinks.jsonlines import JsonLines
from stepsignal.testing.check.rig import Rig, Work
from stepsignal.tracker import Tracker

ROUNDS = 9
CASE_SECONDS = 0.4


def measure_cost(rig: Rig) -> dict[str, str]:
    """Return the rows of the table that say what logging costs, by their titles."""
    work, step_seconds = rig.long_work()
    steps = max(5, int(CASE_SECONDS / step_seconds))
    cases = (
        partial(rig.time, work, steps, id),
        partial(rig.time, work, steps, rig.wait),
        partial(_time_with_tracker, rig, work, steps),
    )
    times = np.empty((ROUNDS, len(cases)))
    for number in range(ROUNDS):
        for case in np.roll(range(len(cases)), number):  # the cases take turns to go first
            times[number, case] = cases[case]()
    bare, waiting, tracked = times.T
    return {
        "A step without logging": f"{np.median(bare) / steps * 1000:.2f} ms",
        "Logging each step, against no logging": _ratio(tracked / bare),
        "Logging each step, against `float(loss)`": _ratio(tracked / waiting),
    }


def _time_with_tracker(rig: Rig, work: Work, steps: int) -> float:
    with TemporaryDirectory() as folder:
        tracker = Tracker([JsonLines(f"{folder}/run.jsonl")])
        with tracker:
            start = perf_counter()
            rig.time(work, steps, lambda loss: tracker.record(loss=loss))
            tracker.flush()
            return perf_counter() - start


def _ratio(ratios: Any) -> str:
    lower, median, upper = np.percentile(ratios, (25, 50, 75))
    return f"{median:.3f} of the time (quartiles {lower:.3f} to {upper:.3f})"
