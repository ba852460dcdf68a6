"""The runs that each dashboard's tests read back, from what the real library has stored."""

import json
import math
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import DictControls, contents

MARKUP = "# a *b* <script>x</script> [c](d)\r```\n| é | & |\n|-|-|"
ODD_CONFIG = {
    "lr": 0.1,
    "model": {"depth": 2, "sizes": [1, 2], "bias": True, "act": None},
    "api_key": "hunter2",
    "../top@1": "up",
    "long": "x" * 7000,
    "seed": 2**63 + 1,
}


def tracker_for(callbacks, state=None, **options):
    tracker = ss.Tracker(callbacks, flush_every=10_000, **options)
    if state:
        tracker.load_state_dict(json.loads(json.dumps(state)))
    return tracker


def train(sink, steps, state=None, scale=1, config=None, **values):
    with tracker_for([sink], state, config=config) as tracker:
        for _ in range(steps):
            tracker.record(values, loss=scale * (tracker.step + 1), note="a", grid=np.ones(2))
        state = tracker.state_dict()
        with tracker.run("eval"):
            tracker.record(loss=-1)
        tracker.report({"eval/accuracy": 0.5})
    return state


def train_on_tokens(sink, steps, state=None):
    """Ten tokens a step. A report, which lacks ``x``, comes before and after."""
    with tracker_for([sink], state) as tracker:
        tracker.report(before=1)
        for _ in range(steps):
            tracker.record(loss=tracker.step + 1, seen=10 * (tracker.step + 1))
        tracker.report(after=1)
        return tracker.state_dict()


def pixels(shade):
    return np.full((2, 3, 3), shade, np.uint8)


def media(shade):
    return {
        "image": ss.Image(pixels(shade)),
        "weights": ss.Histogram(np.arange(shade)),
        "sample": ss.Text(f"{shade}{MARKUP}"),
    }


def train_with_media(make_sink):
    """Saved at step 1, cut off after step 2, and resumed. Shades that end in 1 are the resume's."""
    with tracker_for([make_sink()]) as tracker:
        tracker.record(media(10), note="plain", grid=np.ones(2))
        state = tracker.state_dict()
        tracker.report(eval=media(50))
        tracker.record(media(20))
    with tracker_for([make_sink()], state) as tracker:
        tracker.report(eval=media(51))
        tracker.record(media(21))
        tracker.record(media(31))


def train_from_an_older_snapshot(make_sink):
    """Saved at step 2, cut off after step 4, and resumed until step 6. Each step has a report."""
    for last in (4, 6):
        saving = ss.defaults("run", snapshot=ss.At(2))
        tracker = ss.Tracker([*saving, make_sink()], total_steps=last, controls=DictControls())
        with tracker:
            for step in tracker.steps():
                tracker.record(loss=step + 1)
                tracker.report(score=step + 1)


def train_parent(sink):
    """It takes steps 1 and 2."""
    _train_until_step(2, [*ss.defaults("parent"), sink])


def train_branch(sink):
    """It takes steps 3 and 4."""
    _train_until_step(4, [*ss.defaults("branch", start_from="parent"), sink])


def _train_until_step(last, callbacks):
    with ss.Tracker(callbacks, total_steps=last, controls=DictControls()) as tracker:
        for step in tracker.steps():
            tracker.record(loss=step + 1)


def train_and_branch(sink):
    train_parent(sink)
    train_branch(sink)


#: By the state in the meta file, how a loop comes to that end.
ENDINGS = {
    "finished": lambda tracker: None,
    "interrupted": lambda tracker: signal.default_int_handler(signal.SIGINT, None),
    "failed": lambda tracker: 1 / 0,
    "diverged": lambda tracker: tracker.record(loss=math.nan),
}


def train_until(state, sink):
    tracker = ss.Tracker([*ss.defaults("run", snapshot=None), sink])
    with suppress(KeyboardInterrupt, ZeroDivisionError), tracker:
        tracker.record(loss=1.0)
        ENDINGS[state](tracker)
    assert json.loads(Path("run/run.meta.json").read_text())["starts"][-1]["state"] == state


def train_and_be_refused(make_sink):
    def start(seed):
        callbacks = [make_sink(), *ss.defaults("run")]
        with ss.Tracker(callbacks, controls=DictControls(), config={"seed": seed}) as tracker:
            tracker.record(loss=1.0)

    start(1)
    before = contents(".")
    with pytest.raises(ValueError, match="another experiment"):
        start(2)
    assert contents(".") == before
