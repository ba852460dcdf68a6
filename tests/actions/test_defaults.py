import math
import os

import pytest

import stepsignal as ss
from helpers import DictControls


def train(folder, losses, **options):
    controls = DictControls(w=0)
    with ss.Tracker(ss.defaults(folder, **options), controls=controls, flush_every=1) as tracker:
        for loss in tracker.steps(losses):
            controls.state["w"] += 1
            tracker.record(loss=loss)
            tracker.report(score=loss)
    return tracker


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 3)])
@pytest.mark.parametrize("name", ["plain", "{'lr': 0.1} [a]", "rank{rank}"])
def test_a_run_is_kept_and_measured(tmp_path, name, mode, best):
    train(tmp_path / name, [2.0, 1.0, 3.0, 2.5], best="score", mode=mode)
    (folder,) = tmp_path.iterdir()
    assert folder.name == name.replace("{rank}", "0")
    assert sorted(os.listdir(folder)) == ["best", "run.jsonl", "run.meta.json", "snapshots"]
    assert sorted(os.listdir(folder / "snapshots")) == ["0", "4"]
    assert "speed/steps_per_second" in ss.read_run(folder / "run.jsonl")
    folder.rename(tmp_path / "moved")
    assert ss.load_snapshot(tmp_path / "moved/best", DictControls(w=0), False).step == best


def test_it_resumes_and_keeps_so_many(tmp_path, capsys):
    options = {"snapshot": ss.Every(1), "keep": 3}
    with pytest.raises(TypeError):
        train(tmp_path, [1.0, 1.0, 1.0, None, 1.0], **options)
    assert train(tmp_path, [9.0] * 5, **options).controls.state["w"] == 5
    assert ss.read_run(tmp_path / "run.jsonl")["loss"].tolist() == [1, 1, 1, 9, 9]
    assert sorted(os.listdir(tmp_path / "snapshots")) == ["3", "4", "5"]
    assert [line for line in capsys.readouterr().err.splitlines() if "resum" in line] == [
        "resuming at step 3"
    ]


@pytest.mark.parametrize(("step_seconds", "saved"), [(7, [0, 129, 258, 300]), (450, [0, 2, 4, 5])])
def test_it_saves_at_the_start_every_15_minutes_and_at_the_end(
    tmp_path, monkeypatch, step_seconds, saved
):
    now = [0.0]
    for clock in ("groups.process_group.monotonic", "core.recorder.time", "core.windows.time"):
        monkeypatch.setattr(f"stepsignal.{clock}", lambda: now[0])
    options = {"controls": DictControls(w=0), "flush_every": 1000, "total_steps": saved[-1]}
    with ss.Tracker(ss.defaults(tmp_path, keep=9), **options) as tracker:
        for _ in tracker.steps():
            now[0] += step_seconds
            tracker.record(loss=1.0)
    assert sorted(map(int, os.listdir(tmp_path / "snapshots"))) == saved


def test_a_nan_stops_it(tmp_path):
    assert train(tmp_path, [1.0, math.nan, 1.0]).stop_reason == "loss is nan at step 2"


def test_without_snapshots_it_needs_no_controls(tmp_path):
    with ss.Tracker(ss.defaults(tmp_path, snapshot=None)) as tracker:
        tracker.record(loss=1.0)
    assert sorted(os.listdir(tmp_path)) == ["run.jsonl", "run.meta.json"]


def test_without_controls_the_error_names_both_remedies(tmp_path):
    tracker = ss.Tracker(ss.defaults(tmp_path))
    with pytest.raises(Exception, match="controls.*snapshot=None"), tracker:
        tracker.record(loss=1.0)


@pytest.mark.parametrize("options", [{"mode": "high"}, {"keep": 0}, {"snapshot": "1"}, {"best": 1}])
def test_bad_options_are_refused_at_once(tmp_path, options):
    with pytest.raises((TypeError, ValueError)):
        ss.defaults(tmp_path, **options)
    assert not os.listdir(tmp_path)
