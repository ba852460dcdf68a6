"""The weight counts the steps that it has been trained on, so a rollback shows in each row."""

import contextlib
import math
import os
import re
import shutil
import signal

import pytest

import stepsignal as ss
from helpers import DictControls, settle, timeless
from systems import IS_WINDOWS, needs_signals


class Run:
    """A poisoned step ruins the weight, and the losses with it until a rollback."""

    def __init__(self, folder, *more, poisoned=(45,), ruin=math.nan, trigger=None, **options):
        self.poisoned, self.ruin, self.folder = poisoned, ruin, folder
        self.controls = DictControls(weight=0, damage=0.0, lr=1.0)
        self.state, self.path = self.controls.state, folder / "snapshots" / "{step}"
        saving = options.pop("saving", ss.Every(20, at_start=True))
        callbacks = [
            ss.JsonLines(folder / "run.jsonl"),
            ss.StopOnNonFinite(),
            *more,
            ss.Resume(self.path),
            ss.Snapshot(self.path, saving, keep=options.pop("keep", 2)),
            ss.Rollback(self.path, trigger or ss.Spike(), max_times=options.pop("max_times", 3)),
        ]
        options = {"flush_every": 10, "total_steps": 100, **options}
        self.tracker = ss.Tracker(callbacks, controls=self.controls, **options)

    def loss(self):
        self.state["damage"] += self.ruin if self.tracker.step + 1 in self.poisoned else 0
        return 1 + self.state["damage"]

    def step(self):
        loss = self.loss()
        self.state["weight"] += 1
        self.tracker.record(loss=loss, weight=self.state["weight"], lr=self.state["lr"])

    def train(self, after_step=lambda tracker: None):
        with self.tracker:
            for _ in self.tracker.steps():
                self.step()
                after_step(self.tracker)
        return self

    def rows(self, phase="train"):
        return ss.read_run(self.folder / "run.jsonl", phase)

    @property
    def rollbacks(self):
        rows = [row for row in self.rows("report").rows() if "rollback/to_step" in row]
        return [(row["step"], row["rollback/to_step"]) for row in rows]


@pytest.mark.parametrize("ruin", [math.nan, 50.0])
@pytest.mark.parametrize(("overlap", "at"), [(False, 50), (True, 60)])
def test_the_weights_go_back_while_step_rate_and_file_go_on(ruin, overlap, at, tmp_path):
    run = Run(tmp_path, ss.Decay("lr", 0.5, ss.At(42)), ruin=ruin, overlap=overlap).train()
    rows = run.rows()
    assert (run.rollbacks, run.tracker.stop_reason) == ([(at, 40)], None)
    assert rows["weight"].tolist() == [*range(1, at + 1), *range(41, 141 - at)]
    assert rows.steps[rows["loss"] != 1].tolist() == list(range(45, at + 1))
    assert rows["lr"].tolist() == [1] * 42 + [0.5] * 58


def test_a_snapshot_that_is_due_finds_the_spike_and_saves_the_restored_model(tmp_path):
    run = Run(tmp_path, poisoned=(55,), flush_every=1000, total_steps=60).train()
    loaded = DictControls()
    assert ss.load_snapshot(run.path, loaded, weights_only=False).step == 60
    assert (run.rollbacks, loaded.state["weight"]) == ([(60, 40)], 40)


def test_a_spike_in_the_last_window_is_undone(tmp_path):
    run = Run(tmp_path, total_steps=47, saving=ss.Every(20) | ss.AtEnd()).train()
    assert (run.rollbacks, run.state["weight"]) == ([(47, 40)], 40)
    assert sorted(os.listdir(tmp_path / "snapshots")) == ["20", "40", "47"]


def test_it_waits_for_an_update_that_follows_record(tmp_path):
    run = Run(tmp_path, flush_every=1, total_steps=46)
    with run.tracker:
        for _ in run.tracker.steps():
            run.tracker.record(loss=run.loss())
            run.state["weight"] += 1
    assert (run.rollbacks, run.state["weight"]) == ([(45, 40)], 41)


def test_in_a_loop_without_safe_points_it_acts_at_once(tmp_path):
    run = Run(tmp_path)
    with run.tracker:
        for _ in range(46):
            run.step()
        run.tracker.flush()
        assert run.state["weight"] == 40


def test_it_acts_before_another_action(tmp_path):
    class Looks(ss.Action):
        trigger, priority = ss.Spike(), 999

        def act(self, tracker, controls):
            seen.append(controls.state["weight"])

    seen = []
    Run(tmp_path, Looks()).train()
    assert seen == [40]


