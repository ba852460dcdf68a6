import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import traceback
import warnings
from pathlib import Path

import pytest

import stepsignal as ss
from helpers import ROOT, DictControls, run_python, settle
from systems import needs_fork, needs_signals


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(callbacks, until, controls=None, loss=lambda step: 1.0):
    """The weight counts the steps that the model has had."""
    controls = controls or DictControls(weight=0)
    with ss.Tracker(callbacks, controls=controls, total_steps=until) as tracker:
        for _ in tracker.steps(range(1000)):
            controls.state["weight"] += 1
            tracker.record(loss=loss(tracker.step + 1))
    return tracker


def save_every(n, path="s.{step}", **options):
    return [ss.Snapshot(path, ss.Every(n), **options), ss.Resume(path)]


def resumed_step(path="s.{step}"):
    tracker = train(save_every(1000, path), until=0)
    assert tracker.controls.state["weight"] == tracker.step
    return tracker.step


@pytest.mark.parametrize("path", ["s.{step}", "[a]/{step:03d}/s", "s{{}}{step:,}-{epoch}-{rank}"])
def test_newest_goes_by_step_and_not_by_name_or_clock(path):
    train(save_every(1, path, keep=2), until=10)
    os.utime(path.format(step=10, epoch=0, rank=0), (0, 0))
    assert resumed_step(path) == 10
    assert len(list(Path().rglob("snapshot.json"))) == 2


def test_pruning_leaves_what_the_template_did_not_write():
    train(save_every(1, "s.{epoch}"), until=1)
    train(save_every(2), until=2)
    Path("s.2/notes").write_text("mine")
    Path("s.1").write_text("mine")
    train(save_every(4, keep=1), until=8)
    assert sorted(os.listdir()) == ["s.0", "s.1", "s.2", "s.8"]
    assert os.listdir("s.2") == ["notes"]


def test_the_disk_work_of_a_save_or_a_restore_does_not_grow_with_the_snapshots(monkeypatch):
    calls = []

    def counted(function):
        return lambda *arguments, **options: calls.append(1) or function(*arguments, **options)

    def calls_with(keep):
        path, best = f"{keep}/{{step}}", ss.Improved("loss")
        callbacks = [ss.Snapshot(path, best, keep=keep), ss.RestoreWeights(path, ss.Every(1))]
        with ss.Tracker(callbacks, controls=DictControls(weight=0), flush_every=1) as tracker:
            for step in range(keep + 2):
                calls.clear()
                tracker.report(loss=-step)
                tracker.record()
            in_last_step = len(calls)
        assert sorted(map(int, os.listdir(str(keep)))) == list(range(2, keep + 2))
        return in_last_step

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for name in ("open", "stat"):
        monkeypatch.setattr(Path, name, counted(getattr(Path, name)))
    assert 0 < calls_with(100) == calls_with(20)


def test_a_rerun_does_not_prune_its_own_snapshot_for_an_older_runs(caplog):
    train(save_every(10), until=20)
    train([ss.Snapshot("s.{step}", ss.Every(2), keep=1)], until=4)
    assert sorted(os.listdir()) == ["s.10", "s.20", "s.4"]
    assert "s.20 is ahead" in caplog.text


def test_somebody_elses_file_in_the_way_is_kept():
    Path("s.2").write_text("mine")
    with pytest.warns(UserWarning, match="s.2.kept-1"):
        train(save_every(2), until=2)
    assert (Path("s.2.kept-1").read_text(), resumed_step()) == ("mine", 2)


@pytest.mark.parametrize("file", ["model", "snapshot.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(file.read_bytes()[:5]),
        lambda file: file.write_bytes(file.read_bytes().replace(b"e", b"a")),
        Path.unlink,
    ],
)
def test_a_damaged_newest_snapshot_is_reported_and_passed_over(file, damage):
    train(save_every(2), until=4)
    damage(Path("s.4", file))
    with pytest.warns(UserWarning, match=r"damaged snapshot: s\.4.*using s\.2"):
        assert resumed_step() == 2


def test_with_only_damaged_snapshots_a_run_does_not_start_from_nothing():
    train(save_every(2), until=2)
    Path("s.2/model").write_text("")
    with pytest.raises(ValueError, match="every snapshot of .* is damaged"):
        resumed_step()


