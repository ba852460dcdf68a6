"""Never worse, never broken, never someone else's, the right one, and fixed paths."""

import contextlib
import copy
import errno
import json
import math
import os
import re
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import ROOT, DictControls, settle
from stepsignal.storage.snapshots import folder
from systems import IS_WINDOWS, needs_links


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Checked(DictControls):
    def find_non_finite(self):
        return {name: value for name, value in self.state.items() if not math.isfinite(value)}


def run(callbacks, scores, at=None, crash_at=None, **state):
    """An epoch of 10 steps for each score. The weight is the step, and then the score."""
    controls = Checked(weight=0, **state)
    tracker = ss.Tracker(callbacks, controls=controls)
    with contextlib.suppress(InterruptedError), tracker:
        for epoch in tracker.epochs(len(scores)):
            for _ in tracker.steps(range(10), skip_done=True):
                controls.state["weight"] = tracker.step + 1
                tracker.record(loss=1.0)
                if tracker.step in (at or {}):
                    settle(tracker)
                    at[tracker.step](controls.state)
                if tracker.step == crash_at:
                    raise InterruptedError
            controls.state["weight"] = scores[epoch]
            tracker.report(val=scores[epoch])
    return tracker


def weight(path):
    return json.loads(Path(path, "model").read_text())["weight"]


def listing(path="s"):
    return sorted(os.listdir(path))


def resumable(trigger=None, **options):
    return [ss.Resume("last"), ss.Snapshot("last", trigger or ss.At(15), **options)]


@pytest.mark.parametrize(
    ("path", "keep", "left"),
    [("s/best", None, "best"), ("s/{step}", 1, "20"), ("s/{epoch}", 1, "1")],
)
def test_a_worse_replay_leaves_the_best(path, keep, left):
    def callbacks():
        return [*resumable(), ss.Snapshot(path, ss.Improved("val", mode="min"), keep)]

    run(callbacks(), [9, 1, 1], crash_at=25)
    run(callbacks(), [9, 5, 4])
    assert (listing(), weight(f"s/{left}")) == ([left], 1)
    assert weight("last") == 15


def test_a_worse_replay_does_replace_a_damaged_best():
    run([*resumable(), ss.Snapshot("best", ss.Improved("val", mode="min"))], [9, 1])
    Path("best/model").write_text("")
    run([*resumable(), ss.Snapshot("best", ss.Improved("val", mode="min"))], [9, 5])
    assert weight("best") == 5


def test_the_best_three_stay_and_the_best_of_them_is_restored():
    def callbacks():
        top = ss.Snapshot("s/{step}", ss.Improved("val", mode="max", top=3), keep=3)
        return [*resumable(ss.At(45)), top, ss.RestoreWeights("s/{step}", ss.AtEnd())]

    scores = [5, 9, 1, 6, 2, 7, 3]
    run(callbacks(), scores, crash_at=46)
    assert listing() == ["10", "20", "40"]
    assert run(callbacks(), scores).controls.state["weight"] == 9
    assert listing() == ["20", "40", "60"]
    controls = DictControls()
    loaded = ss.load_snapshot("s/{step}", controls)
    assert (loaded.step, loaded.epoch, loaded.latest["val"], controls.state) == (
        20,
        1,
        9,
        {"weight": 9},
    )


@pytest.mark.parametrize("other", ["s/{step}", "t/../s/{step:d}"])
def test_two_callbacks_on_one_template_are_refused_before_anything_is_written(other):
    best = ss.Snapshot("s/{step}", ss.Improved("val", mode="min"), keep=1)
    with pytest.raises(ValueError, match=r"two Snapshot callbacks.*join their triggers"):
        run([ss.JsonLines("run.jsonl"), best, ss.Snapshot(other, ss.Every(10))], [1])
    assert listing(".") == []


@pytest.mark.parametrize("other", [ss.Every(5), ss.AtEnd(), ss.Improved("error")])
def test_a_fixed_path_serves_one_score_alone(other):
    with pytest.raises(ValueError, match=r"worse model replace the best one in s; put \{step\}"):
        ss.Snapshot("s", ss.Improved("loss") | other)


