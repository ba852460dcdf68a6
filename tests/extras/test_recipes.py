"""The recipes for Optuna and for a live run. Those for exporting are beside their frameworks."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pytest

import stepsignal as ss
from forked_ranks import on_ranks
from helpers import ROOT, DictControls
from page_recipes import run_recipe
from stepsignal.cli.main import main

SWEEP = "Prune a sweep with Optuna"
LIVE = "Stop or save a run from another terminal"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Optuna


def train(callbacks, config):
    """The score at step n is (1 - lr) ** n, except that a rate of 1 diverges at step 3."""
    with ss.Tracker(callbacks, config=config, controls=DictControls(weight=0)) as tracker:
        for _ in tracker.steps(range(6)):
            tracker.record(loss=np.nan if config["lr"] == 1 and tracker.step >= 2 else 1.0)
            if tracker.step % 2 == 0:
                tracker.report({"eval/loss": (1 - config["lr"]) ** tracker.step})
    return tracker


def sweep(rates):
    study = optuna.create_study(
        study_name="sweep", storage="sqlite:///sweep.db", load_if_exists=True
    )
    for rate in rates:
        study.enqueue_trial({"lr": rate})
    return run_recipe("extending", SWEEP, train=train)["study"]


def test_a_sweep_prunes_the_trials_that_are_worse_than_the_median(capsys):
    # Optuna prunes nothing until five trials are complete. Their median rate is then 0.3.
    rates = [0.1, 0.2, 0.3, 0.4, 0.5, 0.25, 0.6, 0.05, 1.0, 0.7]
    pruned, diverged = (5, 7), 8
    study = sweep(rates)
    capsys.readouterr()
    assert main(["compare", "runs/sweep", "--by", "eval/loss", "--json"]) == 0
    ranking = json.loads(capsys.readouterr().out)
    statuses = {int(Path(run["path"]).parent.name): run["status"] for run in ranking}

    assert len(study.trials) == len(statuses) == 10
    for trial, rate in zip(study.trials, rates):
        if trial.number == diverged:
            assert trial.state.name == "PRUNED"
            assert statuses[diverged] == "diverged (loss is nan at step 3)"
            continue
        is_pruned = trial.number in pruned
        last = 2 if is_pruned else 6
        assert trial.state.name == ("PRUNED" if is_pruned else "COMPLETE")
        assert statuses[trial.number] == ("finished (pruned)" if is_pruned else "finished")
        assert trial.intermediate_values == {n: (1 - rate) ** n for n in range(2, last + 1, 2)}
        assert trial.value == (1 - rate) ** last
        assert ss.read_run(f"runs/sweep/{trial.number}").steps[-1] == last
    assert study.best_params == {"lr": 0.7}


def test_a_second_start_of_the_sweep_uses_new_folders():
    sweep([0.5] * 10)
    study = sweep([0.6] * 10)
    assert [trial.value for trial in study.trials] == [0.5**6] * 10 + [0.4**6] * 10
    assert sorted(map(int, os.listdir("runs/sweep"))) == list(range(20))


# A live run

SCRIPT = f"""
import sys

sys.path.insert(0, {str(ROOT / "tests" / "support")!r})
import stepsignal as ss
from helpers import DictControls
from page_recipes import run_recipe

controls = DictControls(weight=0)
with ss.Tracker(run_recipe("extending", {LIVE!r})["callbacks"], controls=controls) as tracker:
    for _ in tracker.steps(range(100)):
        if tracker.step + 1 in (5, 45):  # the test acts in the middle of these steps
            print(tracker.step + 1, flush=True)
            sys.stdin.readline()
        controls.state["weight"] += 1
        tracker.record(loss=1.0)
"""


def run_script(actions):
    """Run the script in another process, call each action during its step, and return the code."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], **pipes) as process:
        for line in process.stdout:
            assert last_start()["pid"] == process.pid
            actions.get(int(line), lambda: None)()
            print(file=process.stdin, flush=True)
    return process.returncode


def last_start():
    return json.loads(Path("runs/a/run.meta.json").read_text())["starts"][-1]


def saved_weights():
    """Return the weight in each snapshot, by its step."""
    files = Path("runs/a/snapshots").glob("*/model")
    return {int(file.parent.name): json.loads(file.read_text())["weight"] for file in files}


def test_kill_saves_and_a_restart_resumes():
    assert run_script({5: lambda: os.kill(last_start()["pid"], signal.SIGTERM)}) == -signal.SIGTERM
    assert (last_start()["state"], saved_weights()) == ("interrupted", {0: 0, 5: 5})

    assert run_script({}) == 0
    assert (last_start()["state"], saved_weights()) == ("finished", {5: 5, 100: 100})
    assert ss.read_run("runs/a").steps.tolist() == list(range(1, 101))


def test_one_file_saves_once_and_the_other_stops_for_good():
    assert run_script({5: Path("runs/a/SAVE").touch, 45: Path("runs/a/STOP").touch}) == 0
    assert (last_start()["state"], saved_weights()) == ("finished", {20: 20, 60: 60})
    assert {"SAVE", "STOP"}.isdisjoint(os.listdir("runs/a"))

    assert run_script({}) == 0
    assert ss.read_run("runs/a").steps[-1] == 60

    *without_stop, _ = run_recipe("extending", LIVE)["callbacks"]
    tracker = ss.Tracker(without_stop, controls=DictControls(weight=0))
    with pytest.warns(UserWarning, match="callbacks have changed"), tracker:
        tracker.record(loss=1.0)
    assert (tracker.stop_requested, ss.read_run("runs/a").steps[-1]) == (False, 61)


def test_looking_for_the_files_closes_no_window():
    history = ss.History()
    callbacks = [*run_recipe("extending", LIVE)["callbacks"], history]
    with ss.Tracker(callbacks, controls=DictControls(weight=0), flush_every=100) as tracker:
        for _ in tracker.steps(range(99)):
            tracker.record(loss=1.0)
        assert len(history.window()) == 0
    assert len(history.window()) == 99


def test_a_kill_of_one_rank_saves_both():
    def script(rank):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it lives to report
        kill = {5: lambda: os.kill(os.getpid(), signal.SIGTERM)} if rank.number == 1 else {}
        error = rank.train(run_recipe("extending", LIVE)["callbacks"], 200, kill)
        return [error, rank.tracker.step]

    assert on_ranks(script, is_sharded=False) == [["KeyboardInterrupt()", 6]] * 2
    assert sorted(os.listdir("runs/a/snapshots")) == ["0", "6"]


@pytest.mark.parametrize("is_sharded", [False, True], ids=["whole", "sharded"])
def test_two_ranks_save_and_stop_together(is_sharded):
    def script(rank):
        files = {5: Path("runs/a/SAVE").touch, 45: Path("runs/a/STOP").touch}
        callbacks = run_recipe("extending", LIVE)["callbacks"]
        error = rank.train(callbacks, 200, files if rank.number == 0 else {}, flush_every=50)
        return [error, rank.tracker.step, [name for _, name in rank.heard]]

    assert on_ranks(script, is_sharded) == [[None, 100, ["0", "20", "100"]]] * 2
