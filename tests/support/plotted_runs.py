"""Runs for the tests of plots."""

import contextlib
import json
from pathlib import Path

import stepsignal as ss
from helpers import DictControls


def write_run(folder, rows, config=None, reports=()):
    """Write a run whose steps have these values, with some reports after the last."""
    with ss.Tracker([ss.JsonLines(f"{folder}/run.jsonl")], config=config) as tracker:
        for row in rows:
            tracker.record(row if isinstance(row, dict) else {"loss": row})
        for report in reports:
            tracker.report(report)


def write_eventful_run(folder):
    """It fails at step 25, resumes from 20, rolls back from 35 to 30, and is stopped at 47."""
    for fails_at in (25, None):
        callbacks = [
            *ss.defaults(folder, snapshot=ss.Every(10)),
            ss.Rollback(f"{folder}/snapshots/{{step}}", ss.Above("loss", 1000)),
            ss.StopWhen(ss.At(47)),
        ]
        tracker = ss.Tracker(callbacks, controls=DictControls(w=0), flush_every=1, total_steps=60)
        with contextlib.suppress(KeyError), tracker:
            for _ in tracker.steps():
                if tracker.step == fails_at:
                    raise KeyError
                tracker.record(loss=5000 if tracker.step == 34 else 99 - tracker.step)


EVENTS = [
    (10, "saved"),
    (20, "resumed"),
    (20, "saved"),
    (25, "failed (KeyError)"),
    (30, "saved"),
    (35, "rolled back to step 30"),
    (40, "saved"),
    (47, "finished (At(47) fired at step 47)"),
]


def data_of_page(path):
    text = Path(path).read_text(encoding="utf-8")
    return json.loads(text.split('type="application/json">')[1].split("</script>")[0])
