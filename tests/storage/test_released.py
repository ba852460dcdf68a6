"""What release 0.2.0 stored without a framework. It wrote each sample with the code here."""

import json
import shutil

import numpy as np
import pytest

import stepsignal as ss
from helpers import DictControls
from released import SAMPLES
from stepsignal.storage.runfile.meta import read_meta

OF_0_2 = SAMPLES / "0.2"
SCORES = (5, 2, 4, 6, 1, 7)


def train(callbacks, steps, controls=None, state=None):
    """Each second step is validated. Return the tracker."""
    controls = controls or DictControls(weight=0, lr=1.0)
    config = {"lr": 1.0, "model": {"depth": 2}, "api_key": "hunter2"}
    tracker = ss.Tracker(callbacks, controls=controls, total_steps=steps, config=config)
    if state is not None:
        tracker.load_state_dict(state)
    with tracker:
        for _ in tracker.epochs(3):
            for _ in tracker.steps(range(4), skip_done=True):
                controls.state["weight"] += 1
                tracker.state["seen"] = tracker.state.get("seen", 0) + 8
                tracker.record(loss=1 / (tracker.step + 1), tokens=8, parts=np.arange(2))
                if tracker.step % 2 == 0:
                    tracker.report(val=SCORES[tracker.step // 2 - 1], note=ss.Text("é"))
    return tracker


def with_every_kind_of_state(*more):
    monitors = ss.Total("tokens"), ss.MovingMean("loss", 3), ss.Averages("loss")
    triggers = ss.Spike(), ss.Below("loss", 0.3), ss.Every(20, of="tokens/total")
    watching = [ss.Decay("lr", 1.0, trigger) for trigger in triggers]
    return [*monitors, *watching, ss.Decay("lr", 0.5, ss.Stalled("val", 2, mode="min")), *more]


def copy_of(name, tmp_path):
    return shutil.copytree(OF_0_2 / name, tmp_path / name)


def test_a_run_file_and_its_meta_file_are_read_and_continued(tmp_path):
    folder = copy_of("run", tmp_path)
    before = read_meta(folder / "run.jsonl")
    assert before.config == {"lr": 1.0, "model": {"depth": 2}, "api_key": "***"}
    assert (before.status.state, [one["last_step"] for one in before.starts]) == (
        "finished",
        [3, 6],
    )
    tracker = train(ss.defaults(folder), 12)
    rows, after = ss.read_run(folder / "run.jsonl"), read_meta(folder / "run.jsonl")
    assert rows["loss"].tolist() == [1 / step for step in range(1, 13)]
    assert rows["parts"].tolist() == [[0, 1]] * 12
    assert ss.read_run(folder / "run.jsonl", "report")["note"].tolist() == ["é"] * 6
    assert (tracker.run_id, after.run_id, tracker.state) == (*[before.run_id] * 2, {"seen": 96})
    assert all(old.items() <= new.items() for old, new in zip(before.starts, after.starts))
    assert (after.config, len(after.starts)) == (before.config, 3)


@pytest.mark.parametrize("name", ["state-at-a-safe-point.json", "state-with-a-call-due.json"])
def test_a_tracker_state_goes_on(name):
    state = json.loads((OF_0_2 / name).read_text())
    controls = DictControls(weight=state["step"], lr=1.0)
    resumed = train(with_every_kind_of_state(), 12, controls, state)
    whole = train(with_every_kind_of_state(), 12)
    assert (resumed.run_id, resumed.state) == (state["run_id"], whole.state)
    assert resumed.controls.state == whole.controls.state == {"weight": 12, "lr": 0.5}
    np.testing.assert_equal(resumed.latest, whole.latest)


def test_the_snapshots_of_a_template_that_two_callbacks_shared_all_open(tmp_path):
    """Their triggers were `Every(3)` and `Improved("val")`, and each kept one."""
    path, controls = copy_of("shared-template", tmp_path) / "{step}", DictControls()
    best = ss.load_snapshot(path, controls)
    assert (best.step, best.latest["val"], controls.state) == (4, 2, {"weight": 4})
    history = ss.History()
    saving = ss.Snapshot(path, ss.Every(3) | ss.Improved("val", mode="min"), keep=1)
    with pytest.warns(UserWarning, match="callbacks have changed"):
        tracker = train([ss.Resume(path), saving, history], 9)
    assert (history.window().steps.tolist(), tracker.controls.state["weight"]) == ([7, 8, 9], 9)
    assert ss.load_snapshot(path, controls).step == 4


def test_a_run_that_a_callback_stopped_stays_stopped(tmp_path):
    folder = copy_of("stopped", tmp_path)
    tracker = train([*ss.defaults(folder), ss.StopWhen(ss.Stalled("val", mode="min"))], 12)
    assert (tracker.step, tracker.stop_reason) == (
        6,
        "Stalled('val', 1, mode='min') fired at step 6",
    )
