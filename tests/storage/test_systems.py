"""Files in use, locks and syncs. On Windows the refusals are real; elsewhere they are injected."""

import contextlib
import errno
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import stepsignal as ss
from helpers import DictControls, recorded, settle
from stepsignal.cli.follow import Follower
from stepsignal.sinks import jsonlines
from stepsignal.storage import local
from stepsignal.storage.runfile import cutting, locking, source
from stepsignal.storage.runfile.meta import read_status
from stepsignal.storage.runfile.reader import iter_rows
from stepsignal.storage.snapshots.request import Owner
from systems import IS_WINDOWS, lacking_on_windows

RUN = "run.jsonl"


@pytest.fixture(autouse=True)
def in_a_fresh_folder_without_pauses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(local, "sleep", lambda seconds: None)


def refuse(*arguments):
    raise PermissionError(errno.EACCES, "in use")


@pytest.fixture
def hold(monkeypatch):
    """Opens a file as another program would. Neither it nor its folders can then be moved."""
    held = []

    def as_on_windows(action):
        def guarded(*paths, **options):
            for path in paths:
                start = os.path.join(os.path.abspath(path), "")
                if any((file.name + os.sep).startswith(start) for file in held if not file.closed):
                    refuse()
            return action(*paths, **options)

        return guarded

    for name in () if IS_WINDOWS else ("rename", "replace", "remove"):
        monkeypatch.setattr(os, name, as_on_windows(getattr(os, name)))
    yield lambda path: held.append(io.FileIO(os.path.abspath(path))) or held[-1]
    for file in held:
        file.close()


def write(start, steps, loss, **options):
    with ss.Tracker([ss.JsonLines(RUN)], start_step=start, **options) as tracker:
        for _ in range(steps):
            tracker.record(loss=loss)


def losses(path=RUN):
    window = ss.read_run(path)
    return list(zip(window.steps.tolist(), window["loss"].tolist()))


@pytest.mark.parametrize("late_report", [False, True])
def test_a_run_resumes_while_its_files_are_open(late_report, hold):
    with ss.Tracker([ss.JsonLines(RUN)]) as tracker:
        for step in range(1, 5):
            tracker.record(loss=1)
            tracker.report(score=step)
    if late_report:  # a row that stays, behind rows that go
        with open(RUN, "a") as file:
            file.write('{"step":2,"epoch":0,"phase":"report","time":1,"score":9}\n')
    hold(RUN)
    write(2, 3, 2)
    assert losses() == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert ss.read_run(RUN, "report")["score"].tolist() == [1, 2, 9][: 2 + late_report]
    assert losses("run.superseded.jsonl") == [(3, 1), (4, 1)]
    assert sorted(os.listdir()) == [RUN, "run.meta.json", "run.superseded.jsonl"]


def test_a_reader_in_the_rows_that_are_cut_never_goes_on_in_the_new_ones(hold):
    write(0, 2000, 1)
    hold(RUN)
    rows = iter_rows(RUN)
    seen = [next(rows) for _ in range(500)]
    write(10, 2000, 2.125)
    seen += rows
    assert [(row["step"], row["loss"]) for row in seen] == [(n + 1, 1) for n in range(len(seen))]


@pytest.mark.parametrize("is_held", [False, True])
def test_watch_follows_a_resume_and_is_not_in_its_way(is_held, hold):
    write(0, 9, 1)
    with contextlib.closing(Follower(RUN, "loss")) as follower:
        follower.catch_up()
        if is_held:
            hold(RUN)
        write(2, 10, 2)
        follower.catch_up()
    assert follower.points() == (list(range(1, 13)), [1] * 2 + [2] * 10)


def test_watch_follows_a_resume_that_writes_a_torn_line_alike():
    write(0, 2, 1)
    with open(RUN, "a") as file:
        file.write('{"step":3')
    with contextlib.closing(Follower(RUN, "loss")) as follower:
        follower.catch_up()
        write(2, 1, 2)
        follower.catch_up()
    assert follower.points() == ([1, 2, 3], [1, 1, 2])


@pytest.mark.parametrize("is_freed", [True, False])
def test_rows_wait_while_the_file_cannot_be_cut(is_freed, hold, monkeypatch, caplog):
    write(0, 3, 1)
    monkeypatch.setattr(jsonlines, "RETRY_SECONDS", 0)
    reader = hold(RUN)

    def unless_cut_while_open(action, *arguments):
        is_refused = action.__name__ == "truncate" and not reader.closed
        return local.retry_while_in_use(refuse if is_refused else action, *arguments)

    monkeypatch.setattr(cutting, "retry_while_in_use", unless_cut_while_open)
    with ss.Tracker([ss.JsonLines(RUN)], start_step=1, flush_every=1) as tracker:
        for _ in range(3):
            tracker.record(loss=2)
            assert losses() == [(1, 1), (2, 1), (3, 1)]
        if is_freed:
            reader.close()
        tracker.record(loss=2)
        new = [(step, 2) for step in range(2, 6)]
        assert (losses() == [(1, 1), *new]) == is_freed
    assert caplog.text.count("new rows wait") == 1
    if is_freed:
        assert losses("run.superseded.jsonl") == [(2, 1), (3, 1)]
    else:
        assert (losses(f"{RUN}.unwritten"), os.path.getsize("run.superseded.jsonl")) == (new, 0)