def test_one_trigger_for_both_keeps_the_best_beside_the_newest():
    run(
        [ss.Snapshot("s/{step}", ss.Improved("val", mode="min") | (1, "epoch"), keep=1)],
        [9, 1, 5, 6],
    )
    assert listing() == ["20", "40"]


def test_a_later_save_in_the_same_epoch_does_not_overwrite_the_best():
    saving = ss.Snapshot("s/{epoch}", ss.Improved("val", mode="min") | ss.At(5))
    report = ss.when(ss.At(3))(lambda tracker: tracker.report(val=1))
    with pytest.warns(UserWarning, match="best score.*0.kept-1"):
        run([report, saving], [2])
    assert (weight("s/0.kept-1"), weight("s/0")) == (3, 5)


def test_restored_weights_never_get_the_score_of_others(caplog):
    def callbacks(path, priority):
        top = ss.Snapshot(path, ss.Improved("val", top=2, mode="min") | ss.AtEnd())
        top.priority = priority
        return [top, ss.RestoreWeights(path, ss.Stalled("val", mode="min"))]

    run(callbacks("s/{step}", 1), [1, 2])
    assert (weight("s/10"), weight("s/20")) == (1, 2)
    run(callbacks("t/{step}", -100), [1, 2, 3])
    assert re.search("t.20 is not saved.*priority to 1", caplog.text)
    assert listing("t") == ["10", "30"]


def test_of_two_scores_the_watched_one_is_restored():
    first, second = (ss.Improved(name, mode="min") for name in "ab")
    saving = ss.Snapshot("s/{step}", first | second, keep=1)
    restore = ss.RestoreWeights("s/{step}", ss.Stalled("a", 2, mode="min"))
    with ss.Tracker([saving, restore], controls=DictControls()) as tracker:
        for a, b in [(1, 9), (8, 5), (9, 6)]:
            tracker.controls.state["weight"] = a
            tracker.record()
            tracker.report(a=a, b=b)
    assert tracker.controls.state["weight"] == 1


def test_loading_from_several_runs_is_warned_of():
    run([ss.Snapshot("s/{step}", ss.Improved("val", mode="min"), keep=1)], [5, 1])
    run([ss.Snapshot("s/{step}", ss.Improved("val", mode="min"), keep=1)], [2])
    with pytest.warns(UserWarning, match="several runs, and s.20 is taken"):
        ss.load_snapshot("s/{step}", DictControls())


def test_a_best_model_stays_when_its_trigger_is_removed():
    run([ss.Snapshot("s/{step}", ss.Improved("val", mode="min") | ss.Every(5))], [1])
    with pytest.warns(UserWarning, match="callbacks have changed"):
        run([ss.Resume("s/{step}"), ss.Snapshot("s/{step}", ss.Every(7), keep=1)], [1, 1, 1])
    assert listing() == ["10", "28"]


def test_what_another_callback_of_release_0_2_kept_for_good_stays():
    run([ss.Snapshot("s/{step}", ss.Every(5))], [1])
    manifest = json.loads(Path("s/5/snapshot.json").read_text())
    manifest["holders"] = {"Every(5, 'step')": False, "Every(1, 'step')": True}
    Path("s/5/snapshot.json").write_text(json.dumps(manifest))
    run([ss.Resume("s/{step}"), ss.Snapshot("s/{step}", ss.Every(7), keep=1)], [1, 1, 1])
    assert listing() == ["28", "5"]


def is_whole(path):
    with contextlib.suppress(folder.DamagedSnapshotError):
        folder.Folder(path).verify()
        return True


@pytest.mark.parametrize("damaged", [20, 30])
@pytest.mark.parametrize("content", ["", '{"weight": 99}'])
def test_a_damaged_snapshot_does_not_count_as_kept(damaged, content, recwarn):
    def callbacks():
        return [ss.Resume("s/{step}"), ss.Snapshot("s/{step}", ss.At(40) | ss.Every(10), keep=3)]

    run(callbacks(), [1, 1, 1], crash_at=31)
    Path(f"s/{damaged}/model").write_text(content)
    run(callbacks(), [1, 1, 1, 1])
    whole = [name for name in listing() if is_whole(f"s/{name}")]
    assert whole == (["10", "30", "40"] if damaged == 20 else ["20", "30", "40"])


