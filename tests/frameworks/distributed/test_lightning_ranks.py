"""Lightning on several ranks: signals, Slurm's requeueing, and sharded models."""

import os
import re
import runpy
import shutil
import signal
from pathlib import Path

import pytest
import torch

import stepsignal as ss
from group_contract import ranks_of, run_all
from helpers import timeless

SCRIPT = Path(__file__).with_name("lightning_ranks.py")


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    (folder / "scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    (folder / "scontrol").chmod(0o755)
    path = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    codes, output = run_all(
        [(one, {**own, **path}) for one, own in ranks_of(SCRIPT, "two")], folder
    )
    assert codes == [0, 0], output
    return folder


def ends(folder, name):
    """Of each start, the step at which both ranks ended."""
    output = (folder / "output").read_text()
    steps = [re.findall(f"{name}: rank {rank} ended at step (\\d+)", output) for rank in (0, 1)]
    assert steps[0] == steps[1]
    return list(map(int, steps[0]))


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("to all", {4}),  # the first exchange
        ("a step apart", {8}),
        ("to rank 0", {8}),
        ("to rank 1", {8}),
        ("in a validation", {5}),
        ("without a store", {5, 6, 7, 8}),  # the ranks cannot meet in the validation
        ("at an epoch's end", {5, 6, 7, 8}),
    ],
)
def test_sigterm_ends_all_ranks_on_one_step_and_the_resume_is_exact(two, name, steps):
    cut, last = ends(two, name)
    assert (cut in steps, last) == (True, 15), cut
    for phase in ("train", "report"):
        found, whole = (ss.read_run(two / one / "run.jsonl", phase) for one in (name, "whole"))
        assert timeless(found) == timeless(whole)


def test_so_it_does_in_the_first_snapshot_and_in_a_resumes_load(two):
    first, second, last = ends(two, "early")
    assert (first <= 4, first <= second <= 8, last) == (True, True, 15)
    found, whole = (ss.read_run(two / one / "run.jsonl") for one in ("early", "whole"))
    assert timeless(found) == timeless(whole)


def test_slurms_notice_gives_a_checkpoint_and_a_requeue_and_each_row_once(two):
    assert (two / "asked").read_text() == "requeue 7\n"
    saved = torch.load(two / "slurm/hpc_ckpt_1.ckpt", weights_only=True)
    assert saved["callbacks"]["TrackerCallback"]["step"] == saved["global_step"] in (4, 5)
    cut, last = ends(two, "slurm")
    assert (cut > 6, last) == (True, 15)
    rows, whole = (ss.read_run(two / name / "run.jsonl") for name in ("slurm", "whole"))
    assert rows.steps.tolist() == list(range(1, 16))
    assert rows["loss"][:4].tolist() == whole["loss"][:4].tolist()
    assert ss.read_run(two / "slurm/run.jsonl", "report").steps.tolist() == [5, 10, 15]


@pytest.mark.filterwarnings("ignore")
def test_in_one_process_the_notice_waits_for_the_steps_row(two, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{two}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    script, notice = runpy.run_path(str(SCRIPT)), {(0, "update", 3): signal.SIGUSR1}
    script["fit"]("one", [], 1, notice, environment=script["ENVIRONMENTS"].SLURMEnvironment())
    saved = torch.load("one/hpc_ckpt_1.ckpt", weights_only=True)
    assert saved["callbacks"]["TrackerCallback"]["step"] == saved["global_step"] == 4
    assert Path("asked").read_text() == "requeue 8\n"


def check_as_if_plain(folder, tmp_path):
    runpy.run_path(str(SCRIPT))["steered"](str(tmp_path / "plain"), 3, "auto")
    for phase, names in (("train", ("loss", "lr", "grad/norm")), ("report", ("eval/loss",))):
        found, whole = (
            ss.read_run(one / "run.jsonl", phase) for one in (folder, tmp_path / "plain")
        )
        for name in names:
            assert found[name].tolist() == pytest.approx(whole[name].tolist(), 1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [1, 3])
def test_a_sharded_snapshot_resumes_on_another_number_of_ranks(two, size, tmp_path):
    shutil.copytree(two / "cut", tmp_path / "cut")
    assert list(tmp_path.glob("cut/last/*.shards"))
    if size == 1:
        runpy.run_path(str(SCRIPT))["steered"](str(tmp_path / "cut"), 3, "auto")
    else:
        codes, output = run_all(ranks_of(SCRIPT, "three", size=size), tmp_path)
        assert not any(codes), output
    check_as_if_plain(tmp_path / "cut", tmp_path)
    times = [ss.read_run(one / "cut/run.jsonl").times[4] for one in (two, tmp_path)]
    assert times[0] == times[1], "it started afresh"


@pytest.mark.filterwarnings("ignore")
def test_sigterm_saves_a_sharded_model(two, tmp_path):
    assert ends(two, "preempted")[0] < 15
    assert list(two.glob("preempted/last/*.shards"))
    assert "nothing is saved" not in (two / "output").read_text()
    check_as_if_plain(two / "preempted", tmp_path)


def test_the_first_fsdp_decays_and_is_refused_a_snapshot_by_name(two):
    rates = [0.05 * 0.9**step * (0.5 if step > 1 else 1) for step in range(5)]
    assert ss.read_run(two / "decayed/run.jsonl")["lr"].tolist() == pytest.approx(rates)
    output = (two / "output").read_text()
    for label in ("Snapshot", "Resume", "GradientNorms"):
        assert output.count(f"{label} cannot work: no rank holds all that FSDPStrategy") == 2


@pytest.mark.parametrize("name", ["_signal_connector", "_sigterm_notifier_fn"])
def test_without_the_handler_of_sigterm_ranks_record_and_are_refused_a_snapshot(two, name):
    rows, whole = (ss.read_run(two / one / "run.jsonl") for one in (name, "whole"))
    assert rows["loss"].tolist() == whole["loss"][:5].tolist()
    refusals = re.findall(f"Snapshot cannot work: .*{name}_gone", (two / "output").read_text())
    assert (len(refusals), (two / "unsaved").exists()) == (2, False)