def test_the_meta_file_is_kept_up_while_it_is_open(hold):
    write(0, 1, 1, config={"note": "long" * 500})
    hold("run.meta.json")
    write(1, 1, 1, config={"note": "é"})
    stored = json.loads(Path("run.meta.json").read_bytes())
    assert stored["config"] == {"note": "é"}
    assert [start["state"] for start in stored["starts"]] == ["finished"] * 2
    assert sorted(os.listdir()) == [RUN, "run.meta.json"]


def test_an_image_that_a_resume_makes_again_is_left_alone():
    for _ in range(2):
        with ss.Tracker([ss.JsonLines(RUN)]) as tracker:
            tracker.record(picture=ss.Image(np.eye(4)))
        (image,) = Path("run.media").iterdir()
        stamp = image.stat().st_mtime
        os.utime(image, (1000, 1000))
    assert stamp == 1000


def train(callbacks, steps, at):
    controls = DictControls(weight=0)
    with ss.Tracker(callbacks, controls=controls) as tracker:
        for _ in tracker.steps(range(steps), skip_done=True):
            settle(tracker)
            at.get(tracker.step, lambda: None)()  # that step's snapshot has been saved
            controls.state["weight"] += 1
            tracker.record(loss=1.0)
    return controls.state["weight"]


def saved_step(path):
    return ss.load_snapshot(path, DictControls()).step


def test_an_empty_folder_takes_the_snapshot():
    os.mkdir("last")
    train([ss.Snapshot("last", ss.Every(1))], 2, {})
    assert (saved_step("last"), os.listdir()) == (2, ["last"])


@pytest.mark.parametrize("name", ["model", "snapshot.json"])
def test_a_snapshot_in_use_stays_whole_and_is_pruned_later(name, hold, caplog):
    files = []

    def look():
        assert (sorted(os.listdir("s")), saved_step("s/1")) == (["1", "4"], 1)
        files[0].close()

    at = {1: lambda: files.append(hold(f"s/1/{name}")), 4: look}
    train([ss.Snapshot("s/{step}", ss.Every(1), keep=1)], 5, at)
    assert (os.listdir("s"), caplog.text.count("cannot be taken away yet")) == (["5"], 1)


@pytest.mark.parametrize("freed_at", [4, None])
def test_a_snapshot_whose_place_is_in_use_waits_where_resume_finds_it(freed_at, hold, caplog):
    files = []

    def callbacks():
        return [ss.Resume("last"), ss.Snapshot("last", ss.Every(1), keep=1)]

    at = {1: lambda: files.append(hold("last/model")), freed_at: lambda: files[0].close()}
    train(callbacks(), 5, at)
    assert "the new snapshot waits" in caplog.text
    assert (saved_step("last"), os.listdir() == ["last"]) == (5, bool(freed_at))
    files[0].close()
    assert train(callbacks(), 5, {0: pytest.fail, 4: pytest.fail}) == 5
    assert (saved_step("last"), os.listdir()) == (5, ["last"])


def test_a_save_that_can_be_moved_nowhere_stays_whole_until_it_can(monkeypatch, caplog):
    rename = os.rename

    def allow():
        assert (saved_step("last"), sorted(os.listdir())) == (
            2,
            ["last", "last.stepsignal-partial"],
        )
        monkeypatch.setattr(os, "rename", rename)

    at = {1: lambda: monkeypatch.setattr(os, "rename", refuse), 2: allow}
    train([ss.Snapshot("last", ss.Every(1))], 3, at)
    assert (saved_step("last"), caplog.text.count("is whole in"), os.listdir()) == (3, 1, ["last"])


def test_a_snapshot_from_after_a_spike_is_set_aside_once_it_can_be(monkeypatch, caplog):
    rename, refusing = os.rename, [True]
    monkeypatch.setattr(
        os, "rename", lambda old, new: refuse() if refusing and "kept" in new else rename(old, new)
    )
    store = ss.Snapshot("s/{step}", ss.Every(1))

    def give_up():
        second = store._series._saver.storage.find(os.path.abspath("s/2"))
        store._series._saver.discard_steps(Owner(second.run_id, inherits=False), 2, 2)

    train([store], 4, {2: give_up, 3: refusing.clear})
    assert sorted(os.listdir("s")) == ["1", "2.kept-1", "3", "4"]
    assert caplog.text.count("cannot be taken away yet") == 1


