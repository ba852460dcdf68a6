import contextlib
import json
import shutil
import subprocess

import numpy as np
import pytest

import stepsignal as ss
from helpers import DictControls, run_python
from stepsignal.storage.runfile.meta import read_meta


def train(folder, steps, *callbacks, fails=False, **options):
    callbacks = [*ss.defaults(folder, accept_changes=True), *callbacks]
    options = {"controls": DictControls(w=0), "total_steps": steps, "flush_every": 1, **options}
    with ss.Tracker(callbacks, **options) as tracker:
        for _ in tracker.steps():
            tracker.record(loss=1 / (not fails))
    return tracker


def stored(folder):
    return json.loads((folder / "run.meta.json").read_text())


def test_it_has_each_start_and_end_with_its_reason(tmp_path):
    first = train(tmp_path, 2, config={"lr": 0.1})
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, 9, fails=True)
    with pytest.warns(UserWarning, match="callbacks have changed"):
        train(tmp_path, 9, ss.StopWhen(ss.At(5)))
    meta = stored(tmp_path)
    assert (meta["version"], meta["run_id"], meta["config"]) == (1, first.run_id, {"lr": 0.1})
    assert meta["packages"]["numpy"] == np.__version__
    names = "first_step", "last_step", "total_steps", "state", "reason"
    assert [tuple(map(start.get, names)) for start in meta["starts"]] == [
        (0, 2, 2, "finished", ""),
        (2, 2, 9, "failed", "ZeroDivisionError"),
        (2, 5, 9, "finished", "At(5) fired at step 5"),
    ]
    times = [start[name] for start in meta["starts"] for name in ("started", "ended")]
    assert times == sorted(times)


@pytest.mark.parametrize("same_tracker", [False, True])
def test_evaluations_afterwards_change_neither_the_status_nor_the_config(tmp_path, same_tracker):
    path = tmp_path / "run.jsonl"
    tracker = train(tmp_path, 9, ss.StopWhen(ss.At(3)), config={"lr": 0.1})
    before = read_meta(path)
    for _ in range(3):
        other = tracker if same_tracker else ss.Tracker([ss.JsonLines(path)], config={"a": 1})
        with other.run("eval"):
            other.record(loss=1.0)
    after = read_meta(path)
    assert (after.status, after.config, after.run_id) == (before.status, {"lr": 0.1}, before.run_id)
    assert (after.status.reason, len(after.starts)) == ("At(3) fired at step 3", 2)


def test_a_script_that_evaluates_inside_a_run_of_its_own_leaves_the_status(tmp_path):
    path = tmp_path / "run.jsonl"
    train(tmp_path, 9, ss.StopWhen(ss.At(3)))
    with ss.Tracker([ss.JsonLines(path)], start_step=3) as tracker, tracker.run("eval"):
        tracker.record(loss=1.0)
    assert read_meta(path).status.reason == "At(3) fired at step 3"


def test_the_config_is_that_of_the_rows(tmp_path):
    train(tmp_path, 2, config={"lr": 0.1})
    train(tmp_path, 2, config={"lr": 0.2})
    assert stored(tmp_path)["config"] == {"lr": 0.1}
    train(tmp_path, 3, config={"lr": 0.3})
    assert stored(tmp_path)["config"] == {"lr": 0.3}
    shutil.rmtree(tmp_path / "snapshots")
    fresh = train(tmp_path, 1)
    assert (stored(tmp_path)["config"], stored(tmp_path)["run_id"]) == ({}, fresh.run_id)
    configs = [start["config"].get("lr") for start in stored(tmp_path)["starts"]]
    assert configs == [0.1, 0.2, 0.3, None]


def test_a_second_run_on_one_path_leaves_the_first_ones_rows_and_config(tmp_path):
    for rate in (0.1, 0.2):
        with ss.Tracker(ss.defaults(tmp_path, snapshot=None), config={"lr": rate}) as tracker:
            for _ in tracker.steps(range(3)):
                tracker.record(loss=rate)
    first, second = stored(tmp_path)["starts"]
    earlier = ss.read_run(tmp_path / "run.superseded.jsonl")
    assert (earlier["loss"].tolist(), first["config"]) == ([0.1] * 3, {"lr": 0.1})
    assert first["started"] <= earlier.times[0] <= earlier.times[-1] <= first["ended"]
    assert first["run_id"] != second["run_id"] == stored(tmp_path)["run_id"]


