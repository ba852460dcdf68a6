"""The core works by itself. The `ascend` session runs this on Python 3.7."""

import gc
import json
import sys
import weakref

import pytest

import stepsignal as ss
from helpers import DictControls, run_python
from stepsignal.testing import FakeDevice

# The package's own __init__ imports more than the core, so an empty package is put in its place.
ONLY_THE_CORE = """
import importlib.util, json, sys

spec = importlib.util.find_spec("stepsignal")
sys.modules["stepsignal"] = importlib.util.module_from_spec(spec)


class Refusal:
    def find_spec(self, name, path=None, target=None):
        package, _, rest = name.partition(".")
        is_allowed = rest.partition(".")[0] in ("core", "rows", "arrays", "support")
        if package == "stepsignal" and not is_allowed:
            raise ImportError(name + " is no part of the core")


sys.meta_path.insert(0, Refusal())
"""

TRAINING = """
import numpy as np

from stepsignal.core.callback import Callback, when
from stepsignal.core.monitor import Monitor
from stepsignal.core.recorder import Recorder
from stepsignal.core.trigger import Every, Trigger

events = []


class Doubled(Monitor):
    def measure(self, tracker, window):
        return {"doubled": 2 * window["loss"]}


class Low(Trigger):
    def after_row(self, tracker, row):
        return row.get("eval/loss", 1) < 0.2


class Events(Callback):
    def on_window(self, tracker, window):
        values = {name: window[name].tolist() for name in window.names}
        events.append([window.phase, window.steps.tolist(), values])

    def on_epoch_end(self, tracker):
        events.append([tracker.phase, "epoch", tracker.epoch])


third = when(Every(3))(lambda tracker: events.append(["third", tracker.step]))
stop = when(Low())(lambda tracker: tracker.request_stop("low"))
hourly = when(Every(3600, "second"))(lambda tracker: events.append("an hour"))
with Recorder([Doubled(), Events(), third, stop, hourly], flush_every=2) as recorder:
    while not recorder.stop_requested:
        recorder.begin_epoch()
        for _ in range(3):
            recorder.add(loss=np.float32(recorder.step))
            recorder.record(loss=recorder.step + 2.0)
        with recorder.run("eval"):
            recorder.report({"eval/loss": 0.75 / recorder.step})
        recorder.end_epoch()
print(json.dumps([events, recorder.stop_reason, recorder.latest]))
"""


def test_the_recorder_runs_where_no_layer_can_be_imported(tmp_path):
    result = run_python(ONLY_THE_CORE + TRAINING, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    events, stop_reason, latest = json.loads(result.stdout)
    assert events == [
        ["train", [1, 2], {"loss": [1, 2], "doubled": [2, 4]}],
        ["third", 3],
        ["train", [3], {"loss": [3], "doubled": [6]}],
        ["report", [3], {"eval/loss": [0.25]}],
        ["eval", "epoch", 0],
        ["train", "epoch", 1],
        ["train", [4], {"loss": [4], "doubled": [8]}],
        ["third", 6],
        ["train", [5, 6], {"loss": [5, 6], "doubled": [10, 12]}],
        ["report", [6], {"eval/loss": [0.125]}],
        ["eval", "epoch", 1],
        ["train", "epoch", 2],
    ]
    assert (stop_reason, latest) == ("low", {"loss": 6, "doubled": 12, "eval/loss": 0.125})


def test_that_refusal_does_keep_the_layers_out(tmp_path):
    result = run_python(ONLY_THE_CORE + "import stepsignal.layers.resumes", tmp_path)
    assert "ImportError: stepsignal.layers is no part of the core" in result.stderr


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_no_cycle_among_the_parts_keeps_the_model_alive(tmp_path, no_collector):
    def train():
        controls = DictControls(weight=0, lr=1.0)
        callbacks = [
            *ss.defaults(tmp_path, snapshot=ss.Every(2)),
            ss.Rollback(tmp_path / "snapshots/{step}", ss.Above("loss", 10)),
            ss.Decay("lr", 0.5, ss.At(seconds=3600)),
            ss.when(ss.Every(2))(lambda tracker: controls),  # a callback often holds the model
        ]
        # The signal module of Python 3.7 makes cycles of its own.
        FakeDevice().train(ss.Tracker(callbacks, controls=controls, handle_signals=False), 4)
        return weakref.ref(controls)

    assert train()() is None


def test_the_batch_can_be_read_at_any_line_as_another_thread_may():
    tracker, seen = ss.Tracker([]), set()

    def trace(frame, event, argument):
        seen.add((tracker.phase, tracker.batch))
        return trace

    with tracker:
        tracker.record(loss=1.0)
        sys.settrace(trace)
        try:
            with tracker.run("eval"):
                pass
        finally:
            sys.settrace(None)
    assert seen == {("train", 1), ("eval", 0)}
