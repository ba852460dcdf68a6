import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stepsignal as ss
from helpers import ROOT, run_python


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(path, rows, **config):
    with ss.Tracker([ss.JsonLines(path)], config=config) as tracker:
        for row in rows:
            tracker.record(row)
            tracker.report({"eval/score": tracker.step / 10})


def test_a_window_keeps_each_value_in_its_row():
    first = {"loss": 0.5, "count": 1, "hash": 2**60 + 1, "grid": np.eye(2), "flag": True}
    second = {"loss": np.inf, "count": 2, "note": "NaN", "grid": np.eye(2)}
    train("run.jsonl", [first, second])
    window = ss.read_run("run.jsonl")
    frame = window.to_pandas()
    assert list(frame) == ["step", "epoch", "phase", "time", *first, "note"]
    assert (frame["loss"].dtype, frame["count"].dtype) == (np.float64, np.int64)
    np.testing.assert_equal([row.dropna().to_dict() for _, row in frame.iterrows()], window.rows())
    frame.loc[0, "loss"] = 9
    assert window["loss"][0] == 0.5
    assert ss.read_run("run.jsonl", "eval").to_pandas().shape == (0, 4)


def test_many_runs_are_one_frame_with_their_configs():
    train("runs/a.jsonl", [{"loss": 3}, {"loss": 2}], optimizer={"lr": 0.1}, sizes=[1, 2])
    train("runs/b.jsonl", [{"loss": 1, "run": "mine"}], optimizer={"lr": 0.2})
    train("runs/empty.jsonl", [])
    nan = np.nan
    expected = {
        "run": [str(Path("runs/a.jsonl"))] * 4 + [str(Path("runs/b.jsonl"))] * 2,
        "step": [1, 1, 2, 2, 1, 1],
        "epoch": [0] * 6,
        "phase": ["train", "report"] * 3,
        "loss": [3, nan, 2, nan, 1, nan],
        "eval/score": [nan, 0.1, nan, 0.2, nan, 0.1],
        "run_": [nan] * 4 + ["mine", nan],
        "config/optimizer.lr": [0.1] * 4 + [0.2] * 2,
        "config/sizes": [[1, 2]] * 4 + [nan] * 2,
    }
    frame = ss.read_runs(Path("runs")).drop(columns="time")
    pd.testing.assert_frame_equal(frame, pd.DataFrame(expected), check_dtype=False)
    assert frame["step"].dtype == np.int64


def test_a_damaged_run_is_a_warning_in_a_folder_and_an_error_by_name():
    for run in "ab":
        train(f"runs/{run}.jsonl", [{"loss": 1}])
    with open("runs/b.jsonl", "a") as file:
        file.write("oops\n")
    with pytest.warns(UserWarning, match="b.jsonl, line 3"):
        assert set(ss.read_runs("runs")["run"]) == {str(Path("runs/a.jsonl"))}
    with pytest.raises(ValueError, match="b.jsonl, line 3"):
        ss.read_runs("runs/a.jsonl", "runs/b.jsonl")
    with pytest.raises(TypeError, match=r"read_runs\(\*files\)"):
        ss.read_runs(["runs"])


def test_run_files_of_the_first_release_are_read():
    paths = sorted((ROOT / "tests" / "samples").rglob("*.jsonl"))
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    frame = ss.read_runs(ROOT / "tests" / "samples")
    assert len(frame) == sum(row["phase"] in ("train", "report") for row in rows)


def test_without_pandas_the_extra_is_named(tmp_path):
    code = "import sys, stepsignal; sys.modules['pandas'] = None; stepsignal.read_runs('.')"
    assert 'pip install ".[pandas]"' in run_python(code, tmp_path).stderr
