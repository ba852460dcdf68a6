"""A disk with room for only so many snapshots, and a resume that has little room or few rights."""

import errno
import json
import os
from pathlib import Path

import pytest

import stepsignal as ss
from helpers import DictControls
from stepsignal.storage.runfile import cutting
from stepsignal.storage.snapshots import saver

PATH = "s/{step}"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def whole():
    return sorted(path.parent.name for path in Path().rglob("snapshot.json"))


class Cramped(DictControls):
    """Its write fails halfway if the disk has ``room`` models already."""

    def __init__(self, room, copies):
        super().__init__(weight=0, padding=" " * 5000)
        self.room, self.failures, self.fewest = room, 0, None
        self.stage = self.copy if copies else None

    def write(self, path, text):
        if whole() or self.fewest is not None:
            self.fewest = min(len(whole()), self.room if self.fewest is None else self.fewest)
        is_full = len(list(Path().rglob("model"))) >= self.room
        with open(path, "x") as file:  # it fails on what an earlier try has left
            file.write(text[:10] if is_full else text)
        if is_full:
            self.failures += 1
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def save(self, path):
        self.write(path, json.dumps(self.state))

    def copy(self):
        text = json.dumps(self.state)
        return lambda path: self.write(path, text)


def train(callbacks, controls, scores=(1,) * 6):
    with ss.Tracker(callbacks, controls=controls, total_steps=len(scores)) as tracker:
        for _ in tracker.steps():
            controls.state["weight"] += 1
            tracker.record(loss=1.0)
            tracker.report(error=scores[tracker.step - 1])


def weight_at(path):
    controls = DictControls()
    ss.load_snapshot(path, controls)
    return controls.state["weight"]


@pytest.mark.parametrize("copies", [False, True])
def test_the_snapshot_that_would_be_pruned_goes_early(copies, caplog):
    controls = Cramped(2, copies)
    train([ss.Snapshot(PATH, ss.Every(1), keep=2)], controls)
    assert (whole(), weight_at("s/5"), weight_at("s/6")) == (["5", "6"], 5, 6)
    assert (controls.failures, controls.fewest) == (1, 1)  # later saves make room beforehand
    assert caplog.text.count("short of space") == 1


def test_a_step_that_is_saved_twice_finds_room_too():
    train([ss.Snapshot(PATH, ss.Every(1) | ss.AtEnd(), keep=2)], Cramped(2, copies=True))
    assert (whole(), weight_at("s/6")) == (["6"], 6)


def test_room_is_made_before_the_disk_is_full(monkeypatch):
    controls = Cramped(2, copies=True)
    monkeypatch.setattr(saver, "free_bytes", lambda folder: 6000 * (2 - len(whole())))
    train([ss.Snapshot(PATH, ss.Every(1), keep=2)], controls)
    assert (whole(), controls.failures) == (["5", "6"], 0)


@pytest.mark.parametrize(("keep", "room"), [(1, 1), (3, 2), (None, 2)])
def test_otherwise_the_error_says_how_much_is_needed(keep, room):
    with pytest.raises(OSError, match=r"disk of s is full.* needs about [0-9.]+ kB") as caught:
        train([ss.Snapshot(PATH, ss.Every(1), keep=keep)], Cramped(room, copies=True))
    assert (caught.value.errno, sorted(os.listdir("s"))) == (errno.ENOSPC, ["1", "2"][:room])


def test_the_best_is_never_pruned_for_a_snapshot_that_may_not_come():
    saving = ss.Snapshot(PATH, ss.Improved("error") | ss.Every(1), keep=1)
    with pytest.raises(OSError, match="is full"):
        train([saving], Cramped(2, copies=True), scores=(2, 3, 1))
    assert whole() == ["1", "2"]


def test_the_best_model_takes_the_room_of_an_older_snapshot():
    usual = ss.defaults(".", snapshot=ss.Every(1), best="error")[1:]
    train(usual, Cramped(3, copies=True), scores=(3, 4, 2, 5, 1, 6))
    assert (whole(), weight_at("best")) == (["5", "6", "best"], 5)


def write(start, steps, **options):
    with ss.Tracker([ss.JsonLines("run.jsonl")], start_step=start, **options) as tracker:
        for _ in range(steps):
            tracker.record(loss=start)


def test_a_resume_cuts_the_run_file_where_it_lies(monkeypatch):
    """So it needs neither room for a copy, nor the right to change a file's mode."""
    write(0, 3000)
    before = os.stat("run.jsonl")
    monkeypatch.setattr(os, "chmod", pytest.fail)
    write(2998, 3)
    assert os.path.samestat(before, os.stat("run.jsonl"))
    assert ss.read_run("run.jsonl")["loss"].tolist() == [0] * 2998 + [2998] * 3
    assert ss.read_run("run.superseded.jsonl").steps.tolist() == [2999, 3000]


@pytest.mark.parametrize("appended", [0, 20, None], ids=["none", "some", "all"])
def test_rows_that_stay_behind_the_cut_outlast_a_kill(appended, monkeypatch):
    write(0, 4)
    with open("run.jsonl", "a") as file:
        file.write('{"step":2,"epoch":0,"phase":"report","time":1,"score":9}\n')

    class Killed(BaseException):
        pass

    def finish_cut(file, path):
        if os.path.exists("run.jsonl.staying"):
            file.write(Path("run.jsonl.staying").read_bytes().partition(b"\n")[2][:appended])
            files.update((one, one.read_bytes()) for one in Path().iterdir() if not files.get(one))
            raise Killed

    files = {}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(cutting, "finish_cut", finish_cut)
        write(2, 1)
    for path, content in files.items():  # a killed process would not have closed its run
        path.write_bytes(content)
    write(2, 1)
    assert ss.read_run("run.jsonl", "report")["score"].tolist() == [9]
    assert ss.read_run("run.jsonl")["loss"].tolist() == [0, 0, 2]
    assert not os.path.exists("run.jsonl.staying")


def test_without_room_for_the_old_rows_the_new_ones_are_kept_beside_the_file(monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(0, 4)
    monkeypatch.setattr(cutting, "append_whole", no_room)
    write(2, 3, on_sink_error="warn")
    assert ss.read_run("run.jsonl").steps.tolist() == [1, 2, 3, 4]
    assert ss.read_run("run.jsonl.unwritten").steps.tolist() == [3, 4, 5]


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_resume_says_if_the_run_file_lacks_the_snapshots_steps(is_lost, caplog):
    train(ss.defaults(".")[1:], DictControls(weight=0), scores=(1, 1))
    if is_lost:
        os.remove("run.jsonl")
    train(ss.defaults(".")[1:], DictControls(weight=0))
    assert ("resumes at step 2, but" in caplog.text) == is_lost
