"""``start_from`` begins a new run from another run's snapshot."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import stepsignal as ss
from helpers import DictControls, contents


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Crash(Exception):
    pass


def loop(tracker, crash_at=None):
    """The weight is the sum of the rates so far."""
    state = tracker.controls.state
    for step in tracker.steps():
        if step == crash_at:
            raise Crash
        state["weight"] += state["lr"]
        tracker.record(loss=1.0, tokens=10)


def train(folder, steps, *more, lr=1.0, crash_at=None, **options):
    callbacks = [*ss.defaults(folder, **options), *more]
    tracker = ss.Tracker(callbacks, controls=DictControls(weight=0, lr=lr), total_steps=steps)
    with suppress(Crash), tracker:
        loop(tracker, crash_at)
    return tracker


def test_a_branch_is_a_new_run_from_the_parents_place():
    def steering():
        return ss.Total("tokens"), ss.Decay("lr", 0.5, ss.At(1)), ss.StopWhen(ss.Stalled("loss", 4))

    parent = train("parent", 3, *steering())
    before = contents("parent")
    train("branch", 4, *steering(), lr=10.0, start_from="parent")
    branch = train("branch", 6, *steering(), lr=10.0, start_from="parent")
    assert (branch.controls.state["weight"], branch.latest["tokens/total"]) == (2 + 30, 60)
    assert (branch.stop_reason, contents("parent")) == (None, before)
    assert ss.read_run("branch/run.jsonl").steps.tolist() == [4, 5, 6]
    named = json.loads(Path("branch/run.meta.json").read_text())["starts"][0]["parent"]
    assert (named["run_id"], named["step"]) == (parent.run_id, 3)
    assert branch.run_id != parent.run_id


@pytest.mark.parametrize(
    ("parent", "given", "step"),
    [
        ("a", "a/snapshots/0", 0),
        ("a", "a/snapshots/{step}", 3),
        ("a", "a/snapshots", 3),
        ("a", Path("a"), 3),
        ("a/{rank}", "a/{rank}/", 3),
        ("{'lr'=1}", "{'lr'=1}", 3),
        ("{'lr'=1}", "{'lr'=1}/snapshots/0", 0),
    ],
)
def test_each_way_to_name_the_parent(parent, given, step):
    train(parent, 3)
    branch = train("b", 4, lr=10.0, start_from=given)
    assert branch.controls.state["weight"] == step + 10 * (4 - step)


@pytest.mark.parametrize("given", ["nowhere", "run", "nowhere/{step}"])
def test_a_missing_parent_is_refused(given):
    with pytest.raises(FileNotFoundError, match="start_from finds no snapshot at"):
        train("run", 1, start_from=given)
    assert not any(contents(".").values())


def test_a_branch_that_is_cut_off_early_needs_its_parent_no_more():
    train("parent", 3)
    first = train("branch", 8, lr=10.0, start_from="parent", crash_at=6)
    shutil.rmtree("parent")
    second = train("branch", 8, lr=10.0, start_from="parent")
    assert (second.controls.state["weight"], second.run_id) == (3 + 50, first.run_id)
    assert ss.read_run("branch/run.jsonl").steps.tolist() == [4, 5, 6, 7, 8]


def test_a_parent_that_has_stopped_for_good_can_be_branched():
    def stop():
        return ss.StopWhen(ss.At(2))

    train("parent", 9, stop())
    assert train("branch", 4, stop(), start_from="parent").step == 4


def test_a_branch_with_no_step_left_says_so(caplog):
    train("parent", 3)
    train("branch", 2, start_from="parent")
    assert "took no step, since start_from, at step 3, is at or past its end" in caplog.text


def test_other_callbacks_are_neither_saved_nor_loaded_before_they_begin():
    class Counts(ss.Callback):
        def on_begin(self, tracker):
            self.count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            raise AssertionError

    train("parent", 1, Counts())
    assert train("branch", 2, Counts(), start_from="parent").step == 2


def test_a_tracker_that_continues_the_parent_is_refused():
    state = train("parent", 1).state_dict()
    tracker = ss.Tracker(ss.defaults("branch", start_from="parent"), controls=DictControls(lr=1.0))
    tracker.load_state_dict(state)
    with pytest.raises(ValueError, match="continuing the run that saved it"), tracker:
        pass


class OfOneKind(DictControls):
    """Like an optimizer, it cannot load the state of another kind."""

    def load(self, path):
        if json.loads(Path(path).read_text())["kind"] != self.state["kind"]:
            raise ValueError("the kind differs")
        super().load(path)


def in_stages(folder, rates, kinds="aaa", crash_at=None, **options):
    """Each stage ends 4 steps after the last one, except that the first is stopped at step 2."""
    callbacks = ss.defaults(folder, snapshot=ss.Every(1) | ss.AtEnd(), keep=None, **options)
    controls = OfOneKind(weight=0)
    tracker = ss.Tracker([*callbacks, ss.StopWhen(ss.At(2))], controls=controls)
    for stage, (rate, kind) in enumerate(zip(rates, kinds), 1):
        controls.state.update(lr=rate, kind=kind)
        tracker.total_steps = 4 * stage
        with tracker:
            loop(tracker, crash_at)
    return controls.state["weight"]


@pytest.mark.parametrize("kinds", ["aaa", "abc"])
@pytest.mark.parametrize(("step", "weight"), [(1, 1 + 2 + 120 + 800), (5, 2 + 30 + 60 + 800)])
def test_a_script_in_stages_branches_in_the_stage_that_saved(kinds, step, weight):
    in_stages("parent", [1, 10, 100], kinds)
    options = {"rates": [2, 20, 200], "kinds": kinds, "start_from": f"parent/snapshots/{step}"}
    assert in_stages("whole", **options) == weight
    with pytest.raises(Crash):
        in_stages("cut", crash_at=7, **options)
    shutil.rmtree("parent")
    assert in_stages("cut", **options) == weight


def test_a_script_that_trains_once_branches_from_a_later_stage():
    in_stages("parent", [1, 10], "ab")
    assert train("branch", 10, lr=100.0, start_from="parent").controls.state["weight"] == 62 + 200
    controls = OfOneKind(weight=0, lr=1, kind="a")
    tracker = ss.Tracker(ss.defaults("b", start_from="parent"), controls=controls, total_steps=10)
    with pytest.raises(ValueError, match="the kind differs"), tracker:
        loop(tracker)
