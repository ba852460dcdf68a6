"""Snapshots in the background. Each worker here begins only when something waits for it."""

import contextlib
import errno
import gc
import itertools
import json
import math
import os
import pickle
import signal
import threading
import traceback
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import ROOT, DictControls, run_python
from slow_writes import Gates
from stepsignal.actions import capture
from stepsignal.actions.stored import SnapshotManager
from stepsignal.staging.controls import Staged, StagingControls
from stepsignal.storage.snapshots.worker import SAVES_UNDER_WAY, Job
from systems import interrupted_at_line, needs_fork, needs_signals, press_ctrl_c

PATH = "s/{step}"


@pytest.fixture(autouse=True)
def gates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gates = Gates(monkeypatch.setattr)
    yield gates
    gates.finish()
    assert SAVES_UNDER_WAY == []


class Copying(DictControls):
    """It notes how it saved each weight, and cannot write the copies of those in ``failing``."""

    def __init__(self, failing=()):
        super().__init__(weight=0)
        self.failing, self.calls = failing, []

    def save(self, path):
        self.calls.append(f"save {self.state['weight']}")
        super().save(path)

    def stage(self):
        self.calls.append(f"stage {self.state['weight']}")
        return partial(self.write, dict(self.state))

    def write(self, state, path):
        Path(path).write_text(json.dumps(state))
        if state["weight"] in self.failing:
            raise OSError(errno.ENOSPC, "No space left on device")


class Heard(ss.Callback):
    """Notes the step and the folder of each ``on_snapshot``, and then calls ``then``."""

    def __init__(self, then=None):
        self.calls, self.threads, self.then = [], set(), then

    def on_snapshot(self, tracker, path):
        assert Path(path, "snapshot.json").exists()
        self.calls.append((tracker.step, Path(path).name))
        self.threads.add(threading.current_thread())
        if self.then is not None:
            self.then(tracker)


def make(*callbacks, controls=None, **options):
    return ss.Tracker(callbacks, controls=controls or Copying(), **options)


def take_steps(tracker, last, at=None):
    """The weight is the step. ``at`` has what is called in some steps, before their safe points."""
    for _ in tracker.steps(range(last - tracker.step), skip_done=False):
        tracker.controls.state["weight"] = tracker.step + 1
        tracker.record(loss=1.0)
        (at or {}).get(tracker.step, lambda: None)()


def train(tracker, last, at=None):
    with tracker:
        take_steps(tracker, last, at)
    return tracker


def whole(folder="s"):
    return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())


def weight(path):
    return json.loads(Path(path, "model").read_text())["weight"]


def fail():
    raise FloatingPointError


# What is saved, and when


def test_the_loop_goes_on_and_the_snapshot_holds_the_state_of_its_step():
    class Counts(ss.Callback):
        def __init__(self):
            self.steps = []

        def on_step_end(self, tracker):
            self.steps.append(tracker.step)
            tracker.state.setdefault("seen", []).append(tracker.step)
            tracker.add(step_again=tracker.step)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    def callbacks():
        return counts, ss.Resume(PATH), ss.Snapshot(PATH, ss.At(2))

    counts, seen = Counts(), []
    train(make(*callbacks(), flush_every=1), 5, {5: lambda: seen.extend(whole())})
    assert (seen, whole(), counts.steps) == ([], [2], [1, 2, 3, 4, 5])
    with make(*callbacks()) as resumed:
        assert (resumed.step, resumed.controls.state["weight"]) == (2, 2)
        assert (resumed.state["seen"], counts.steps) == ([1, 2], [1, 2])
        assert resumed.latest["step_again"] == 2


def test_the_next_save_of_any_callback_waits_before_it_copies(gates):
    class Watching(Copying):
        def stage(self):
            self.calls.append((gates.busy, whole("s"), whole("t")))
            return partial(self.write, dict(self.state))

    saving = ss.Snapshot(PATH, ss.Every(2)), ss.Snapshot("t/{step}", ss.At(3))
    calls = train(make(*saving, controls=Watching()), 5).controls.calls
    assert calls == [(0, [], []), (0, [2], []), (0, [2], [3])]