@pytest.mark.parametrize(
    ("options", "rollbacks", "reason"),
    [
        ({"saving": ss.Every(45) | ss.AtEnd()}, [], "step 45, and .* has no snapshot"),
        ({"poisoned": (45, 51, 65), "max_times": 2}, [(50, 40), (60, 20)], "step 65.*max_times=2"),
    ],
)
def test_it_stops_the_run_when_it_cannot_help(options, rollbacks, reason, tmp_path):
    run = Run(tmp_path, ruin=50.0, **options).train()
    assert run.rollbacks == rollbacks
    assert re.search(reason, run.tracker.stop_reason)
    assert list(filter(str.isdigit, os.listdir(tmp_path / "snapshots"))) == ["20"] * bool(rollbacks)


def test_a_damaged_snapshot_gives_way_to_an_older_one(tmp_path):
    def damage(tracker):
        if tracker.step == 41:
            settle(tracker)
            (tmp_path / "snapshots/40/model").write_text("")

    with pytest.warns(UserWarning, match="damaged snapshot"):
        assert Run(tmp_path).train(damage).rollbacks == [(50, 20)]


def test_another_runs_snapshot_is_never_taken(tmp_path):
    Run(tmp_path / "other", total_steps=40).train()
    run = Run(tmp_path, saving=ss.At(10))

    def copy_in(tracker):
        if tracker.step == 11:
            shutil.copytree(tmp_path / "other/snapshots/40", tmp_path / "snapshots/40")

    assert run.train(copy_in).rollbacks == [(50, 10)]


@pytest.mark.parametrize("saving", [ss.Every(1000, at_start=True), ss.At(50)])
def test_the_higher_loss_of_older_weights_is_no_spike_but_a_second_one_is(saving, tmp_path):
    run = Run(tmp_path, poisoned=(295, 305), ruin=500.0, total_steps=400, saving=saving)
    loss = run.loss
    run.loss = lambda: loss() + 10 * 0.97 ** run.state["weight"]
    assert [step for step, _ in run.train().rollbacks] == [300, 310]


def test_a_score_of_the_ruined_model_steers_nothing(tmp_path):
    best = ss.Snapshot(tmp_path / "best", ss.Improved("score", mode="min"))
    run = Run(tmp_path, best, ss.StopWhen(ss.Stalled("other", mode="min")), ruin=50.0)

    def evaluate(tracker):
        if tracker.step in (30, 47):
            tracker.report(score=-tracker.step, other=tracker.step)

    run.train(evaluate)
    assert (run.rollbacks, run.tracker.step) == ([(47, 40)], 100)
    assert ss.load_snapshot(tmp_path / "best", DictControls()).step == 30


def test_a_snapshot_from_after_the_spike_is_not_resumed_from(tmp_path):
    @ss.when(ss.At(40))
    def evaluate(tracker):
        tracker.at_safe_point(lambda: tracker.report(score=math.inf))

    evaluate.priority = -200  # after the snapshot
    run = Run(tmp_path, evaluate, trigger=ss.Spike("score"), total_steps=41).train()
    assert run.rollbacks == [(40, 20)]
    assert sorted(os.listdir(tmp_path / "snapshots")) == ["20", "40.kept-1"]


class Cut(BaseException):
    pass


def cut(*details):
    raise Cut


@pytest.mark.parametrize("ruin", [math.nan, 50.0])
@pytest.mark.parametrize("how", ["error", pytest.param("signal", marks=needs_signals)])
@pytest.mark.parametrize("at", [38, 47, 50, 53, 60, 66, 81])
def test_a_resumed_run_equals_an_uninterrupted_one(at, how, ruin, tmp_path):
    number = signal.SIGTERM if IS_WINDOWS else signal.SIGUSR2

    def make(name):
        options = {"saving": ss.Every(20) | ss.AtEnd(), "handle_signals": [number]}
        return Run(tmp_path / name, poisoned=(45, 65, 85), ruin=ruin, max_times=2, **options)

    def interrupt(tracker):
        if tracker.step == at:
            cut() if how == "error" else os.kill(os.getpid(), number)

    before = signal.signal(number, cut)
    try:
        with contextlib.suppress(Cut):
            make("cut").train(interrupt)
    finally:
        signal.signal(number, before)
    resumed, whole = make("cut").train(), make("whole").train()
    assert resumed.rollbacks == whole.rollbacks
    assert str(timeless(resumed.rows())) == str(timeless(whole.rows()))
    assert (whole.rollbacks, resumed.tracker.step) == ([(50, 40), (70, 60)], 90)


