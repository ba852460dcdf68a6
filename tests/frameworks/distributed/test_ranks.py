"""Real torchrun, with gloo on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import stepsignal as ss
from group_contract import PATHS


def launch(scenario, size, folder):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(size)]
    return subprocess.run(
        ["timeout", "240", *command, str(Path(__file__).with_name("worker.py")), scenario],
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": PATHS},
        capture_output=True,
        text=True,
    )


def common_outcome(scenario, size, folder):
    result = launch(scenario, size, folder)
    assert result.returncode == 0, result.stderr[-6000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module", params=[2, 4])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, common_outcome("plain", request.param, folder)


@pytest.mark.parametrize("overlap", [False, True])
def test_floats_are_averaged_over_the_ranks_that_have_them(run, overlap):
    folder, ranks = run
    path, size = folder / f"names-1-{overlap}.jsonl", len(ranks)
    window = ss.read_run(path)
    assert window["loss"].tolist() == [step + (size - 1) / 2 for step in range(1, 13)]
    assert (window["who"].tolist(), window[f"of{size - 1}"].tolist()) == ([0] * 12, [0.1] * 12)
    phases = [json.loads(line)["phase"] for line in path.read_text().splitlines()]
    assert phases == ["train"] * 6 + ["eval"] * 9 + ["train"] * 6


def test_rules_hold_across_ranks(run):
    folder, ranks = run[0], range(len(run[1]))
    row, reports = ss.read_run(folder / "rules.jsonl").rows()[2], folder / "rules.jsonl"
    assert row["tokens"] == sum(10 * rank + 10 for rank in ranks)
    weighted = sum(rank * (10 * rank + 5) + 5 for rank in ranks)
    assert row["loss"] == pytest.approx(weighted / row["tokens"], rel=1e-12)
    assert (row["overflow"], row["tag"]) == (True, f"rank {ranks[-1]}")
    assert row["counts"].tolist() == [len(ranks), sum(ranks)]
    late, score = ss.read_run(reports, "report").rows()
    assert (late["step"], late["late"], score["eval/accuracy"]) == (2, 1, 9 / (8 + len(ranks)))


def test_a_dtensor_is_recorded_whole(run):
    row, parts = ss.read_run(run[0] / "rules.jsonl").rows()[0], range(1, len(run[1]) + 1)
    assert (row["whole"].tolist(), row["total"]) == (list(parts), sum(parts))


def test_each_rank_resumes_its_own_noise_under_one_id(run):
    resumed, whole, *ids = zip(*(rank["own_noise"] for rank in run[1]))
    assert resumed == whole
    assert resumed[0] != resumed[1]
    assert len({*ids[0], *ids[1]}) == 1


def test_fewer_ranks_start_the_epoch_again(run):
    state = json.loads((run[0] / "halfway" / "snapshot.json").read_text())["tracker"]
    tracker = ss.Tracker()
    tracker.load_state_dict({**state, "callbacks": {}, "triggers": {}})
    with pytest.warns(UserWarning, match=f"were {len(run[1])} ranks, and now there are 1"), tracker:
        assert list(tracker.steps([0, 1, 2, 3], skip_done=True)) == [0, 1, 2, 3]


def test_there_is_one_exchange_a_window_whatever_the_names(run):
    assert {tuple(rank["names"]) for rank in run[1]} == {(3, 3, 3)}


def test_a_stop_and_a_clock_act_on_the_same_step_everywhere(run):
    assert all(rank["stop"] == [8, "rank 1 is done", [5]] for rank in run[1])


def test_an_evaluation_on_one_rank_does_not_put_off_the_exchange(run):
    assert {rank["evaluation_on_a_multiple"] for rank in run[1]} == {8}


def test_replicas_stay_identical_under_steering(run):
    weights, lr = run[1][0]["steering"]
    assert (weights, lr) == ([weights[0]] * 3, 0.025)
    assert all(rank["steering"] == [weights, lr] for rank in run[1])


def test_all_ranks_roll_back_for_one_ranks_spike_and_share_an_evaluation(run):
    size, examples = len(run[1]), 9 + (len(run[1]) > 2)
    assert all(rank["recovery"] == [6, None, 9 / examples] for rank in run[1])
    rollback, score = ss.read_run(run[0] / "recovery.jsonl", "report").rows()
    assert (rollback["step"], rollback["rollback/to_step"]) == (8, 4)
    assert (score["eval/n"], score["n/total"]) == (examples, 10 * size)


def test_ranks_that_differ_or_fail_get_an_error_and_do_not_hang(run):
    assert all("must train the same steps" in rank["uneven"] for rank in run[1])
    assert [rank["failure"] for rank in run[1]][:2] == ["RuntimeError", "ZeroDivisionError"]


def test_rank_0_writes_what_it_has_when_another_dies(tmp_path):
    assert launch("death", 2, tmp_path).returncode == 1
    assert ss.read_run(tmp_path / "run.jsonl")["loss"].tolist() == [0.5] * 4 + [0] * 2


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_trainer_joins_its_ranks_by_itself(trainer, tmp_path):
    ranks = common_outcome(trainer, 2, tmp_path)
    assert ranks[0] == ranks[1] == [6, pytest.approx(0.95**3)]
    if trainer == "transformers":
        assert ss.read_run(tmp_path / "run.jsonl", "report")["own"].tolist() == [1, 2, 3, 4, 5, 6]
    expected = [2.5 * 0.95 ** (2 * step) for step in range(6)]
    assert ss.read_run(tmp_path / "run.jsonl")["loss"].tolist() == pytest.approx(expected, rel=1e-5)
