"""Snapshots in the background on two forked ranks, of a whole model and of a sharded one."""

import errno
import json
import math
import os
import signal
from pathlib import Path

import pytest

import stepsignal as ss
from forked_ranks import Model, on_ranks
from slow_writes import write_index
from stepsignal.staging.controls import Staged
from stepsignal.storage.snapshots import folder
from systems import needs_fork

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:.*fork")]
both_kinds = pytest.mark.parametrize("is_sharded", [False, True], ids=["whole", "sharded"])

PATH = "s/{step}"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Checked(Model):
    def copy_state(self, buffers):
        weight, text = self.weight, self.dump()
        found = {} if math.isfinite(weight) else {f"the copy of rank {self.rank}": weight}
        return Staged(lambda path: self.write(path, text), lambda: found, write_index)

    def begin_save_part(self, path, buffers):
        return self.copy_state(buffers)


def whole():
    return sorted(int(name) for name in os.listdir("s") if name.isdecimal())


@both_kinds
def test_all_ranks_hear_of_a_snapshot_at_one_step_and_resume_from_it(is_sharded):
    def first(rank):
        at = dict.fromkeys([3, 5], rank.gates.finish)
        return rank.train([ss.Resume(PATH), ss.Snapshot(PATH, ss.At(2))], 9, at), rank.heard

    def second(rank):
        return rank.train([ss.Resume(PATH), ss.Snapshot(PATH, ss.At(2))], 0), rank.model.weight

    # The ranks learn at the next exchange that a job is done, and a sharded save takes two jobs.
    assert on_ranks(first, is_sharded) == [[None, [[6 if is_sharded else 4, "2"]]]] * 2
    assert on_ranks(second, is_sharded) == [[None, 2], [None, 102 if is_sharded else 2]]
    assert not is_sharded or Path("s/2/model.index").read_text() == "0 1"


@pytest.mark.parametrize("slow", [0, 1])
def test_one_slow_part_holds_back_the_commit_and_the_pruning_but_no_step(slow):
    def script(rank):
        def look():
            if rank.number != slow:
                rank.gates.finish()
            seen.append(whole())

        seen = []
        saving = ss.Snapshot(PATH, ss.At(1) | ss.At(2), keep=1)
        return rank.train([saving], 8, dict.fromkeys(range(3, 8), look)), seen, rank.heard

    assert on_ranks(script) == [[None, [[1]] * 5, [[2, "1"], [8, "2"]]]] * 2
    assert whole() == [2]


def test_parts_are_committed_without_a_safe_point():
    def script(rank):
        saving = ss.Snapshot(PATH, ss.At(1))
        options = {"controls": rank.model, "group": rank.group, "flush_every": 1}
        with ss.Tracker([saving], **options) as tracker:
            for step in range(4):
                tracker.record()
                if step == 0:
                    tracker.safe_point()
                rank.gates.finish()
            return whole()

    assert on_ranks(script) == [[1], [1]]


@pytest.mark.parametrize(("is_sharded", "failing"), [(False, 0), (True, 0), (True, 1)])
@pytest.mark.parametrize("is_last", [False, True], ids=["midway", "before the final save"])
def test_one_ranks_failed_write_is_raised_on_all_with_its_cause(is_sharded, failing, is_last):
    def script(rank):
        rank.model.failing = 2 + 100 * failing
        saving = ss.Snapshot(PATH, ss.At(1) | ss.At(2) | ss.AtEnd(), keep=2)
        at = {} if is_last else dict.fromkeys(range(3, 9), rank.gates.finish)
        return rank.train([saving], 9, at), rank.tracker.step

    errors, steps = zip(*on_ranks(script, is_sharded))
    assert errors[failing].startswith("NoSpaceError(28, 'No space")
    assert f"rank {failing} could not write s/2: NoSpaceError(28" in errors[1 - failing]
    assert steps == (9 if is_last else 5 if is_sharded else 4,) * 2
    assert sorted(os.listdir("s")) == (["1", "9"] if is_last else ["1"])


def test_an_error_of_rank_0s_copy_is_raised_on_all_ranks_at_one_step():
    """Otherwise the others would wait for rank 0 in the collectives of their next step."""

    class Uncopyable(Checked):
        def copy_state(self, buffers):
            raise OSError("the device is lost")

    def script(rank):
        at = dict.fromkeys(range(3, 9), rank.gates.finish)
        return rank.train([ss.Snapshot(PATH, ss.At(2))], 9, at), rank.tracker.step

    errors, steps = zip(*on_ranks(script, is_sharded=False, model=Uncopyable))
    assert (["the device is lost" in error for error in errors], steps) == ([True] * 2, (4, 4))
    assert os.listdir("s") == []