@pytest.mark.parametrize(
    ("loss", "error", "state", "reason"),
    [
        (1.0, None, "finished", ""),
        (np.nan, None, "diverged", "loss is nan at step 1"),
        (1.0, KeyError, "failed", "KeyError"),
        (1.0, KeyboardInterrupt, "interrupted", "KeyboardInterrupt"),
    ],
)
def test_it_says_how_the_run_ended(tmp_path, loss, error, state, reason):
    tracker = ss.Tracker(ss.defaults(tmp_path, snapshot=None))
    with contextlib.suppress(KeyError, KeyboardInterrupt), tracker:
        tracker.record(loss=loss)
        if error:
            raise error
    assert read_meta(tmp_path / "run.jsonl").status[:2] == (state, reason)


@pytest.mark.parametrize("text", ["", "{", "[1]", '{"mine": 1}', '{"version": 2}', "[" * 10**5])
def test_a_file_that_cannot_be_read_is_kept_and_costs_no_row(tmp_path, text, caplog):
    train(tmp_path, 2)
    (tmp_path / "run.meta.json").write_text(text)
    assert "run.meta.json" in read_meta(tmp_path / "run.jsonl").problem
    train(tmp_path, 4, config={"lr": 1})
    assert ss.read_run(tmp_path / "run.jsonl").steps.tolist() == [1, 2, 3, 4]
    assert (tmp_path / "run.meta.json.kept-1").read_text() == text
    assert (stored(tmp_path)["config"], "kept-1" in caplog.text) == ({"lr": 1}, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edited_file_loses_only_the_key_that_is_wrong(tmp_path, encoding):
    train(tmp_path, 2, config={"lr": 0.1})
    text = json.dumps({**stored(tmp_path), "starts": [5, {"state": []}]}, indent=2)
    (tmp_path / "run.meta.json").write_text(text.replace("\n", "\r\n\r\n"), encoding)
    meta = read_meta(tmp_path / "run.jsonl")
    assert (meta.config, meta.status, meta.problem) == ({"lr": 0.1}, None, "")


def test_a_file_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "run.meta.json.partial").mkdir()
    assert train(tmp_path, 3).step == len(ss.read_run(tmp_path / "run.jsonl")) == 3
    assert caplog.text.count("could not write") == 1


def test_the_hidden_status_of_version_0_1_is_read_and_then_replaced(tmp_path):
    hidden = tmp_path / ".run.jsonl.status"
    status = {"state": "interrupted", "reason": "SIGTERM", "total_steps": 7, "host": "a", "pid": 1}
    hidden.write_text(json.dumps(status))
    assert read_meta(tmp_path / "run.jsonl").status._asdict() == status
    train(tmp_path, 1)
    assert [start["reason"] for start in stored(tmp_path)["starts"]] == ["SIGTERM", ""]
    assert not hidden.exists()


def test_run_files_that_differ_in_a_number_have_a_file_each(tmp_path):
    for rate in (0.1, 0.2):
        with ss.Tracker([ss.JsonLines(tmp_path / f"lr{rate}")], config={"lr": rate}):
            pass
    assert [read_meta(tmp_path / name).config["lr"] for name in ("lr0.1", "lr0.2")] == [0.1, 0.2]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_has_the_commit_and_tells_a_killed_run(tmp_path):
    def git(*words):
        identity = "-c", "user.name=a", "-c", "user.email=a@b.example"
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "first")
    run_python(
        "import os, stepsignal as ss\nwith ss.Tracker([ss.JsonLines('run.jsonl')]): os._exit(0)",
        tmp_path,
    )
    assert stored(tmp_path)["git_commit"] == git("rev-parse", "HEAD")
    assert read_meta(tmp_path / "run.jsonl").status[:2] == ("interrupted", "its process is gone")


@pytest.mark.parametrize("background", [True, False])
def test_each_start_has_the_steps_that_it_saved(tmp_path, background):
    for last in (5, 9):
        path = tmp_path / "{step}"
        callbacks = [ss.Resume(path), ss.Snapshot(path, ss.Every(2), background=background)]
        callbacks.append(ss.JsonLines(tmp_path / "run.jsonl"))
        with ss.Tracker(callbacks, controls=DictControls(w=0), total_steps=last) as tracker:
            for _ in tracker.steps():
                tracker.record(loss=1)
    assert [start["snapshots"] for start in stored(tmp_path)["starts"]] == [[2, 4], [6, 8]]


@pytest.mark.parametrize("steps", [2, 4])
def test_the_first_step_is_that_of_a_resume_which_comes_after_training_has_begun(tmp_path, steps):
    train(tmp_path, 2)
    with ss.Tracker(ss.defaults(tmp_path), total_steps=steps) as tracker:
        tracker.begin("train", controls=DictControls(w=0))  # as an adapter brings them
        for _ in tracker.steps():
            tracker.record(loss=1)
    assert [start["first_step"] for start in stored(tmp_path)["starts"]] == [0, 2]
