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


def test_the_progress_bar_tells_a_branch_from_its_resume(capsys):
    train("parent", 3)
    for total in (4, 6):
        train("branch", total, start_from="parent")
    said = [line for line in capsys.readouterr().err.splitlines() if " at step " in line]
    assert said == [f"branching from {Path('parent/snapshots/3')} at step 3", "resuming at step 4"]


def test_a_branch_is_a_new_run_from_the_parents_place():
    def steering():
        return ss.Total("tokens"), ss.Decay("lr", 0.5, ss.At(1)), ss.StopWhen(ss.Stalled("loss", 4))

    parent = train("parent", 3, *steering())
    before = contents("parent")
    train("branch", 4, *steering(), lr=10.0, start_from="parent")
    branch = train("branch", 6, *steering(), lr=10.0, start_from="parent")
    assert (branch.controls.state["weight"], branch.latest["tokens/total"]) == (2 + 15, 60)
    assert (branch.stop_reason, contents("parent")) == (None, before)
    assert ss.read_run("branch/run.jsonl").steps.tolist() == [4, 5, 6]
    named = json.loads(Path("branch/run.meta.json").read_text())["starts"][0]["parent"]
    assert (named["run_id"], named["step"]) == (parent.run_id, 3)
    assert branch.run_id != parent.run_id


def rates_in_epochs(folder, make_trigger, crash_at=None, **options):
    """Return the rate and ``Decay.factor`` at each step of three epochs with four steps each."""
    decay, seen = ss.Decay("lr", 0.5, make_trigger()), []
    callbacks = [*ss.defaults(folder, keep=None, **options), ss.Total("tokens"), decay]
    tracker = ss.Tracker(callbacks, controls=DictControls(lr=1.0), total_steps=12, flush_every=1)
    with suppress(Crash), tracker:
        for _ in tracker.epochs(3):
            for _ in tracker.steps("abcd"):
                if tracker.step == crash_at:
                    raise Crash
                seen.append((tracker.controls.state["lr"], decay.factor))
                tracker.record(loss=1.0, tokens=10)
    return seen


@pytest.mark.parametrize(
    "make_trigger",
    [
        lambda: ss.Every(2, at_start=True) | ss.At([3, 4]) | ss.At(fraction=0.5),
        lambda: ss.Every(1, "epoch") | ss.At(epoch=[1, 1.5]) | ss.At([4, 6]),
        lambda: ss.Every(0.3, "epoch") | ss.AtEnd() | ss.At(seconds=1e6),
        lambda: ss.Every(30, of="tokens/total"),
    ],
)
def test_a_scheduled_decay_is_where_the_script_would_have_brought_it(make_trigger):
    whole = rates_in_epochs("parent", make_trigger, snapshot=ss.At([3, 4, 6]) | ss.At(epoch=2))
    for step in (3, 4, 6, 8):
        options = {"start_from": f"parent/snapshots/{step}"}
        cut = rates_in_epochs(f"{step}", make_trigger, crash_at=step + 1, **options)
        assert cut + rates_in_epochs(f"{step}", make_trigger, **options) == whole[step:]


def test_a_decay_by_a_count_may_be_new_in_the_branch():
    train("parent", 5, ss.Total("tokens"))
    decay = ss.Decay("lr", 0.5, ss.Every(16, of="tokens/total"))
    branch = train("branch", 6, ss.Total("tokens"), decay, start_from="parent")
    assert (branch.controls.state["weight"], decay.factor) == (5 + 1 / 8, 1 / 8)


def test_a_decay_for_a_score_starts_anew():
    parent = train("parent", 4, ss.Decay("lr", 0.5, ss.Stalled("loss", 2)))
    decay = ss.Decay("lr", 0.5, ss.Stalled("loss", 2))
    branch = train("branch", 5, decay, start_from="parent")
    assert (parent.controls.state["lr"], branch.controls.state["lr"], decay.factor) == (0.5, 1, 1)


@pytest.mark.parametrize("is_rate_set_again", [False, True])
def test_each_stage_gets_its_own_decays(is_rate_set_again):
    def last_rate(folder, **options):
        callbacks = [*ss.defaults(folder, **options), ss.Decay("lr", 0.5, ss.Every(2))]
        tracker = ss.Tracker(callbacks, controls=DictControls(weight=0, lr=1.0))
        for tracker.total_steps in (4, 9):
            if is_rate_set_again:
                tracker.controls.state["lr"] = 1.0
            with tracker:
                loop(tracker)
        return tracker.controls.state["lr"]

    assert last_rate("parent", snapshot=ss.At(7)) == last_rate("branch", start_from="parent")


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
