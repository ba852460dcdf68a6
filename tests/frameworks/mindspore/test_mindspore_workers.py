"""Two workers on loopback, and what the CPU can show of sharding."""

import json
import os
import re
import sys
from pathlib import Path

import mindspore as ms
import pytest
from mindspore import nn
from mindspore.parallel.auto_parallel import AutoParallel

import stepsignal as ss
from group_contract import GroupContract, free_port, run_all
from helpers import timeless
from stepsignal.adapters.mindspore import DistributedGroup, MindSporeControls

HERE = Path(__file__).parent
LOSSES = [0.25**step for step in range(10)]  # rank 0's; each step halves the weight


def in_cluster(script, scenario):
    return [([sys.executable, HERE / "cluster.py", HERE / script, scenario], {})]


def under_msrun(script, scenario):
    folder = Path(sys.executable).parent
    workers = ["--worker_num=2", "--local_worker_num=2", "--join=True"]
    address = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    variables = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "MS_WORKER_IP": "127.0.0.1"}
    # On this signal msrun ends its workers, which would outlive a kill.
    limit = ["timeout", "--signal=INT", "170"]
    return [([*limit, folder / "msrun", *workers, *address, HERE / script, scenario], variables)]


class TestMindSpore(GroupContract):
    @staticmethod
    def commands(scenario):
        return in_cluster("contract_rank.py", scenario)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("msrun")
    codes, output = run_all(in_cluster("training_rank.py", "signal"), folder)
    # On a busy machine, the ranks check in before the window's end.
    assert len(ss.read_run(folder / "signal/run.jsonl")) in (3, 4), output
    codes, output = run_all(under_msrun("training_rank.py", "plain"), folder)
    # See `exit_code` in cluster.py. A crash before the end leaves no outcome to read.
    has_crashed = re.search(r"Error code: -(11|6)\.", (folder / "output").read_text())
    assert codes == [0] or has_crashed, output
    return folder, [json.loads((folder / f"plain.{n}.json").read_text()) for n in (0, 1)]


@pytest.mark.parametrize("name", ["whole", "graph"])
def test_with_a_plain_path_rank_0_writes_the_mean(job, name):
    losses = ss.read_run(job[0] / name / "run.jsonl")["loss"].tolist()
    assert losses == pytest.approx([2.5 * loss for loss in LOSSES], rel=1e-5)


def test_a_validation_is_the_mean_too(job):
    scores = ss.read_run(job[0] / "validated.jsonl", "report")["eval/mae"].tolist()
    assert scores == pytest.approx([1.5 * 0.5**5, 1.5 * 0.5**10], rel=1e-5)


def test_a_stop_from_one_worker_ends_both_on_one_step(job):
    stopped = {"step": 4, "weight": pytest.approx(0.5**4), "ranks": 2}
    assert [rank["stopped"] for rank in job[1]] == [stopped] * 2


@pytest.mark.parametrize("name", ["stop", "signal"])
def test_both_resume_exactly(job, name):
    assert [rank[f"after {name}"] for rank in job[1]] == [job[1][0]["whole"]] * 2
    resumed, whole = (ss.read_run(job[0] / one / "run.jsonl") for one in (name, "whole"))
    assert timeless(resumed) == timeless(whole)


@pytest.mark.parametrize("name", ["own", "formatted"])
def test_workers_with_paths_of_their_own_keep_their_own_values(job, name):
    for rank, factor in enumerate([1, 4]):
        losses = ss.read_run(job[0] / f"{name}.{rank}.jsonl")["loss"].tolist()
        assert losses == pytest.approx([factor * loss for loss in LOSSES], rel=1e-5)


@pytest.mark.parametrize("name", ["chief", "rank 0 validates", "rank 0 evaluates"])
def test_what_rank_0_does_alone_neither_hangs_nor_harms_the_gradients(job, name):
    assert job[1][0][name] == {**job[1][0]["whole"], "ranks": 1}
    assert job[1][1][name]["weight"] == pytest.approx(0.5**10, rel=1e-5)


def test_a_tracker_on_the_chief_alone_records_its_own_values(job):
    assert ss.read_run(job[0] / "chief.jsonl")["loss"].tolist() == pytest.approx(LOSSES, rel=1e-5)


def test_steering_without_a_group_is_refused_before_anything_is_written(job):
    for error, rows in (rank["ungrouped"] for rank in job[1]):
        assert re.search(r"has no group.*group=DistributedGroup\(\).*adapters.mindspore", error)
        assert rows == 0
    assert not (job[0] / "ungrouped").exists()


def test_a_model_parallel_network_is_refused_before_the_first_step(job):
    for error, rows in (rank["refusal"] for rank in job[1]):
        assert "'weight' is layerwise_parallel" in error
        assert rows == 0


def test_a_worker_that_fails_ends_while_the_other_is_in_a_gradients_collective(tmp_path):
    codes, output = run_all(in_cluster("training_rank.py", "failure"), tmp_path)
    assert codes == [1], output
    losses = ss.read_run(tmp_path / "run.jsonl")["loss"].tolist()
    assert losses[:2] == pytest.approx([2.5, 2.5 * LOSSES[1]], rel=1e-5)
    assert "ZeroDivisionError" in (tmp_path / "output").read_text()


@pytest.fixture
def two_devices():
    ms.set_auto_parallel_context(device_num=2)
    yield
    ms.reset_auto_parallel_context()


@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize("kind", ["semi_auto_parallel", "auto_parallel", "AutoParallel", "spreads"])
def test_only_a_snapshot_refuses_a_sharding(kind, tmp_path):
    network = nn.Dense(2, 2)
    optimizer = nn.AdamWeightDecay(network.trainable_params())
    if kind == "AutoParallel":
        network = AutoParallel(network, parallel_mode="semi_auto")
    elif kind == "spreads":
        optimizer.use_parallel = True  # as enable_parallel_optimizer does, on Ascend alone
    else:
        ms.set_auto_parallel_context(parallel_mode=kind)
    controls = MindSporeControls(network=network, optimizer=optimizer)
    with ss.Tracker(controls=controls) as tracker:
        tracker.record(loss=1.0)
    snapshot = ss.Snapshot(tmp_path / "last", ss.AtEnd())
    with pytest.raises(ValueError, match=f"Snapshot cannot work: .*{kind}.*ModelCheckpoint"):
        ss.Tracker([snapshot], controls=controls).begin("train")


def test_a_group_is_one_process_without_a_launcher_and_needs_init_with_one(monkeypatch):
    assert (DistributedGroup().rank, DistributedGroup().size) == (0, 1)
    monkeypatch.setenv("MS_WORKER_NUM", "2")
    with pytest.raises(RuntimeError, match=r"call mindspore.communication.init\(\)"):
        ss.Tracker(group=DistributedGroup()).begin("train")