def test_nan_in_one_ranks_copy_keeps_the_snapshot_from_being_saved(caplog):
    def script(rank):
        at = {4: lambda: setattr(rank.model, "weight", math.nan)} if rank.number else {}
        error = rank.train([ss.Snapshot(PATH, ss.Every(2), keep=1)], 5, at)
        return error, rank.heard, "because the copy of rank 1 holds nan" in caplog.text

    assert on_ranks(script, model=Checked) == [[None, [[4, "2"]], is_0] for is_0 in (True, False)]
    assert os.listdir("s") == ["2"]


@both_kinds
def test_a_rollback_on_all_ranks_waits_for_the_write(is_sharded):
    def script(rank):
        callbacks = ss.Snapshot(PATH, ss.Every(2)), ss.Rollback(PATH, ss.Above("val", 0))
        return rank.train(callbacks, 5, {5: lambda: rank.tracker.report(val=1)}), rank.model.weight

    assert on_ranks(script, is_sharded) == [[None, 4], [None, 104 if is_sharded else 4]]


@both_kinds
def test_load_snapshot_on_all_ranks_waits_for_the_write(is_sharded):
    def script(rank):
        at = {3: lambda: ss.load_snapshot(PATH, rank.model)}
        return rank.train([ss.Snapshot(PATH, ss.At(2))], 3, at), rank.model.weight, rank.heard

    weights = (2, 102 if is_sharded else 2)
    assert on_ranks(script, is_sharded) == [[None, weight, [[3, "2"]]] for weight in weights]


@both_kinds
def test_one_ranks_ctrl_c_waits_for_the_write_and_saves_on_all(is_sharded):
    def script(rank):
        at = {2: lambda: os.kill(os.getpid(), signal.SIGINT)} if rank.number else {}
        return rank.train([ss.Snapshot(PATH, ss.At(1) | ss.AtEnd())], 9, at), rank.heard

    assert on_ranks(script, is_sharded) == [["KeyboardInterrupt()", [[3, "1"], [3, "3"]]]] * 2


@pytest.mark.parametrize(("is_sharded", "left"), [(False, [2]), (True, [1])])
def test_when_a_rank_fails_during_a_write_a_whole_snapshot_stays(is_sharded, left):
    def fail():
        raise OSError("the data is gone")

    def script(rank):
        saving = ss.Snapshot(PATH, ss.At(1) | ss.At(2), keep=1)
        return rank.train([saving], 9, {3: fail} if rank.number else {})

    errors = on_ranks(script, is_sharded)
    assert ("another rank has failed" in errors[0], "data is gone" in errors[1]) == (True, True)
    assert whole() == left


def test_each_rank_checksums_only_its_own_files():
    def script(rank):
        read, fingerprint = [], folder._fingerprint
        folder._fingerprint = lambda file: read.append(file.name) or fingerprint(file)
        return rank.train([ss.Resume(PATH), ss.Snapshot(PATH, ss.At(1))], 2), sorted(read)

    of_rank_0 = ["model", "model.index", "rank-0.json", "rank-1.json"]
    for _ in ("save", "resume"):
        assert on_ranks(script) == [[None, of_rank_0], [None, ["model-1"]]]


@pytest.mark.filterwarnings("ignore:damaged snapshot")
@pytest.mark.parametrize("damaged", ["model", "model-1"])
def test_damage_in_one_ranks_file_makes_all_take_the_older_snapshot(damaged):
    def script(last):
        def run(rank):
            error = rank.train([ss.Resume(PATH), ss.Snapshot(PATH, ss.Every(2))], last)
            return error, rank.tracker.step, rank.model.weight

        return run

    on_ranks(script(5))
    file = Path("s/4", damaged)
    file.write_text(file.read_text().replace("4", "7"))  # its size stays
    assert on_ranks(script(0)) == [[None, 2, 2], [None, 2, 102]]


@pytest.mark.parametrize("background", [None, False])
def test_a_sharded_save_is_made_again_once_a_full_disk_has_room(background):
    class Cramped(Model):
        def write(self, path, text):
            if self.rank and len(whole()) >= 2:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(path, text)

    def script(rank):
        saving = ss.Snapshot(PATH, ss.At([1, 5, 9]), keep=2, background=background)
        return rank.train([saving], 16, dict.fromkeys(range(17), rank.gates.finish))

    assert on_ranks(script, model=Cramped) == [None, None]
    older, newer = whole()
    assert (older, newer == 9) == (5, background is False)
    weights = [json.loads(Path(f"s/{newer}/{name}").read_text()) for name in ("model", "model-1")]
    assert weights == [newer, newer + 100]


def test_an_evaluation_after_training_saves_the_best_on_rank_0_alone():
    def script(rank):
        error = rank.train([ss.Snapshot(PATH, ss.Improved("eval/loss"))], 2)
        with rank.tracker.run("eval"):
            rank.tracker.report({"eval/loss": 1.0})
        return error

    assert (on_ranks(script, is_sharded=False), whole()) == ([None, None], [2])
