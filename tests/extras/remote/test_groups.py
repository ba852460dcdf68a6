"""Two ranks that share no disk."""

import json
import os
import tempfile
from pathlib import Path

import pytest

import stepsignal as ss
from forked_ranks import on_ranks
from helpers import settle
from stepsignal.storage.remote import patience, scratch
from stores import Calls, files_at
from systems import needs_fork

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:.*fork")]
both_kinds = pytest.mark.parametrize("is_sharded", [False, True], ids=["whole", "sharded"])


def on_machines(script, is_sharded):
    def with_own_disk(rank):
        tempfile.tempdir = os.path.abspath(tempfile.mkdtemp(dir="."))
        rank.calls = Calls()
        return script(rank)

    return on_ranks(with_own_disk, is_sharded)


@both_kinds
def test_each_rank_uploads_its_own_part_and_all_hear_of_it_at_one_step(url, is_sharded):
    path = f"{url}/{{step}}"

    def script(rank):
        callbacks = [ss.Snapshot(path, ss.At([2, 4])), ss.RestoreWeights(path, ss.At(5))]
        error = rank.train(callbacks, 5)
        models = {Path(one).name for one in rank.calls.urls("write") if "/model" in one}
        return error, rank.heard, rank.model.weight, sorted(models)

    first, second = on_machines(script, is_sharded)
    assert first[:2] == second[:2]
    assert (first[0], [name for _, name in first[1]]) == (None, ["2", "4"])
    assert (first[2], second[2]) == (4, 104 if is_sharded else 4)
    assert ("model-1" in first[3], second[3]) == (False, ["model-1"] if is_sharded else [])


@pytest.mark.parametrize(("is_sharded", "cut_off"), [(False, 0), (True, 0), (True, 1)])
def test_a_failed_final_upload_is_raised_on_all_and_each_keeps_its_files(url, is_sharded, cut_off):
    def script(rank):
        patience.PATIENCE_SECONDS = 0.05
        at = {3: lambda: setattr(rank.calls, "is_down", rank.number == cut_off)}
        error = rank.train([ss.Snapshot(f"{url}/{{step}}", ss.AtEnd())], 3, at)
        scratch._clear_own_folder()
        kept = [
            json.loads(one.read_text())
            for one in Path(tempfile.tempdir).rglob("model*")
            if one.suffix == ""
        ]
        return "the store is down" in error, kept

    assert on_machines(script, is_sharded) == [[True, [3]], [True, [103] if is_sharded else []]]
    assert "3/snapshot.json" not in files_at(url)


def test_the_parts_of_a_snapshot_that_is_dropped_are_deleted(url):
    def script(rank):
        rank.model.failing = 2
        at = {3: lambda: settle(rank.tracker)}
        return rank.train([ss.Snapshot(f"{url}/{{step}}", ss.At(2))], 4, at)

    assert ["No space" in error for error in on_machines(script, is_sharded=True)] == [True] * 2
    assert [name for name in files_at(url) if not name.endswith("lease.json")] == []
