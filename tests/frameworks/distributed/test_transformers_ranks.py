"""Hugging Face's Trainer on several ranks: signals, and sharded models."""

import json
import runpy
import shutil
import signal
from pathlib import Path

import pytest
import transformers

import stepsignal as ss
from group_contract import ranks_of, run_all
from helpers import timeless

SCRIPT = Path(__file__).with_name("transformers_ranks.py")


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder, saved = tmp_path_factory.mktemp("transformers"), []
    for scenario in ("to_one", "to_all", "to_the_end"):
        codes, output = run_all(ranks_of(SCRIPT, scenario), folder)
        assert codes == [0 if scenario == "to_the_end" else -signal.SIGTERM] * 2, output
        manifest = json.loads((folder / "preempted/last/snapshot.json").read_text())
        saved.append(manifest["tracker"]["step"])
    return folder, saved


def test_sigterm_to_one_rank_and_then_to_all_is_resumed_exactly(two):
    assert two[1] == [4, 8, 15]
    for phase in ("train", "report"):
        runs = [ss.read_run(two[0] / name / "run.jsonl", phase) for name in ("preempted", "whole")]
        assert timeless(runs[0]) == timeless(runs[1])


@pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "is_distributed_loading_by_transformers"),
    reason="only transformers' own sharding runs on the CPU, and this release has none",
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [1, 3])
def test_a_sharded_snapshot_resumes_on_another_number_of_ranks(two, size, tmp_path):
    shutil.copytree(two[0] / "cut", tmp_path / "cut")
    assert list(tmp_path.glob("cut/last/*.shards"))
    steered = runpy.run_path(str(SCRIPT))["steered"]
    if size == 1:
        steered(str(tmp_path / "cut"), 3, is_sharded=False)
    else:
        codes, output = run_all(ranks_of(SCRIPT, "three", size=size), tmp_path)
        assert not any(codes), output
    steered(str(tmp_path / "plain"), 3, is_sharded=False)
    for phase, names in (("train", ("loss", "lr", "grad/norm")), ("report", ("eval/loss",))):
        found, whole = (
            ss.read_run(tmp_path / one / "run.jsonl", phase) for one in ("cut", "plain")
        )
        for name in names:
            assert found[name].tolist() == pytest.approx(whole[name].tolist(), 1e-3)
    times = [ss.read_run(one / "cut/run.jsonl").times[4] for one in (two[0], tmp_path)]
    assert times[0] == times[1], "it started afresh"