def refusing_folders(monkeypatch):
    rename = os.rename

    def refuse(source, target):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, "Too many open files", source)
        rename(source, target)

    monkeypatch.setattr(os, "rename", refuse)
    return lambda: monkeypatch.setattr(os, "rename", rename)


def test_a_mount_that_renames_no_folder_is_refused_before_the_first_step(monkeypatch):
    refusing_folders(monkeypatch)
    with pytest.raises(OSError, match="a folder cannot be renamed there.*give its URL"):
        run([ss.Snapshot("s/{step}", ss.AtEnd())], [1], at={1: pytest.fail})
    assert listing() == []


@pytest.mark.parametrize("path", ["s/{step}", "s/last"])
def test_a_finished_snapshot_outlasts_a_rename_that_fails(path, monkeypatch):
    def callbacks():
        return [ss.Resume(path), ss.Snapshot(path, ss.Every(5), keep=1)]

    allow = []
    with pytest.raises(OSError, match="is whole in s.*partial"):
        run(callbacks(), [1, 1], at={12: lambda _: allow.append(refusing_folders(monkeypatch))})
    assert ss.load_snapshot(path, DictControls()).step == 15
    allow[0]()
    history = ss.History()
    with pytest.warns(UserWarning, match="callbacks have changed"):
        run([history, *callbacks()], [1, 1])
    assert (history.window().steps[0], listing()) == (16, [path.format(step=20)[2:]])


def test_a_best_that_the_user_has_taken_away_is_not_counted():
    best = ss.Snapshot("s/{step}", ss.Improved("val", top=2, mode="min"), keep=1)
    run([best], [1, 2], at={15: lambda state: os.rename("s/10", "mine")})
    assert listing() == ["20"]


@pytest.mark.parametrize(("poison", "left"), [(math.nan, "10"), (math.inf, "10"), (0.0, "20")])
def test_a_new_infinity_is_broken_but_a_mask_is_not(poison, left):
    def callbacks():
        return [ss.Resume("s/{step}"), ss.Snapshot("s/{step}", ss.Every(10), keep=1)]

    run(callbacks(), [1, 1], crash_at=12, mask=-math.inf)
    run(callbacks(), [1, 1], at={15: lambda state: state.update(other=poison)}, mask=-math.inf)
    assert listing() == [left]


def test_a_nan_is_noticed_while_a_stop_is_pending():
    callbacks = [ss.StopOnNonFinite("norm"), ss.Snapshot("s", ss.AtEnd())]
    with ss.Tracker(callbacks, controls=DictControls()) as tracker:
        tracker.request_stop("enough")
        tracker.record(norm=math.nan)
    assert (os.listdir(), tracker.stop_reason) == ([], "enough")


def test_a_loss_under_other_names_is_warned_of_at_the_first_window():
    with ss.Tracker([ss.StopOnNonFinite()], flush_every=2) as tracker:
        tracker.record(loss={"D": 1.0, "G": 1.0})
        with pytest.warns(UserWarning, match="'loss'.*loss/D"):
            tracker.record(loss={"D": 1.0, "G": 1.0})


def test_a_second_start_destroys_nothing_and_restores_its_own():
    def callbacks():
        saving = [
            ss.Snapshot("best", ss.Improved("val", mode="min")),
            ss.Snapshot("s/{step}", ss.Every(5), 2),
        ]
        return [*saving, ss.RestoreWeights("s/{step}", ss.AtEnd())]

    run(callbacks(), [9, 1])
    with pytest.warns(UserWarning, match="another run's snapshot") as caught:
        second = run(callbacks(), [7, 8])
    assert (len(caught), weight("best"), weight("best.kept-1")) == (2, 7, 1)
    assert listing() == ["15", "15.kept-1", "20", "20.kept-1"]
    with pytest.warns(UserWarning, match="best.kept-2"):
        third = run(callbacks(), [3])
    assert (third.controls.state["weight"], listing()[:2]) == (10, ["10", "15"])
    with pytest.warns(UserWarning, match="several runs, and s.20 has the highest"):
        assert run([ss.Resume("s/{step}"), *callbacks()], [7, 8]).run_id == second.run_id