def test_format_1_stays_readable_and_a_later_one_is_refused():
    shutil.copytree(ROOT / "tests" / "samples" / "snapshot-format-1", "s.4")
    assert resumed_step() == 4
    Path("s.4/snapshot.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="format 2.*upgrade"):
        resumed_step()


def test_a_full_disk_leaves_the_last_good_snapshot():
    class Full(DictControls):
        def save(self, path):
            super().save(path)
            if self.state["weight"] > 2:
                raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        train(save_every(2, "last"), until=4, controls=Full(weight=0))
    assert (os.listdir(), resumed_step("last")) == (["last"], 2)


SCRIPT = f"""
import os, signal, sys
sys.path.insert(0, {str(ROOT / "tests" / "support")!r})
import stepsignal as ss
from helpers import DictControls, settle

def train(callbacks, at_step_3):
    controls = DictControls(weight=0)
    with ss.Tracker(callbacks, controls=controls) as tracker:
        for _ in range(4):
            controls.state["weight"] += 1
            if tracker.step == 2:
                settle(tracker)
                at_step_3()
            tracker.record()
"""


@pytest.mark.exhaustive
def test_a_kill_at_any_file_operation_leaves_a_whole_snapshot(tmp_path):
    code = """
def arm():
    left = [int(sys.argv[1])]
    def fatal(function):
        def call(*arguments):
            left[0] -= 1
            return function(*arguments) if left[0] else os._exit(9)
        return call
    for name in ("rename", "remove", "rmdir", "fsync"):
        setattr(os, name, fatal(getattr(os, name)))

train([ss.Snapshot(sys.argv[1] + "/last", ss.Every(2)), ss.Resume("none")], arm)
"""
    found = []
    while run_python(SCRIPT + code, tmp_path, len(found) + 1).returncode == 9:
        folder = str(len(found) + 1)
        found.append(resumed_step(folder + "/last"))
        assert resumed_step(folder + "/last") == found[-1]
        assert os.listdir(folder) == ["last"]
    assert found == sorted(found)
    assert set(found) == {2, 4}


@pytest.mark.parametrize("best", ["best", "top/{step}"])
@needs_fork
@pytest.mark.exhaustive
def test_after_a_kill_in_any_save_the_best_is_no_worse_and_a_whole_one_exists(best, tmp_path):
    def attempt(folder, scores, fatal_call):
        calls = itertools.count(1)

        def fatal(function):
            def call(*given, **named):
                return os._exit(9) if next(calls) == fatal_call else function(*given, **named)

            return call

        callbacks = [*save_every(2, f"{folder}/s/{{step}}", keep=1)]
        callbacks.append(ss.Snapshot(f"{folder}/{best}", ss.Improved("x", mode="min"), keep=1))
        with ss.Tracker(callbacks, controls=DictControls(weight=0)) as tracker:
            for score in tracker.steps(scores, skip_done=True):
                tracker.controls.state["weight"] = score
                tracker.record()
                tracker.report(x=score)
                settle(tracker)
                Path(folder, "seen").write_text(str(min(scores[: tracker.step])))
                for name in ("rename", "remove", "rmdir", "fsync") * (tracker.step == 3):
                    setattr(os, name, fatal(getattr(os, name)))

    def is_killed(*arguments):
        child = os.fork()
        if not child:
            try:
                attempt(*arguments)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.WEXITSTATUS(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9

    def best_score(folder):
        controls = DictControls()
        ss.load_snapshot(f"{folder}/{best}", controls)
        return controls.state["weight"]

    for call in itertools.count(1):
        if not is_killed(str(call), [9, 8, 5, 6, 4, 7], call):
            break
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "damaged snapshot")  # one that was half pruned
            before = best_score(call)
            assert before <= int(Path(str(call), "seen").read_text())
            assert ss.load_snapshot(f"{call}/s/{{step}}", DictControls()).step >= 2
            assert not is_killed(str(call), [9, 8, 7.5, 7.4, 7.3, 7.2], None)  # a worse replay
        assert best_score(call) <= before
    assert call > 30


@needs_signals
def test_preemption_saves_at_the_next_step(tmp_path):
    code = """
callbacks = [ss.Snapshot("s.{step}", ss.Every(1000) | ss.AtEnd())]
train(callbacks + [ss.Resume("s.{step}")], lambda: os.kill(os.getpid(), signal.SIGTERM))
"""
    assert run_python(SCRIPT + code, tmp_path).returncode == -signal.SIGTERM
    with pytest.warns(UserWarning, match="no longer here: ..AtEnd"):
        assert resumed_step() == 3


@pytest.mark.parametrize(("bad", "guards"), [(range(15, 99), []), ([15], [ss.StopOnNonFinite()])])
def test_a_late_nan_does_not_replace_a_good_snapshot(bad, guards):
    snapshot = ss.Snapshot("s.{step}", ss.Every(10) | ss.AtEnd(), keep=1)
    refusal = pytest.raises(RuntimeError, match="training has ended, but s.30 is not saved")
    with contextlib.nullcontext() if guards else refusal:
        train([snapshot, *guards], 30, loss=lambda step: float("nan") if step in bad else 1.0)
    assert os.listdir() == ["s.10"]


def test_a_tracker_that_trains_on_is_not_wound_back():
    tracker = train(save_every(2), until=3)
    with tracker:
        assert (tracker.step, tracker.controls.state["weight"]) == (3, 3)


def test_latest_is_back_after_a_resume():
    train(save_every(2), until=2, loss=lambda step: step / 4)
    assert train(save_every(2), until=2).latest == {"loss": 0.5}


def test_restoring_before_any_snapshot_warns_and_goes_on():
    with pytest.warns(UserWarning, match="no snapshot at best"):
        assert train([ss.RestoreWeights("best", ss.At(1))], until=3).step == 3


def test_plain_functions_are_controls():
    loaded = []
    controls = ss.Controls(
        save=lambda path: Path(path + ".txt").write_text("weights"),
        load_weights=lambda path: loaded.append(Path(path + ".txt").read_text()),
    )
    callbacks = [ss.Snapshot("best", ss.At(1)), ss.RestoreWeights("best", ss.At(2))]
    with ss.Tracker(callbacks, controls=controls) as tracker:
        tracker.record()
        tracker.record()
    assert loaded == ["weights"]
    with pytest.raises(ValueError, match="Resume cannot work: the controls have no load"):
        train([ss.Resume("best")], 1, controls)


@pytest.mark.parametrize("path", ["s.{stp}", "s.{}", "s.{step", "s.{step:s}", "s.{step.real}", ""])
def test_a_bad_template_is_refused(path):
    with pytest.raises(ValueError, match="snapshot.* path"):
        ss.Snapshot(path, ss.Every(1))


@pytest.mark.parametrize(("path", "message"), [("a/{step}", "cannot write"), ("a", "not a snap")])
def test_a_path_that_cannot_be_written_fails_at_the_start(path, message):
    Path("a").write_text("mine")
    with pytest.raises(OSError, match=message):
        train(save_every(100, path), until=1)


def test_an_action_without_controls_fails_before_the_first_step():
    tracker = ss.Tracker([ss.Decay("lr", 0.5, ss.At(100))])
    with pytest.raises(ValueError, match="Decay needs Controls"), tracker:
        next(tracker.steps([1]))


def test_a_validation_before_the_resume_does_not_replace_the_best():
    def run(untrained_loss):
        best, controls = ss.Snapshot("best", ss.Improved("x", mode="min")), DictControls(weight=0)
        tracker = ss.Tracker([best, *save_every(1)], controls=controls)
        with pytest.warns(UserWarning, match="next begins"), tracker.run("eval"):
            tracker.report(x=untrained_loss)
        with tracker:
            if not tracker.step:
                controls.state["weight"] = 7
                tracker.record(x=1)
        return json.loads(Path("best/snapshot.json").read_text())["latest"]

    assert run(9) == run(8) == {"x": 1}


def test_a_framework_that_counts_from_0_again_gets_no_older_weights():
    tracker = train(save_every(2), until=3)
    tracker.begin("train", step=0)
    tracker.end()
    assert tracker.controls.state["weight"] == 3


def test_a_newer_state_from_the_trainers_own_checkpoint_stays():
    state = train(save_every(2), until=3).state_dict()
    tracker = ss.Tracker(save_every(2), controls=DictControls(weight=3))
    tracker.load_state_dict(state)
    with tracker:
        assert (tracker.step, tracker.controls.state["weight"]) == (3, 3)


@pytest.mark.parametrize("path", ["all", "all/stp-{step}"])
def test_a_path_that_misses_the_snapshots_beside_it_is_mentioned(path, caplog):
    train(save_every(2, "all/step-{step}"), until=2)
    assert train([ss.Resume(path)], until=0).step == 0
    assert "all holds ['step-2']" in caplog.text


@pytest.mark.parametrize(("options", "first"), [({}, 2), ({"skip_done": False}, 0)])
def test_finished_items_are_passed_over_unless_that_is_turned_off(options, first, caplog):
    train(save_every(2), until=2)
    with ss.Tracker(save_every(2), controls=DictControls()) as tracker:
        next(tracker.epochs(1))
        assert next(tracker.steps(range(1000), **options)) == first
    assert ("passing over the 2 items" in caplog.text) == bool(first)
