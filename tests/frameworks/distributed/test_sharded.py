"""FSDP2 on a CPU mesh, against the same training in one process with a plain model."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import stepsignal as ss
from group_contract import ranks_of, run_all
from released import SAMPLES
from stepsignal.adapters.torch import TorchControls
from stores import ToyStore

SCRIPT = Path(__file__).with_name("sharded.py")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    codes, output = run_all(ranks_of(SCRIPT, "first"), folder)
    assert codes == [0, 0], output
    return folder, output


def train_plainly(folder, *more, **options):
    runpy.run_path(str(SCRIPT))["train"](str(folder), 8, *more, **options)


def check_same_rows(folder, plain):
    found, expected = (ss.read_run(f"{one}/run.jsonl") for one in (folder, plain))
    assert found.steps.tolist() == list(range(1, 9))
    for name in ("loss", "clipped", "grad/norm", "grad/2"):
        assert found[name].tolist() == pytest.approx(expected[name].tolist(), 1e-4, nan_ok=True)


def moved_by(rank, folder, name, total):
    """Return the ranks whose files of shards this one has uploaded, and has downloaded."""
    moved = json.loads((folder / f"{name} {total} {rank}.json").read_text())
    return [sorted(int(file.split("_")[2]) for file in files) for files in moved]


@pytest.mark.parametrize("size", [1, 3])
def test_what_two_ranks_saved_resumes_on_another_number(first, size, tmp_path, monkeypatch):
    for name in ("cut", "frozen", "toy"):
        shutil.copytree(first[0] / name, tmp_path / name)
    monkeypatch.setattr(ToyStore, "root", tmp_path / "toy")
    url = "toy://bucket/cut"
    saved_at = ss.read_run(f"{url}/run.jsonl").times[3]
    if size == 1:
        train_plainly(url)
        train_plainly(tmp_path / "cut")
        train_plainly(tmp_path / "frozen", is_frozen=True)
    else:
        codes, output = run_all(ranks_of(SCRIPT, "resume", size=size), tmp_path)
        assert not any(codes), output
        # Of the 7 rows, the two ranks had 4 and 3. The three have 3, 3 and 1.
        moved = [moved_by(rank, tmp_path, "cut", 8) for rank in range(3)]
        assert moved == [[[0], [0]], [[1], [0, 1]], [[2], [1]]]
    for name in ("cut", "frozen"):
        train_plainly(tmp_path / f"whole {name}", is_frozen=name == "frozen")
        check_same_rows(tmp_path / name, tmp_path / f"whole {name}")
        times = [ss.read_run(one / name / "run.jsonl").times[3] for one in (first[0], tmp_path)]
        assert times[0] == times[1], "it started afresh"
    check_same_rows(url, tmp_path / "whole cut")
    assert ss.read_run(f"{url}/run.jsonl").times[3] == saved_at, "it started afresh"


def test_at_a_url_each_rank_moves_only_its_own_shards(first, tmp_path, monkeypatch):
    for rank in (0, 1):
        assert moved_by(rank, first[0], "same", 5) == [[rank, rank], []]
        assert moved_by(rank, first[0], "same", 8) == [[rank], [rank]]
    monkeypatch.setattr(ToyStore, "root", first[0] / "toy")
    train_plainly(tmp_path, ss.RestoreWeights(tmp_path / "{step}", ss.At(6)))
    check_same_rows("toy://bucket/same", tmp_path)
    layers = [[torch.nn.Linear(3, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)] for _ in range(2)]
    models = [torch.nn.Sequential(*own) for own in layers]
    for model, path in zip(models, ("toy://bucket/same/8", tmp_path / "8")):
        ss.load_snapshot(path, TorchControls(model=model))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_a_frozen_weight_is_left_out_unless_some_rank_has_changed_its_part(first):
    saved = torch.load(first[0] / "frozen/4/model.pt")["model"]
    assert ("0.weight" in saved, "0.bias" in saved) == (False, True)
    other = torch.nn.Sequential(torch.nn.Linear(3, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    with pytest.raises(ValueError, match="other frozen weights.* 0.weight"):
        ss.load_snapshot(first[0] / "frozen/4", TorchControls(model=other))


def test_what_two_ranks_of_release_0_2_saved_resumes(tmp_path):
    shutil.copytree(SAMPLES / "0.2/sharded", tmp_path / "cut")
    train_plainly(tmp_path / "cut")
    train_plainly(tmp_path / "whole")
    check_same_rows(tmp_path / "cut", tmp_path / "whole")
    runs = SAMPLES / "0.2/sharded/run.jsonl", tmp_path / "cut/run.jsonl"
    assert len({ss.read_run(run).times[3] for run in runs}) == 1, "it started afresh"


def test_a_rollback_takes_back_every_part(first, tmp_path):
    train_plainly(tmp_path, ss.Rollback(tmp_path / "{step}", ss.Spike()), poisoned=1)
    check_same_rows(first[0] / "rolled back", tmp_path)
    assert ss.read_run(tmp_path / "run.jsonl", "report")["rollback/to_step"].tolist() == [0]


def test_a_nan_in_another_ranks_part_is_not_saved(first):
    assert [one.name for one in (first[0] / "broken").glob("[0-9]*")] == ["4"]


def test_without_a_group_it_is_refused(first):
    assert first[1].count("the model is sharded, so every rank must save its part") == 2


def test_with_a_path_of_its_own_each_rank_saves_alone_and_loads_no_others(first, tmp_path):
    train_plainly(tmp_path)
    check_same_rows(first[0] / "apart 1", tmp_path)
    assert first[1].count("holds only another rank's part") == 1
    train_plainly(tmp_path / "frozen", is_frozen=True)
    check_same_rows(first[0] / "frozen apart 1", tmp_path / "frozen")


def test_a_rank_that_dies_in_a_save_leaves_the_last_good_one(tmp_path):
    codes, output = run_all(ranks_of(SCRIPT, "death"), tmp_path)
    assert all(codes), output
    assert [one.name for one in (tmp_path / "cut").glob("[0-9]*")] == ["4"]
    model = torch.nn.Sequential(torch.nn.Linear(3, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    assert ss.load_snapshot(tmp_path / "cut/{step}", TorchControls(model=model)).step == 4
