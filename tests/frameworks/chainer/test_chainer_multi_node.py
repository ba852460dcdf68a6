"""ChainerMN with two ranks on loopback."""

import json
import sys
from pathlib import Path

import pytest

import stepsignal as ss
from group_contract import run_all
from helpers import timeless

pytest.importorskip("mpi4py")

# Rank 0's. ChainerMN's first update only broadcasts, and each later one halves the weight.
LOSSES = [1, *(0.25**step for step in range(9))]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("multi_node.py")
    launcher = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-n", "2"]
    variables = {"MPIEXEC_TIMEOUT": "170", "HYDRA_IFACE": "lo"}
    codes, output = run_all([([*launcher, sys.executable, script], variables)], folder)
    assert codes == [0], output
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_in_a_group_rank_0_writes_the_mean(job):
    rows, reports = (ss.read_run(job[0] / "mean/run.jsonl", one) for one in ("train", "report"))
    assert rows["loss"].tolist() == pytest.approx([2.5 * loss for loss in LOSSES], rel=1e-5)
    assert reports["eval/loss"].tolist() == pytest.approx([2.5 * 0.25**4, 2.5 * 0.25**9], rel=1e-5)


def test_a_stop_from_one_rank_ends_both_and_they_resume_exactly(job):
    assert [rank["stopped"][0] for rank in job[1]] == [2, 2]
    assert [rank["resumed"] for rank in job[1]] == [job[1][0]["whole"]] * 2
    resumed, whole = (ss.read_run(job[0] / one / "run.jsonl") for one in ("resumed", "whole"))
    assert timeless(resumed) == timeless(whole)


def test_without_a_group_rank_0_may_have_the_extension_alone(job):
    assert [rank["chief"] for rank in job[1]] == [job[1][0]["mean"]] * 2
    assert ss.read_run(job[0] / "chief.jsonl")["loss"].tolist() == pytest.approx(LOSSES, rel=1e-5)


def test_without_a_group_each_rank_may_have_its_own_file(job):
    found = ss.read_run(job[0] / "own.1.jsonl")["loss"].tolist()
    assert found == pytest.approx([4 * loss for loss in LOSSES], rel=1e-5)


def test_a_renamed_method_of_the_optimizer_refuses_only_a_resume(job):
    assert [rank["renamed"] for rank in job[1]] == [job[1][0]["mean"]] * 2
    assert not (job[0] / "renamed").exists()