def test_an_older_snapshot_is_pruned_only_once_the_newer_is_whole(monkeypatch):
    seen, remove = [], os.remove

    def removing(path):
        if Path(path).name == "model":
            seen.append((whole(), weight("s/4")))
        remove(path)

    monkeypatch.setattr(os, "remove", removing)
    at = {5: lambda: seen.append(whole())}
    train(make(ss.Snapshot(PATH, ss.Every(2), keep=1)), 5, at)
    assert ([seen[0], seen[-1]], whole()) == ([[2], ([2, 4], 4)], [4])


@pytest.mark.parametrize(
    ("background", "free", "first"),
    [(None, math.inf, "stage"), (None, 0, "save"), (True, 0, "stage"), (False, math.inf, "save")],
)
def test_when_a_copy_is_made(background, free, first, monkeypatch, gates):
    monkeypatch.setattr(capture, "available_bytes", lambda: free)
    tracker = make(ss.Snapshot(PATH, ss.At(1) | ss.AtEnd(), background=background))
    assert train(tracker, 2).controls.calls == [f"{first} 1", "save 2"]
    assert (len(gates.jobs), whole()) == (background is not False, [1, 2])


@pytest.mark.parametrize("stop", [[], [ss.StopWhen(ss.At(2))]], ids=["total", "stop"])
def test_the_save_of_the_last_step_makes_no_copy(stop):
    tracker = make(ss.Snapshot(PATH, ss.Every(1)), *stop, total_steps=None if stop else 2)
    assert train(tracker, 9).controls.calls == ["stage 1", "save 2"]


def test_without_stage_the_loop_saves_and_the_worker_commits():
    def look():
        seen.extend([whole(), weight("s/1.stepsignal-partial")])

    seen = []
    train(make(ss.Snapshot(PATH, ss.At(1)), controls=DictControls(weight=0)), 2, {2: look})
    assert (seen, weight("s/1")) == ([[], 1], 1)


def test_stage_may_be_given_as_a_function():
    controls = ss.Controls(save=pytest.fail, stage=lambda: lambda path: Path(path).touch())
    with make(ss.Snapshot(PATH, ss.At(1)), controls=controls) as tracker:
        tracker.record()
    assert whole() == [1]


def test_a_stage_that_returns_no_function_is_refused():
    tracker = make(ss.Snapshot(PATH, ss.At(1)))
    tracker.controls.stage = dict
    with pytest.raises(TypeError, match="stage must return a function of a path"):
        train(tracker, 2)
    assert os.listdir("s") == []


class Buffered(DictControls, StagingControls):
    """It copies as the built-in controls do."""

    def copy_state(self, buffers):
        (copy,) = buffers.copy([np.array(float(self.state["weight"]))])
        return Staged(
            lambda path: Path(path).write_text(json.dumps({"weight": float(copy)})),
            lambda: {} if np.isfinite(copy) else {"the copy": float(copy)},
        )


@pytest.mark.parametrize("base", [Copying, Buffered])
def test_a_subclass_that_overrides_save_is_not_bypassed(base):
    class SavesMore(base):
        def save(self, path):
            super().save(path)
            Path(path + ".more").touch()

    train(make(ss.Snapshot(PATH, ss.At(1)), controls=SavesMore()), 2)
    assert Path("s/1/model.more").exists()


def test_a_wrapper_that_forwards_stage_and_has_its_own_save_is_not_bypassed():
    class Wrapper:
        inner = Buffered()

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def save(self, path):
            Path(path + ".more").touch()

    with ss.Tracker([ss.Snapshot(PATH, ss.At(1))], controls=Wrapper()) as tracker:
        tracker.record()
    assert Path("s/1/model.more").exists()


def test_the_worker_refuses_a_copy_with_nan_and_prunes_nothing(caplog):
    heard, controls = Heard(), Buffered()
    tracker = make(ss.Snapshot(PATH, ss.Every(2), keep=1), heard, controls=controls)
    train(tracker, 5, {4: lambda: controls.state.update(weight=math.nan)})
    assert (os.listdir("s"), heard.calls) == (["2"], [(4, "2")])
    assert "4 is not saved, because the copy holds nan" in caplog.text


# Who waits for the worker


def test_rollback_waits():
    rollback, seen = ss.Rollback(PATH, ss.Above("val", 0)), []
    tracker = make(ss.Snapshot(PATH, ss.Every(2)), rollback)
    with tracker:
        take_steps(tracker, 5, {5: lambda: [seen.extend(whole()), tracker.report(val=1)]})
    assert (seen, tracker.controls.state["weight"]) == ([2], 4)


