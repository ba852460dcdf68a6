"""A store that is down or slow, and another run that takes a URL over."""

import json
import os
import re
import socket
import tempfile
import threading
import time
from pathlib import Path

import fsspec
import pytest

import stepsignal as ss
from helpers import DictControls, settle
from stepsignal.actions.stored import SnapshotManager
from stepsignal.layers.saves import Saves
from stepsignal.storage.remote import lease, patience, scratch, store
from stepsignal.storage.runfile import mirror, parts
from stores import files_at, put


@pytest.fixture(autouse=True)
def with_its_own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(scratch, "_FOLDERS", {})
    monkeypatch.setattr(mirror, "_last_closed", {})
    yield
    scratch._clear_own_folder()


def train(callbacks, last, at=None, **options):
    controls = DictControls(weight=0)
    with ss.Tracker(callbacks, controls=controls, total_steps=last, **options) as tracker:
        for _ in tracker.steps():
            controls.state["weight"] += 1
            tracker.record(loss=1.0)
            tracker.report(score=abs(tracker.step - 5))
            (at or {}).get(tracker.step, lambda tracker: None)(tracker)
    return tracker


def usual(url, every=2):
    saving = ss.Every(every, at_start=True) | ss.AtEnd()
    return ss.defaults(url, snapshot=saving, best="score", mode="min")[1:]


def weight_at(path):
    controls = DictControls()
    ss.load_snapshot(path, controls)
    return controls.state["weight"]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def until_failed(tracker):
    until(lambda: SnapshotManager.of(tracker).arrivals.is_failing)


def test_training_continues_while_a_real_server_is_down(url_in, s3, caplog):
    url = url_in("s3")
    train(usual(url), 12, {3: lambda _: s3.stop(), 10: until_failed, 11: lambda _: s3.start()})
    assert ss.read_run(url).steps.tolist() == list(range(1, 13))
    assert (weight_at(f"{url}/snapshots/{{step}}"), weight_at(f"{url}/best")) == (12, 5)
    assert {name.partition("/")[0] for name in files_at(f"{url}/snapshots")} >= {"10", "12"}
    assert caplog.text.count("the upload is tried again") == 1


def test_a_long_outage_needs_no_more_disk_than_the_kept_snapshots(url, calls, tmp_path):
    copies = []

    def count(tracker):
        until_failed(tracker)
        copies.append(len(list(tmp_path.glob("stepsignal-*/data-*"))))

    at = dict.fromkeys(range(4, 40), count)
    at.update(
        {
            2: lambda _: setattr(calls, "is_down", True),
            40: lambda _: setattr(calls, "is_down", False),
        }
    )
    train([ss.Snapshot(f"{url}/{{step}}", ss.Every(1), keep=2)], 40, at)
    assert max(copies) <= 5  # two that are kept, and those being written, uploaded and pruned
    assert {name.partition("/")[0] for name in files_at(url) if name[0] != "."} == {"39", "40"}


def test_of_the_best_models_of_an_outage_only_the_last_is_uploaded_and_first(url, calls):
    at = dict.fromkeys(range(2, 6), until_failed)
    at[1] = lambda _: setattr(calls, "is_down", True)
    at[6] = lambda tracker: (
        Saves.of(tracker).settle(tracker, False),
        setattr(calls, "is_down", False),
    )
    best = ss.Snapshot(f"{url}/best", ss.Improved("score", mode="min"))
    train([best, ss.Snapshot(f"{url}/last", ss.At(3))], 6, at)
    written = [one.split("/")[-2] for one in calls.urls("write", "snapshot.json")]
    assert (written[-1], weight_at(f"{url}/best")) == ("last", 5)
    assert len(written) <= 4  # two of the five may have been tried just when they were replaced