@pytest.mark.parametrize(("flush_every", "steps"), [(20, (60, 80)), (1, (41, 42))])
def test_a_snapshot_that_holds_the_bad_update_gives_way_to_an_older_one(
    flush_every, steps, tmp_path
):
    def ruin(tracker):
        run.state["damage"] += 50.0 * (tracker.step == 40)

    run = Run(tmp_path, poisoned=(), flush_every=flush_every, total_steps=200)
    assert run.train(ruin).rollbacks == list(zip(steps, (40, 20)))
    assert (run.tracker.step, run.state["damage"]) == (200, 0)
    assert (tmp_path / "snapshots/40.kept-1").exists()


def test_so_it_does_when_only_a_validation_shows_the_ruin(tmp_path):
    def evaluate(tracker):
        run.state["damage"] += math.inf if tracker.step == 39 else 0
        if tracker.step % 45 == 0:
            tracker.report(score=1 + run.state["damage"])

    saving = ss.At(20) | ss.At(40) | ss.At(80)
    run = Run(
        tmp_path, poisoned=(), trigger=ss.Spike("score"), saving=saving, total_steps=140, keep=3
    )
    run.loss = lambda: 1.0
    assert run.train(evaluate).rollbacks == [(45, 40), (90, 20)]


def test_spikes_far_apart_are_no_failures_in_a_row(tmp_path):
    run = Run(tmp_path, poisoned=range(45, 600, 100), max_times=1, total_steps=600).train()
    assert (run.rollbacks, run.tracker.step) == (
        [(n + 50, n + 40) for n in range(0, 600, 100)],
        600,
    )


def test_spikes_that_leave_no_snapshot_between_them_are(tmp_path):
    options = {"saving": ss.At(10), "max_times": 2, "total_steps": 600}
    run = Run(tmp_path, poisoned=range(45, 600, 100), **options).train()
    assert run.rollbacks == [(50, 10), (150, 10)]
    assert "max_times=2 rollbacks in a row" in run.tracker.stop_reason


def test_a_path_that_nothing_saves_to_is_refused(tmp_path):
    callbacks = [ss.Snapshot(tmp_path / "a", ss.AtEnd()), ss.Rollback(tmp_path / "b", ss.Spike())]
    with pytest.raises(ValueError, match="no Snapshot saves to .*b.*the same path"):
        ss.Tracker(callbacks, controls=DictControls()).__enter__()


def test_controls_that_forward_every_method_keep_a_decayed_setting(tmp_path):
    class Forwards:
        def __getattr__(self, name):
            return getattr(inner, name)

    inner, path = DictControls(eps=1.0, lr=1.0), tmp_path / "{step}"
    callbacks = [ss.Snapshot(path, ss.At(1)), ss.Rollback(path, ss.Spike())]
    with ss.Tracker([*callbacks, ss.Decay("eps", 0.25, ss.At(2))], controls=Forwards()) as tracker:
        for loss in tracker.steps([1.0, 1.0, math.nan]):
            tracker.record(loss=loss)
    assert (tracker.latest["rollback/to_step"], inner.state["eps"]) == (1, 0.25)


@pytest.mark.parametrize("flush_every", [1, 10])
def test_means_forget_the_rows_that_are_undone(flush_every, tmp_path):
    more = ss.MovingMean("loss", 30), ss.Averages(), ss.StopOnNonFinite("epoch/loss")
    run = Run(tmp_path, *more, trigger=ss.Spike("loss/mean"), flush_every=flush_every)
    with run.tracker:
        for _ in run.tracker.epochs(1):
            for _ in run.tracker.steps(range(90)):
                run.step()
    assert (len(run.rollbacks), run.tracker.stop_reason) == (1, None)
    assert run.tracker.latest["epoch/loss"] == 1


def test_each_rollback_brings_one_decay_and_undoes_none(tmp_path):
    spike = ss.Spike()
    decays = ss.Decay("lr", 0.5, spike), ss.Decay("eps", 0.25, ss.At(41))
    run = Run(tmp_path, *decays, trigger=spike)
    run.state["eps"], run.loss = 1.0, lambda: 50 if run.tracker.step in (42, 44, 46) else 1
    assert (run.train().rollbacks, run.state["lr"], run.state["eps"]) == ([(50, 40)], 0.5, 0.25)