def test_restore_weights_waits():
    tracker = make(ss.Snapshot(PATH, ss.Every(2)), ss.RestoreWeights(PATH, ss.At(5)))
    assert train(tracker, 5).controls.state["weight"] == 4


@pytest.mark.parametrize("path", [PATH, "s/4"])
def test_load_snapshot_waits(path):
    other = DictControls()
    train(make(ss.Snapshot(PATH, ss.Every(2))), 5, {5: lambda: ss.load_snapshot(path, other)})
    assert other.state == {"weight": 4}


@pytest.mark.filterwarnings("ignore:the callbacks have changed")
def test_the_resume_of_another_tracker_waits():
    other = make(ss.Resume(PATH))
    train(make(ss.Snapshot(PATH, ss.Every(2))), 5, {5: lambda: train(other, 0)})
    assert other.step == 4


def test_a_state_with_a_best_score_is_not_given_before_its_snapshot_is_whole():
    with make(ss.Snapshot(PATH, ss.Improved("loss"))) as tracker:
        tracker.report(loss=1)
        assert whole() == []
        tracker.state_dict()
        assert whole() == [0]


def test_a_write_that_loads_a_snapshot_does_not_wait_for_itself():
    class Comparing(Copying):
        def write(self, state, path):
            if state["weight"] > 1:
                self.calls.append(ss.load_snapshot(PATH, DictControls()).step)
            super().write(state, path)

    tracker = train(make(ss.Snapshot(PATH, ss.Every(1)), controls=Comparing()), 2)
    assert tracker.controls.calls == ["stage 1", "stage 2", 1]


@pytest.mark.parametrize(
    ("end", "error"),
    [(dict, ()), (fail, FloatingPointError), (press_ctrl_c, KeyboardInterrupt)],
    ids=["clean", "error", "Ctrl-C"],
)
def test_the_end_waits(end, error):
    heard = Heard()
    with pytest.raises(error) if error else contextlib.nullcontext():
        train(make(ss.Snapshot(PATH, ss.At(1)), heard), 3, {3: end})
    assert (os.listdir("s"), heard.calls) == (["1"], [(3, "1")])


@contextlib.contextmanager
def on_sigterm(handler):
    before = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield lambda: os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)


@needs_signals
@pytest.mark.parametrize(("trigger", "saved"), [(ss.At(1), [1]), (ss.At(1) | ss.AtEnd(), [1, 2])])
def test_a_signal_waits(trigger, saved):
    seen = []
    with on_sigterm(lambda: seen.extend(whole())) as send:
        tracker = train(make(ss.Snapshot(PATH, trigger)), 3, {2: send})
    assert (seen, "stage 2" in tracker.controls.calls) == (saved, False)


@pytest.mark.parametrize("saves_at_end", [False, True])
def test_a_second_ctrl_c_does_not_wait_and_the_next_start_does(saves_at_end, gates, monkeypatch):
    def callbacks():
        return ss.Resume(PATH), ss.Snapshot(
            PATH, ss.At(1) | ss.AtEnd() if saves_at_end else ss.At(1)
        )

    def press_again(job):
        if threading.current_thread() is threading.main_thread() and presses:
            presses.pop()()

    presses = [press_ctrl_c]
    with monkeypatch.context() as patches:
        patches.setattr(gates, "on_wait", press_again)
        with pytest.raises(KeyboardInterrupt):
            train(make(*callbacks()), 3, {2: press_ctrl_c})
        assert (whole(), presses) == ([], [])
    with make(*callbacks()) as tracker:
        assert tracker.step == 1