def test_a_store_that_never_answers_is_given_up(url_in, monkeypatch):
    url = url_in("s3")
    monkeypatch.setattr(store, "ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setitem(fsspec.config.conf["s3"], "endpoint_url", address)
        with pytest.raises(OSError, match=f"{url}/run.jsonl cannot be used.*Timeout"):
            train(usual(url), 1)


def test_no_save_waits_for_an_upload_and_none_is_pruned_before_a_newer_has_come(url, calls):
    may_upload, seen = threading.Event(), []

    def look(tracker):
        seen.append(sorted(name for name in files_at(url) if name.endswith("snapshot.json")))
        may_upload.set()

    def hold_uploads(tracker):
        settle(tracker)
        calls.before = lambda verb, url: url.endswith("/model") and may_upload.wait(30)

    train([ss.Snapshot(f"{url}/{{step}}", ss.Every(1), keep=1)], 9, {2: hold_uploads, 8: look})
    assert (seen, weight_at(f"{url}/{{step}}")) == ([["1/snapshot.json"]], 9)


def test_a_rollback_during_an_outage_loads_the_local_copy(url, calls):
    path = f"{url}/{{step}}"
    callbacks = [ss.Snapshot(path, ss.At(2)), ss.Rollback(path, ss.At(4))]
    at = {
        1: lambda _: setattr(calls, "is_down", True),
        5: lambda _: setattr(calls, "is_down", False),
    }
    assert train(callbacks, 5, at).controls.state["weight"] == 3


def test_a_local_snapshot_waits_for_the_best_model_that_its_state_names(url, calls):
    found = []

    class Heard(ss.Callback):
        def on_snapshot(self, tracker, path):
            if path.endswith("last"):
                found.append("snapshot.json" in files_at(f"{url}/best"))

    calls.before = lambda verb, url: url.endswith("/model") and time.sleep(0.1)
    best = ss.Snapshot(f"{url}/best", ss.Improved("score", mode="min"))
    train([best, ss.Snapshot("last", ss.At(1)), Heard()], 1)
    assert found == [True]


def test_a_best_model_that_cannot_be_uploaded_does_not_prevent_the_final_save(
    url, calls, monkeypatch
):
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0.05)
    with pytest.raises(OSError, match="(?s)/best is kept in .*/snapshots/4 is kept in"):
        train(usual(url, every=100), 4, {3: lambda _: setattr(calls, "is_down", True)})


def test_a_final_save_that_cannot_be_uploaded_stays_and_is_named(url, calls, monkeypatch, caplog):
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0.05)
    with pytest.raises(OSError, match="the upload has failed: .* the store is down") as caught:
        train(usual(url, every=100), 7, {6: settle, 7: lambda _: setattr(calls, "is_down", True)})
    kept = re.search(r"snapshots/7 is kept in (.*)", str(caught.value))[1]
    rows = re.search(r"newest rows of .* are only in (.*), because", caplog.text)[1]
    scratch._clear_own_folder()
    assert (weight_at(kept), len(ss.read_run(rows))) == (7, 7)

    calls.is_down = False
    for file in Path(kept).iterdir():  # as the error says
        put(f"{url}/snapshots/7/{file.name}", file.read_bytes())
    assert train(usual(url, every=100), 8).controls.state["weight"] == 8
    assert weight_at(kept) == 7


def test_a_killed_processs_copies_are_cleared_by_the_next(url, tmp_path):
    own = Path(scratch.path_of("any")).parent
    for pid in (2**22 + 1, os.getppid()):
        folder = own.with_name(own.name.replace(f"-{os.getpid()}-", f"-{pid}-"))
        for name in ("data-1", "data-2"):
            (folder / name).mkdir(parents=True)
        scratch.keep(str(folder / "data-2"))
    scratch._clear_own_folder()
    train(usual(url), 2)
    scratch._clear_own_folder()
    left = sorted(path.name for path in tmp_path.glob("stepsignal-*/data-?"))
    assert (left, len(list(tmp_path.glob("stepsignal-*-*")))) == (["data-1", "data-2", "data-2"], 2)