def test_a_run_that_resumes_from_the_first_release_owns_what_lies_beside_it():
    shutil.copytree(ROOT / "tests" / "samples" / "snapshot-format-1", "s.4")
    shutil.copytree("s.4", "s.3")
    saving = ss.Snapshot("s.{step}", ss.Every(10), keep=2)
    run([ss.Resume("s.{step}"), saving], [1, 1], crash_at=11)
    assert len(listing(".")) == 2
    run([ss.Resume("s.{step}"), copy.copy(saving)], [1, 1])
    assert listing(".") == ["s.10", "s.20"]


def test_a_second_live_run_is_refused_and_the_first_goes_on():
    def second(state):
        with pytest.raises(RuntimeError, match="another run.*its own path"):
            run([ss.Snapshot("s/../s/{step}", ss.Every(1))], [1])
        run([ss.Snapshot("s/other-{step}", ss.AtEnd())], [1])

    run([ss.Snapshot("s/{step}", ss.Every(10))], [1], at={5: second})
    assert listing() == ["10", "other-10"]


def test_a_live_run_beyond_the_locks_reach_is_noticed_when_they_meet():
    def elsewhere(state):
        run([ss.Snapshot("far/{step}", ss.Every(10))], [1])
        os.rename("far/10", "s/10")

    with pytest.raises(RuntimeError, match="another run"):
        run([ss.Snapshot("s/{step}", ss.Every(10))], [1], at={5: elsewhere})


@pytest.mark.parametrize("path", ["s/{step}", "s/{step}/model"])
@needs_links
def test_pruning_follows_no_link(path):
    def archive(state):
        os.rename("s/10", "archive")
        os.symlink("../archive", "s/10")

    run([ss.Snapshot(path, ss.Every(10), keep=1)], [1, 1], at={15: archive})
    assert weight(path.replace("s/{step}", "archive")) == 10
    assert os.path.lexists("s/10") == path.endswith("model")


@needs_links
def test_replacing_a_link_leaves_its_target():
    run([ss.Snapshot("first", ss.At(15))], [1, 1], crash_at=16)
    os.symlink("first", "last")
    run(resumable(ss.At(18)), [1, 1])
    assert (weight("first"), weight("last"), listing(".")) == (15, 18, ["first", "last"])


def test_paths_are_fixed_when_the_callback_is_made(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if IS_WINDOWS else "HOME", str(tmp_path / "home"))
    for name in ("{a}", "data"):
        os.mkdir(name)
    os.chdir("{a}")
    callbacks = [ss.JsonLines("run.jsonl"), ss.Snapshot("s/{step}", ss.Every(5), keep=1)]
    callbacks += [ss.JsonLines("~/run.jsonl"), ss.Snapshot("~/s", ss.AtEnd())]
    os.chdir("../data")
    run(callbacks, [1])
    assert (listing("."), listing("../{a}/s"), weight("../home/s")) == ([], ["10"], 1)
    assert len(ss.read_run("../{a}/run.jsonl")) == len(ss.read_run("../home/run.jsonl")) == 10


@pytest.mark.parametrize("spec", ["x", "#X", "=>6", "+", "b"])
def test_any_format_of_the_step_is_pruned_and_resumed(spec):
    path = f"s/{{step:{spec}}}"
    run([ss.Snapshot(path, ss.Every(5), keep=1)], [1, 1, 1])
    assert listing() == [format(30, spec)]
    assert ss.load_snapshot(path, DictControls()).step == 30


def test_controls_may_give_their_rates_as_numpy_numbers(monkeypatch):
    monkeypatch.setattr(Checked, "learning_rates", lambda self: np.float32([0.5]))
    run([ss.Snapshot("s", ss.AtEnd())], [1])
    assert folder.Folder("s").manifest["settings"] == {"lr": 0.5}