@pytest.mark.exhaustive
def test_a_ctrl_c_at_lines_all_through_a_save_loses_no_snapshot_and_no_call(monkeypatch):
    """The safe point waits for the save of step 1, and begins that of step 2."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    found = set()
    for line in itertools.count(1, int(os.environ.get("STRIDE", 17))):
        heard = Heard()
        tracker = make(ss.Snapshot(f"{line}/{{step}}", ss.Every(1), background=True), heard)
        with contextlib.suppress(KeyboardInterrupt), tracker:
            tracker.safe_point()
            tracker.record()
            tracker.safe_point()
            tracker.record()
            interrupted_at_line(line, tracker.safe_point)
            break
        assert [int(name) for _, name in heard.calls] == whole(str(line))
        found.add(tuple(whole(str(line))))
    assert {(1,)} <= found <= {(1,), (1, 2)}


@pytest.mark.parametrize(
    "end",
    ["pass", pytest.param("os.kill(os.getpid(), 15); time.sleep(60)", marks=needs_signals)],
    ids=["the interpreter's exit", "SIGTERM in a stuck step"],
)
def test_a_run_that_is_closed_from_outside_waits(end, tmp_path):
    code = f"""
    import os, sys, time
    sys.path.insert(0, {str(ROOT / "tests" / "support")!r})
    import helpers, slow_writes, stepsignal as ss

    slow_writes.Gates()
    saving = ss.Snapshot("s/{{step}}", ss.At(1) | ss.AtEnd())
    tracker = ss.Tracker([saving], controls=helpers.DictControls(), grace_seconds=0)
    tracker.begin("train")
    tracker.record()
    tracker.record()
    {end}
    """
    result = run_python(code, tmp_path)
    assert (result.returncode, os.listdir("s")) == (0 if end == "pass" else -15, ["1"])


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_a_worker_that_it_lacks(gates):
    with make(ss.Snapshot(PATH, ss.Improved("loss"))) as tracker:
        tracker.report(loss=1)
        child = os.fork()
        if not child:
            os._exit(gates.busy + len(SAVES_UNDER_WAY))
        assert (os.waitpid(child, 0)[1], gates.busy) == (0, 1)


# A write that fails


def test_a_failed_write_is_raised_at_the_next_safe_point_with_its_cause(gates):
    heard = Heard()
    tracker = make(ss.Snapshot(PATH, ss.Every(2), keep=1), heard, controls=Copying(failing=[4]))
    with pytest.raises(OSError, match=r"No space left on device: .*s.{1,2}4") as caught:
        train(tracker, 9, {5: gates.finish})
    assert (tracker.step, os.listdir("s"), heard.calls) == (5, ["2"], [(4, "2")])
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "write"


@pytest.mark.parametrize("kind", [ss.Snapshot, ss.RestoreWeights, ss.Rollback])
def test_whatever_waits_gets_the_error(kind):
    waiter = kind("t" if kind is ss.Snapshot else PATH, ss.At(3))
    tracker = make(ss.Snapshot(PATH, ss.At(2)), waiter, controls=Copying(failing=[2]))
    with pytest.raises(OSError, match="No space"):
        train(tracker, 9)
    assert tracker.step == 3


@pytest.mark.parametrize("finder", ["the end", "a safe point", "a save", "a score", "a restore"])
def test_a_failed_write_does_not_prevent_the_final_save(finder, gates):
    """The error comes to light in the last step, or after it."""
    others = {
        "a save": [ss.Snapshot("t", ss.At(3))],
        "a score": [ss.Snapshot("t", ss.Improved("val", mode="min"))],
        "a restore": [ss.RestoreWeights(PATH, ss.At(3))],
    }.get(finder, [])
    saving = ss.Snapshot(PATH, ss.At(1) | ss.At(2) | ss.AtEnd())
    tracker = make(saving, *others, controls=Copying(failing=[2]), total_steps=3)
    last = {"a safe point": gates.finish, "a score": lambda: tracker.report(val=1)}
    with pytest.raises(OSError, match="No space"):
        train(tracker, 3, {3: last.get(finder, dict)})
    assert whole() == [1, 3]


def test_a_failed_write_does_not_prevent_the_save_for_a_ctrl_c(gates, caplog):
    tracker = make(ss.Snapshot(PATH, ss.At(1) | ss.AtEnd()), controls=Copying(failing=[1]))
    with pytest.raises(KeyboardInterrupt):
        train(tracker, 9, {2: lambda: [gates.finish(), press_ctrl_c()]})
    assert (whole(), "No space" in caplog.text) == ([2], True)


@needs_signals
def test_a_failed_write_is_raised_after_a_signal_that_lets_training_go_on():
    tracker = make(ss.Snapshot(PATH, ss.At(1) | ss.AtEnd()), controls=Copying(failing=[1]))
    with on_sigterm(dict) as send, pytest.raises(OSError, match="No space"):
        train(tracker, 9, {2: send})
    assert (whole(), tracker.step) == ([2], 3)


def test_a_failed_write_does_not_hide_the_loops_own_error(caplog):
    with pytest.raises(FloatingPointError):
        train(make(ss.Snapshot(PATH, ss.At(1)), controls=Copying(failing=[1])), 2, {2: fail})
    assert (os.listdir("s"), "No space" in caplog.text) == ([], True)


def test_scores_that_were_not_saved_are_neither_to_be_beaten_nor_given_to_other_weights():
    saving = ss.Snapshot(PATH, ss.Improved("val", mode="min") | ss.At(4))
    tracker = make(saving, controls=Copying(failing=[2]))

    def report():
        with contextlib.suppress(OSError):
            tracker.report(val={1: 9, 2: 2, 3: 1, 5: 8}[tracker.step])

    train(tracker, 6, dict.fromkeys([1, 2, 3, 5], report))
    assert (whole(), ss.load_snapshot(PATH, DictControls()).step) == ([1, 4, 5], 5)


def test_a_worker_that_cannot_start_saves_nothing(monkeypatch, caplog):
    def start(job):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(Job, "start", start)
    monkeypatch.setattr(Job, "wait", lambda *_: None)
    with pytest.raises(RuntimeError, match="can't start"):
        train(make(ss.Snapshot(PATH, ss.At(1))), 2)
    assert (whole(), "1 is not saved" in caplog.text) == ([], True)


# on_snapshot


def test_on_snapshot_comes_once_for_each_in_the_training_thread(gates):
    heard = Heard()
    train(make(ss.Snapshot(PATH, ss.Every(3) | ss.AtEnd()), heard), 10, {5: gates.finish})
    assert heard.calls == [(5, "3"), (9, "6"), (10, "9"), (10, "10")]
    assert heard.threads == {threading.current_thread()}


def test_a_sink_in_the_background_hears_of_each_on_its_own_thread():
    class Uploads(Heard, ss.Sink):
        pass

    sink = Uploads()
    train(make(ss.Snapshot(PATH, ss.Every(2) | ss.AtEnd()), ss.Background(sink)), 5)
    assert sink.calls == [(4, "2"), (5, "4"), (5, "5")]
    assert threading.current_thread() not in sink.threads


def test_on_snapshot_may_report_a_score_that_begins_another_save(gates):
    heard = Heard(lambda tracker: tracker.report(val=1))
    saving = ss.Snapshot(PATH, ss.At(1)), ss.Snapshot("t/{step}", ss.Improved("val", mode="min"))
    train(make(*saving, heard), 4, {2: gates.finish})
    assert (heard.calls, weight("t/2")) == ([(2, "1"), (4, "2")], 2)


def test_on_snapshot_may_stop(gates):
    heard = Heard(lambda tracker: tracker.request_stop())
    train(make(ss.Snapshot(PATH, ss.At(1) | ss.AtEnd()), heard), 9, {2: gates.finish})
    assert whole() == [1, 2]


@pytest.mark.parametrize(("at", "step", "saved"), [(2, 2, [1]), (None, 3, [1, 3])])
def test_an_error_of_on_snapshot_is_raised_and_prevents_no_final_save(at, step, saved, gates):
    others = Heard()
    tracker = make(ss.Snapshot(PATH, ss.At(1) | ss.AtEnd()), Heard(lambda _: fail()), others)
    with pytest.raises(FloatingPointError):
        train(tracker, 3, {at: gates.finish})
    assert (tracker.step, whole(), len(others.calls)) == (step, saved, len(saved))


# Memory


def test_a_copy_is_gone_before_the_next_is_made_and_nothing_outlasts_the_run():
    class Counting(Buffered):
        def copy_state(self, buffers):
            assert [copy() for copy in copies] == [None] * len(copies)
            staged = super().copy_state(buffers)
            copies.append(weakref.ref(staged.write))
            return staged._replace(finish=lambda path, notes: staged)

    copies = []
    saving = ss.Snapshot(PATH, ss.Every(2)), ss.Snapshot("t", ss.At(3))
    gc.disable()
    try:
        # Python 3.7's own signal module makes reference cycles.
        tracker = train(make(*saving, controls=Counting(), handle_signals=False), 5)
        assert SnapshotManager.of(tracker).buffers._block.size == 0
        controls = weakref.ref(tracker.controls)
        del tracker
        assert (len(copies), controls()) == (3, None)
    finally:
        gc.enable()


def test_a_tracker_can_be_pickled_after_its_saves():
    tracker = train(make(ss.Snapshot(PATH, ss.Every(2)), controls=Buffered()), 3)
    train(pickle.loads(pickle.dumps(tracker)), 5)
    assert whole() == [2, 4]
