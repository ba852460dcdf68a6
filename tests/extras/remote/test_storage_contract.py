"""What every storage does alike: a local folder, fsspec's memory, and a real S3 server."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import DictControls, settle, timeless
from stepsignal.storage.runfile.meta import read_meta
from stepsignal.storage.snapshots.opening import storage_for
from stepsignal.storage.snapshots.template import Template
from stores import files_at, put

SCORES = [5, 3, 4, 2, 6, 7, 1, 8, 9, 9, 9, 9]


@pytest.fixture(params=["local", "memory", "s3"])
def root(request, url_in):
    return url_in(request.param) + "/lr=[0.1] é"


def train(callbacks, last, at=None, **options):
    """The weight is the sum of the steps so far. Every step reports a score."""
    controls = DictControls(weight=0, lr=1.0)
    with ss.Tracker(callbacks, controls=controls, total_steps=last, **options) as tracker:
        for _ in tracker.steps():
            controls.state["weight"] += tracker.step + 1
            tracker.record(loss=(at or {}).get(tracker.step + 1, 1.0))
            tracker.report(score=SCORES[tracker.step - 1])
    return tracker


def steps_at(template):
    return [folder.position[0] for folder in storage_for(Template(template)).list().folders]


def weight_at(path):
    controls = DictControls()
    return ss.load_snapshot(path, controls).step, controls.state["weight"]


def model_file(root, step):
    (name,) = (one for one in files_at(f"{root}/{step}") if one.endswith("model"))
    return f"{root}/{step}/{name}"


def test_a_resumed_run_equals_an_uninterrupted_one(root):
    def start(name, last):
        usual = ss.defaults(f"{root}/{name}", snapshot=ss.Every(2), best="score", mode="min")
        return train(usual[2:], last, config={"seed": 1})

    first, _, whole = start("cut", 5), start("cut", 9), start("whole", 9)
    for phase in ("train", "report"):
        rows = [timeless(ss.read_run(f"{root}/{name}", phase)) for name in ("cut", "whole")]
        assert rows[0] == rows[1]
    assert ss.read_run(f"{root}/cut/run.superseded.jsonl").steps.tolist() == [5]
    assert steps_at(f"{root}/cut/snapshots/{{step}}") == [8, 6]
    assert weight_at(f"{root}/cut/snapshots/{{step}}") == (8, 36)
    assert weight_at(f"{root}/cut/best") == (7, 28)
    meta = read_meta(f"{root}/cut/run.jsonl")
    assert (meta.run_id, meta.config, len(meta.starts)) == (first.run_id, {"seed": 1}, 2)
    assert (meta.status.state, whole.run_id != first.run_id) == ("finished", True)


def test_a_finished_run_repeats_nothing(root, caplog):
    ends = []
    for _ in range(2):
        train([*ss.defaults(root)[1:], ss.when(ss.AtEnd())(ends.append)], 3)
    assert len(ends) == 1
    assert "had already finished at step 3" in caplog.text


def test_a_stop_is_obeyed_until_it_has_been_carried_out(root):
    def start(last):
        saving = [ss.Resume(f"{root}/last"), ss.Snapshot(f"{root}/last", ss.AtEnd())]
        return train([*saving, ss.StopWhen(ss.At(2))], last).step

    assert [start(9), start(4)] == [2, 4]


def test_pruning_deletes_what_the_snapshots_list_and_nothing_else(root):
    train([ss.Snapshot(f"{root}/{{step}}", ss.At([1]))], 1)
    strangers = {"1/notes.txt", "7/notes.txt", "other/snapshot.json", "notes.txt"}
    strangers.add(model_file(root, 1)[len(root) + 1 :] + ".onnx")
    for name in strangers:
        put(f"{root}/{name}", b"mine")
    path = f"{root}/{{step}}"
    train([ss.Resume(path), ss.Snapshot(path, ss.At([2, 3, 4]), keep=1)], 4)
    left = {name for name in files_at(root) if not name.startswith(("4/", ".stepsignal"))}
    assert (left, steps_at(f"{root}/{{step}}")) == (strangers, [4])


def test_a_fixed_path_holds_only_its_last_snapshot(root):
    train([ss.Snapshot(f"{root}/last", ss.Every(1), background=False)], 3)
    names = sorted(Path(name).name for name in files_at(f"{root}/last"))
    assert (names, weight_at(f"{root}/last")) == (["model", "rank-0.json", "snapshot.json"], (3, 6))


def test_the_best_by_score_are_kept_and_restored(root):
    path = f"{root}/{{epoch}}/step-{{step:03}}"
    saving = ss.Snapshot(path, ss.Improved("score", mode="min"), keep=2)
    tracker = train([saving, ss.RestoreWeights(path, ss.AtEnd())], 9)
    assert (steps_at(path), tracker.controls.state["weight"]) == ([7, 4], 28)


def test_a_damaged_snapshot_is_passed_over_and_does_not_count_as_kept(root):
    def start(last):
        path = f"{root}/{{step}}"
        return train([ss.Resume(path), ss.Snapshot(path, ss.Every(2), keep=2)], last)

    start(4)
    put(model_file(root, 4), b"x")
    with pytest.warns(UserWarning, match="damaged snapshot: .*model is missing, or is not as"):
        assert start(3).controls.state["weight"] == 6
    put(f"{root}/2/snapshot.json", b"{")
    with pytest.raises(ValueError, match="every snapshot of .* is damaged"):
        start(3)


def test_a_rollback_sets_the_ruined_snapshots_aside(root):
    path = f"{root}/{{step}}"
    callbacks = [ss.Snapshot(path, ss.Every(2)), ss.Rollback(path, ss.Above("loss", 5))]
    tracker = train(callbacks, 5, at={4: 9.0}, flush_every=1)
    assert (tracker.controls.state["weight"], steps_at(path)[-1]) == (3 + 5, 2)
    assert weight_at(path)[1] in (3, 8)


def test_another_runs_snapshot_is_moved_away_and_stays_whole(root):
    train([ss.Snapshot(f"{root}/last", ss.AtEnd())], 2)
    with pytest.warns(
        UserWarning, match="another run's snapshot; it is now .*last.kept-"
    ) as warned:
        train([ss.Snapshot(f"{root}/last", ss.AtEnd())], 3)
    kept = str(warned[0].message).partition("it is now ")[2].partition(". Any")[0]
    assert (weight_at(kept), weight_at(f"{root}/last")) == ((2, 3), (3, 6))


@pytest.mark.parametrize("keep", [None, 1])
def test_on_snapshot_comes_while_the_snapshot_is_there(root, keep):
    heard = []

    class Heard(ss.Callback):
        def on_snapshot(self, tracker, path):
            heard.append(json.loads(files_at(path)["snapshot.json"])["tracker"]["step"])

    train([ss.Snapshot(f"{root}/{{step}}", ss.Every(2), keep), Heard()], 7)
    assert heard == [2, 4, 6] or (keep and heard[-1] == 6)  # an upload may have been overtaken


def test_a_reader_in_the_same_process_waits_for_the_save(root):
    found = []
    read = ss.when(ss.At(3))(lambda tracker: found.append(weight_at(f"{root}/{{step}}")))
    train([ss.Snapshot(f"{root}/{{step}}", ss.At(2)), read], 3)
    assert found == [(2, 3)]


def test_a_branch_begins_from_a_snapshot_there(root):
    train(ss.defaults(f"{root}/a")[1:], 3)
    tracker = train(ss.defaults(f"{root}/b", start_from=f"{root}/a")[1:], 4)
    assert (tracker.controls.state["weight"], ss.read_run(f"{root}/b").steps.tolist()) == (10, [4])
    assert read_meta(f"{root}/b/run.jsonl").starts[0]["parent"]["path"] == f"{root}/a/snapshots/3"


def test_a_second_live_run_is_refused_and_changes_nothing(root):
    with ss.Tracker(ss.defaults(root)[1:], controls=DictControls(weight=7)) as first:
        first.record(loss=1.0)
        settle(first)
        for second in (ss.defaults(root), [ss.Snapshot(f"{root}/snapshots/{{step}}", ss.AtEnd())]):
            with pytest.raises(RuntimeError, match="another run"):
                train(second, 3)
    assert (weight_at(f"{root}/snapshots/{{step}}"), len(ss.read_run(root))) == ((1, 7), 1)


def test_a_refused_run_leaves_no_trace(root):
    train(ss.defaults(root)[1:], 2, config={"seed": 1})
    before = files_at(root)
    with pytest.raises(ValueError, match="another experiment"):
        train(ss.defaults(root)[1:], 4, config={"seed": 2})
    assert files_at(root) == before


def test_a_second_run_without_a_resume_keeps_the_first_ones_rows(root):
    for number, last in enumerate([4, 3, 2]):
        train([ss.JsonLines(f"{root}/run.jsonl")], last, config={"number": number})
    assert ss.read_run(root).steps.tolist() == [1, 2]
    assert ss.read_run(f"{root}/run.superseded.jsonl").steps.tolist() == [1, 2, 3, 4, 1, 2, 3]
    starts = read_meta(f"{root}/run.jsonl").starts
    assert [start["config"]["number"] for start in starts] == [0, 1, 2]


def test_images_lie_where_their_rows_say(root):
    with ss.Tracker([ss.JsonLines(f"{root}/run.jsonl")]) as tracker:
        for _ in range(2):  # the same image of the same step has the same file
            tracker.report(loss=math.nan, picture=ss.Image(np.zeros((2, 2))))
            tracker.flush()
    assert files_at(root)[ss.read_run(root, "report")["picture"][1]].startswith(b"\x89PNG")


@pytest.mark.parametrize("other_kind", ["local", "toy"])
def test_a_folder_that_was_copied_by_hand_resumes(root, url_in, other_kind):
    other = url_in(other_kind)
    train(ss.defaults(root, keep=1)[1:], 3)
    for name, content in files_at(root).items():
        put(f"{other}/{name}", content)
    assert ss.read_run(other).steps.tolist() == [1, 2, 3]
    assert train(ss.defaults(other, keep=1)[1:], 5).controls.state["weight"] == 15
    assert ss.read_run(other).steps.tolist() == [1, 2, 3, 4, 5]
    assert {name.split("/")[0] for name in files_at(f"{other}/snapshots") if name[0] != "."} == {
        "5"
    }


def test_a_path_object_and_a_closing_slash_name_the_same_place(root):
    train(ss.defaults(Path(root))[1:], 2)
    assert train(ss.defaults(root + "/")[1:], 3).controls.state["weight"] == 6
    assert (len(ss.read_run(Path(root, "run.jsonl"))), os.listdir()) in ((3, []), (3, ["toy"]))