def test_a_step_in_hex_is_found_whatever_its_digits():
    run([ss.Snapshot("s/{step:x}", ss.At(3))], [1])
    assert ss.load_snapshot("s/{step:x}", DictControls()).step == 3


@pytest.mark.parametrize("other", ["model_2_{step}", "model_0.1_{step}"])
def test_a_template_that_only_begins_alike_is_another_runs(other):
    run([ss.Snapshot(f"s/{other}", ss.Every(10))], [1])
    os.mkdir(f"s/{other.format(step=20)}.stepsignal-partial")
    before = listing()
    run([ss.Resume("s/model_{step}"), ss.Snapshot("s/model_{step}", ss.At(5))], [1])
    assert listing() == [*before, "model_5"]


@pytest.mark.filterwarnings("ignore:the callbacks have changed")
def test_a_tracker_that_loads_another_runs_state_does_not_take_itself_for_a_rival():
    state = run([], [1]).state_dict()
    tracker = ss.Tracker([ss.Snapshot("s", ss.Every(1))], controls=DictControls(weight=0))

    def step():
        tracker.record()
        tracker.safe_point()
        settle(tracker)

    with tracker:
        step()
        tracker.load_state_dict(state)
        with pytest.warns(UserWarning, match="held another run's snapshot"):
            step()
    assert [ss.load_snapshot(path, DictControls()).step for path in listing(".")] == [11, 1]


def test_a_folder_that_cannot_be_synced_is_saved(monkeypatch):
    def refuse_folders(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse_folders)
    run([ss.Snapshot("s", ss.AtEnd())], [3])
    assert weight("s") == 3


def test_a_score_that_comes_late_is_warned_of():
    callbacks = [ss.Snapshot("s", ss.Improved("loss"))]
    tracker = ss.Tracker(callbacks, controls=DictControls(), flush_every=50)
    with pytest.warns(UserWarning, match="step 5.*45 steps late.*flush_every=1"), tracker:
        tracker.record_loop(50, each={"loss": [abs(step - 5) for step in range(1, 51)]})


def test_each_save_reads_a_constant_number_of_manifests(monkeypatch):
    reads, read = [], folder.Folder.__init__
    monkeypatch.setattr(folder.Folder, "__init__", lambda *given: reads.append(read(*given)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    run([ss.Snapshot("s/{step}", ss.Every(1), keep=50)], [1] * 10)
    assert (len(listing()), len(reads) <= 4 * 100) == (50, True)


def test_load_snapshot_takes_a_folder_and_names_what_is_missing():
    run([ss.Snapshot("s/{step}", ss.Every(4))], [1], lr=0.5)
    controls = DictControls()
    assert ss.load_snapshot("s/4", controls, weights_only=False).step == 4
    assert controls.state == {"weight": 4, "lr": 0.5}
    assert ss.load_snapshot("s/{step}", controls).step == 8
    with pytest.raises(FileNotFoundError, match="no snapshot at s; give"):
        ss.load_snapshot("s", controls)
    with pytest.raises(ValueError, match="no load_weights"):
        ss.load_snapshot("s/4", ss.Controls(load=print))


def test_a_score_is_not_given_to_weights_that_a_later_row_of_its_window_has_restored(caplog):
    controls = DictControls(weight=0)
    callbacks = [
        ss.Snapshot("best", ss.Improved("loss")),
        ss.RestoreWeights("best", ss.Above("loss", 10)),
    ]

    def train():
        with ss.Tracker(callbacks, controls=controls, flush_every=2) as tracker:
            for loss in (5.0, 4.0, 1.0, 20.0):
                controls.state["weight"] = tracker.step + 1
                tracker.record(loss=loss)

    with pytest.warns(UserWarning, match="steps late"):
        train()
    assert controls.state["weight"] == 2
    assert ss.load_snapshot("best", controls).step == 2
    assert "RestoreWeights has replaced the weights that were scored" in caplog.text