def as_on_another_machine(url):
    for name, content in files_at(url).items():
        if name.endswith("lease.json"):
            holder = {"id": "other", "host": "elsewhere", "machine": "other", "is_held": True}
            holder["time"] = time.time() - 60  # its clock is behind
            put(f"{url}/{name}", json.dumps({**json.loads(content), **holder}).encode())


@pytest.mark.parametrize("is_alive", [False, True])
def test_another_machines_run_is_watched_for_a_sign_of_life(is_alive, url, monkeypatch, caplog):
    train(usual(url), 2)
    as_on_another_machine(url)
    before = {name: one for name, one in files_at(url).items() if "lease" not in name}
    monkeypatch.setattr(lease, "_GONE", set())
    monkeypatch.setattr(lease, "WATCH_SECONDS", 30 if is_alive else 0.05)
    monkeypatch.setattr(lease, "sleep", lambda _: is_alive and as_on_another_machine(url))
    if is_alive:
        with pytest.raises(RuntimeError, match="another run is writing .* on elsewhere"):
            train(usual(url), 4)
        assert {name: one for name, one in files_at(url).items() if "lease" not in name} == before
    else:
        assert train(usual(url), 4).controls.state["weight"] == 4
        assert caplog.text.count("to see whether the run") == 1


def test_a_run_that_has_been_taken_for_dead_replaces_nothing(url):
    before = {}

    def named():
        wanted = ("snapshot.json", "index.json", "meta.json", "lease.json")
        return {name: one for name, one in files_at(url).items() if name.endswith(wanted)}

    def take_over(tracker):
        settle(tracker)
        (sink,) = (one for one in callbacks if isinstance(one, ss.JsonLines))
        tracker.flush()
        settle(tracker)
        sink._mirror.upload()
        as_on_another_machine(url)
        before.update(named())

    callbacks = usual(url)
    with pytest.raises(RuntimeError, match="another run is writing"):
        train(callbacks, 9, {3: take_over})
    assert named() == before


def test_a_live_run_renews_its_lease_and_uploads_its_rows(url, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.005)
    monkeypatch.setattr(mirror, "UPLOAD_SECONDS", 0.005)
    name = "run.jsonl.parts/lease.json"
    with ss.Tracker([ss.JsonLines(f"{url}/run.jsonl")], flush_every=1) as tracker:
        first = files_at(url)[name]
        for step in (1, 2):
            tracker.record(loss=1.0)
            until(lambda: "run.meta.json" in files_at(url) and len(ss.read_run(url)) == step)  # noqa: B023
        until(lambda: files_at(url)[name] != first)


def test_each_row_is_uploaded_once_and_a_resume_downloads_one_snapshot(url, calls, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 64)  # shorter than a line
    train(ss.defaults(url, snapshot=ss.Every(2), keep=3)[1:], 10)
    written = calls.urls("write", ".part")
    assert sorted(written) == sorted(f"{url}/{one}" for one in files_at(url) if ".part" in one[-5:])
    del calls.seen[:]
    train(ss.defaults(url, snapshot=ss.Every(2), keep=3)[1:], 14)
    assert [one.split("/")[-3] for one in calls.urls("download", "model")] == ["10"]
    assert not set(written) & {*calls.urls("write"), *calls.urls("read")}  # it still had the rows
    assert ss.read_run(url).steps.tolist() == list(range(1, 15))


def test_a_run_resumes_after_its_oldest_rows_have_expired(url):
    train(usual(url), 2)
    train(usual(url), 4)
    mirror._last_closed.clear()
    first = min(name for name in files_at(url) if name.endswith(".part"))
    Path("toy", url[len("toy://") :], first).unlink()
    with pytest.warns(UserWarning, match="lacks some rows"):
        assert train(usual(url), 6).step == ss.read_run(url).steps[-1] == 6