def test_every_file_is_synced_before_the_old_snapshot_goes(monkeypatch):
    synced, sync_file, remove, checked = set(), local.sync_file, os.remove, []

    def note(descriptor):
        sync_file(descriptor)
        synced.add(os.fstat(descriptor).st_ino)

    def check(path):
        if os.path.basename(path) == "model":
            checked.append({file.stat().st_ino for file in Path("s/2").iterdir()} <= synced)
        remove(path)

    monkeypatch.setattr(local, "sync_file", note)
    monkeypatch.setattr(os, "remove", check)
    train([ss.Snapshot("s/{step}", ss.Every(1), keep=1)], 2, {})
    assert checked == [True]


@pytest.mark.parametrize(("error", "calls"), [(0, ["full"]), (errno.EINVAL, ["full", "fsync"])])
def test_macos_is_asked_for_a_full_sync(error, calls, monkeypatch):
    def full(descriptor, command):
        seen.append(command)
        if error:
            raise OSError(error, "a network drive")

    seen = []
    monkeypatch.setattr(local, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(local, "fcntl", SimpleNamespace(fcntl=full, F_FULLFSYNC="full"), False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append("fsync"))
    local.sync_file(0)
    assert seen == calls


WRITER = """
import sys, stepsignal as ss
with ss.Tracker([ss.JsonLines("run.jsonl")], flush_every=1) as tracker:
    tracker.record(loss=1)
    print(flush=True)
    sys.stdin.read()
"""


def test_a_live_writer_keeps_out_writers_alone_and_a_dead_one_nobody():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER], **pipes) as writer:
        writer.stdout.readline()
        assert (read_status(RUN).state, losses()) == ("running", [(1, 1)])
        with pytest.raises(RuntimeError, match="being written by another run"):
            write(1, 1, 2)
        writer.kill()
    assert read_status(RUN)[:2] == ("interrupted", "its process is gone")
    write(1, 1, 2)
    assert losses() == [(1, 1), (2, 2)]


@lacking_on_windows("flock")
def test_a_writer_of_an_earlier_release_and_ours_exclude_each_other(monkeypatch):
    import fcntl

    monkeypatch.setattr(locking, "STALE_LOCK_SECONDS", 0)

    with open(RUN, "a") as earlier:
        with ss.Tracker([ss.JsonLines(RUN)]), pytest.raises(BlockingIOError):
            fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(RuntimeError, match="another run has it open, or an NFS .* was lost"):
            write(0, 1, 1)


@lacking_on_windows("flock")
@pytest.mark.parametrize("is_alive", [False, True])
def test_another_machines_lock_is_waited_for_unless_rows_come(is_alive, monkeypatch, caplog):
    import fcntl

    write(0, 1, 1)
    with open(RUN, "a", buffering=1) as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        monkeypatch.setattr(
            locking, "sleep", lambda _: other.write("\n") if is_alive else other.close()
        )
        refusal = pytest.raises(RuntimeError, match="being written by another run")
        with refusal if is_alive else contextlib.nullcontext():
            write(1, 1, 2)
    assert losses() == [(1, 1), (2, 2)][: 2 - is_alive]
    assert "perhaps by a machine that was lost" in caplog.text


def test_a_reader_that_a_mandatory_lock_keeps_out_raises(monkeypatch):
    class Locked(io.FileIO):
        read = readinto = refuse

    write(0, 3, 1)
    monkeypatch.setattr(source, "io", SimpleNamespace(FileIO=Locked))
    with pytest.raises(PermissionError):
        ss.read_run(RUN)


@pytest.mark.skipif(sys.version_info < (3, 8), reason="needs audit hooks")
def test_the_writer_never_opens_its_locked_file_again():
    code = """
import sys, stepsignal as ss
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith("run.jsonl")
                 and print(args[1]))
with ss.Tracker([ss.JsonLines("run.jsonl")], start_step=1) as tracker:
    tracker.record(loss=2)
"""
    write(0, 3, 1)
    modes = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (modes, losses()) == (["a+"], [(1, 1), (2, 2)])


def test_integers_have_64_bits():
    write(0, 3, 2 * 10**9)
    lists = recorded({"counts": [2 * 10**9] * 3})["counts"]
    assert (ss.read_run(RUN)["loss"].sum(), lists.sum()) == (6 * 10**9, 6 * 10**9)


def test_the_clock_of_rows_is_the_systems_and_tells_them_apart():
    before = time.time()
    times = recorded(*[{}] * 20).times
    assert before - 0.1 < times[0] < time.time() + 0.1
    assert len(set(times)) == 20


def test_what_is_written_is_utf_8_with_line_feeds_and_any_console_can_show_it():
    callbacks = [ss.JsonLines(RUN), ss.Snapshot("s", ss.AtEnd())]
    with ss.Tracker(callbacks, controls=DictControls(), config={"模型": "é"}) as tracker:
        tracker.record({"模型": "é"})
    for path in (RUN, "run.meta.json", "s/snapshot.json"):
        text = Path(path).read_bytes().decode()
        assert ("\r" in text, "模型" in str(json.loads(text))) == (False, True)
    command = [sys.executable, "-m", "stepsignal", "summary", RUN]
    shown = subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "cp1252"})
    assert "\\u6a21\\u578b" in shown.decode("cp1252")
