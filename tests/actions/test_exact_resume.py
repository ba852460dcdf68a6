"""Runs that crash at a chosen step, against values worked out by hand."""

import contextlib
import copy
import itertools
import json
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import stepsignal as ss
from helpers import DictControls


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Crash(Exception):
    pass


def attempts(callbacks, loop, *crashes, path="s", **options):
    """Run ``loop(tracker, step)`` until it ends; ``step()`` trains, and crashes once at each."""
    for crash in (*crashes, None):
        controls = DictControls(weight=0, lr=1.0)
        standard = [ss.JsonLines("run.jsonl"), ss.Resume(path)]
        tracker = ss.Tracker([*standard, *callbacks()], controls=controls, **options)

        def step(tracker=tracker, crash=crash):
            tracker.controls.state["weight"] += 1
            tracker.record(loss=1.0)
            if tracker.step == crash:
                raise Crash

        with contextlib.suppress(Crash), tracker:
            loop(tracker, step)
    return tracker


def saved(path):
    return json.loads(Path(path, "model").read_text())


def reported_steps():
    return ss.read_run("run.jsonl", "report").steps.tolist()


def steps_of(count):
    return lambda tracker, step: [step() for _ in tracker.steps(range(count), skip_done=True)]


def epochs_of(size, scores):
    def loop(tracker, step):
        for epoch in tracker.epochs(len(scores)):
            steps_of(size)(tracker, step)
            tracker.report(val=scores[epoch])

    return loop


def test_a_validation_in_the_body_is_part_of_its_steps_snapshot():
    def loop(tracker, step):
        for _ in tracker.steps(range(50), skip_done=True):
            step()
            if tracker.step % 10 == 0:
                tracker.report(val=[9, 2, 5, 6, 7][tracker.step // 10 - 1])

    def callbacks():
        steering = (
            ss.Snapshot("best", ss.Improved("val", mode="min")),
            ss.Decay("lr", 0.5, ss.Stalled("val", mode="min")),
        )
        return [ss.Snapshot("s", ss.Every(10)), *steering]

    assert attempts(callbacks, loop, 25).controls.state == {"weight": 50, "lr": 0.125}
    assert (saved("best")["weight"], reported_steps()) == (20, [10, 20, 30, 40, 50])


def test_a_score_saves_the_scored_weights_and_a_resume_runs_what_was_still_due():
    def callbacks():
        yield ss.when(ss.Every(10))(lambda tracker: tracker.report(val=1 / tracker.step))
        yield ss.Decay("lr", 0.5, ss.Every(10))
        yield ss.Snapshot("s", ss.Improved("val", mode="min"))

    assert attempts(callbacks, steps_of(30), 15).controls.state["lr"] == 0.125
    assert saved("s") == {"weight": 30, "lr": 0.25}


def test_a_score_in_a_path_for_resuming_is_saved_again_at_the_safe_point():
    def loop(tracker, step):
        for epoch in tracker.epochs(3):
            steps_of(2)(tracker, step)
            tracker.controls.scale("lr", 0.5)
            tracker.report(val=-epoch)

    def callbacks():
        return [ss.Snapshot("s/{step}", ss.Improved("val", mode="min") | ss.AtEnd())]

    assert attempts(callbacks, loop, 3, path="s/{step}").controls.state["lr"] == 0.125


def test_a_flush_does_not_let_a_snapshot_go_first():
    def callbacks():
        worse = ss.Stalled("val", mode="min")
        yield ss.when(worse, flush=True, priority=10)(lambda t: t.controls.scale("lr", 0.5))
        yield ss.Snapshot("s/{step}", worse | ss.Improved("val", mode="min"))

    assert (
        attempts(callbacks, epochs_of(5, [1, 2, 0]), 12, path="s/{step}").controls.state["lr"]
        == 0.5
    )


@pytest.mark.parametrize("crashes", [[15], [11, 11], [20]])
def test_two_validations_at_one_step_both_count(crashes):
    def callbacks():
        yield ss.when(ss.Every(10))(lambda tracker: tracker.report(val=1))
        yield ss.Decay("lr", 0.5, ss.Stalled("val", mode="min"))
        yield ss.Snapshot("s", ss.Every(10))

    assert attempts(callbacks, epochs_of(10, [1, 1]), *crashes).controls.state["lr"] == 0.125
    assert reported_steps() == [10, 10, 20, 20]


@pytest.mark.parametrize(("total", "epochs"), [(20, 2), (15, 1)])
def test_a_crash_in_the_last_validation_is_followed_by_that_validation(total, epochs):
    crashes = [True]

    def loop(tracker, step):
        for _ in tracker.epochs(2):
            steps_of(10)(tracker, step)
            if tracker.step == total and crashes and crashes.pop():
                raise Crash
            tracker.report(val=1)

    tracker = attempts(lambda: [ss.Snapshot("s", ss.Every(5))], loop, None, total_steps=total)
    assert (tracker.epoch, reported_steps()) == (epochs, [10, total])


def test_a_stop_holds_until_the_run_has_ended_and_no_longer():
    def callbacks():
        return [ss.StopWhen(ss.At(2)), ss.Snapshot("s", ss.Every(2))]

    crashes = [True]

    def loop(tracker, step):
        steps_of(5)(tracker, step)
        if crashes and crashes.pop():
            raise Crash

    assert attempts(callbacks, loop, None).stop_reason == "At(2) fired at step 2"
    assert attempts(callbacks, loop).step == 5


def test_a_finished_single_pass_is_not_trained_again():
    assert attempts(lambda: [ss.Snapshot("s", ss.AtEnd())], steps_of(4), None).step == 4


@pytest.mark.parametrize("total", [3, 6])
def test_nor_is_a_first_pass_whose_score_has_been_saved(total):
    crashes = [Crash]

    def loop(tracker, step):
        while True:
            for _ in tracker.steps(range(3), skip_done=True):
                step()
            tracker.report(val=1 / tracker.step)
            if crashes:
                raise crashes.pop()
            if tracker.step >= total:
                return

    tracker = attempts(lambda: [ss.Snapshot("s", ss.Improved("val", mode="min"))], loop, None)
    assert (tracker.step, reported_steps()) == (total, [*range(3, total + 1, 3)])


def test_a_report_for_a_step_that_is_saved_gets_one_warning():
    def loop(tracker, step):
        while tracker.step < 30:
            step()
            if tracker.step % 10 == 0:
                tracker.report(val=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attempts(lambda: [ss.Snapshot("s", ss.Every(10)), ss.Snapshot("t", ss.Every(10))], loop)
    (warning,) = caught
    assert ("safe_point" in str(warning.message), warning.filename) == (True, __file__)


def test_a_long_epoch_without_steps_warns_that_it_starts_again():
    def loop(tracker, step):
        for _ in tracker.epochs(1):
            for _ in range(150):
                step()

    with pytest.warns(UserWarning, match=r"120 items.*tracker\.steps"):
        attempts(lambda: [ss.Snapshot("s", ss.At(120))], loop, 130)


def test_a_second_run_of_one_tracker_keeps_the_first_ones_reports():
    tracker = ss.Tracker([ss.JsonLines("run.jsonl")])
    with tracker:
        tracker.record()
        tracker.report(split="valid")
    with tracker:
        tracker.report(split="test")
    assert ss.read_run("run.jsonl", "report")["split"].tolist() == ["valid", "test"]


def test_a_snapshot_that_waits_for_long_says_so():
    def loop(tracker, step):
        tracker.safe_point()
        for _ in range(1500):
            step()

    with pytest.warns(UserWarning, match="step 500 still waits at step 1500.*safe_point"):
        attempts(lambda: [ss.Snapshot("s", ss.Every(500))], loop)


@pytest.mark.parametrize("crash", [5, 7, 8])
@pytest.mark.parametrize("loop_of", ["epochs", "while"])
def test_an_order_that_the_loop_draws_itself_is_drawn_again(loop_of, crash):
    def orders(*crashes):
        seen = {}

        def loop(tracker, step):
            passes = iter(lambda: tracker.step < 12, False)
            for _ in tracker.epochs(3) if loop_of == "epochs" else passes:
                order = random.sample(list(np.random.permutation(50)), 4)
                for index in tracker.steps(order, skip_done=True):
                    seen[tracker.step] = index, random.random()
                    step()

        def callbacks():
            random.seed(0)
            np.random.seed(0)
            return [ss.Snapshot("s", ss.Every(2))]

        attempts(callbacks, loop, *crashes)
        shutil.rmtree("s")
        return seen

    assert orders(crash) == orders()


def test_other_data_inside_an_epoch_starts_it_again():
    sizes, seen = [5, 10], []

    def loop(tracker, step):
        for _ in tracker.epochs(1):
            for item in tracker.steps(range(sizes.pop()), skip_done=True):
                seen.append(item)
                step()

    with pytest.warns(UserWarning, match="had 10 batches, and now has 5.*starts again"):
        attempts(lambda: [ss.Snapshot("s", ss.At(2))], loop, 3)
    assert seen == [0, 1, 2, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("skip_done", [False, True])
def test_a_curriculum_for_the_remaining_steps_is_not_skipped_into(skip_done):
    seen = []

    def loop(tracker, step):
        steps = range(tracker.step, 8)
        batches = ss.Curriculum(range(100), lambda *_: True, batch_size=1, steps=steps)
        for _ in tracker.epochs(1):
            for (example,) in tracker.steps(batches, skip_done=skip_done):
                seen.append(example)
                step()

    assert attempts(lambda: [ss.Snapshot("s", ss.Every(2))], loop, 5, 7).epoch == 1
    assert seen == [0, 1, 2, 3, 4, 4, 5, 6, 6, 7]


@pytest.mark.parametrize(
    ("trigger", "keep_stop", "steps"),
    [
        (lambda: ss.At(2), True, [2, 2, 2]),
        (lambda: ss.At(2), False, [2, 5, 5]),
        (lambda: ss.Every(1e-9, "second"), True, [1, 2, 3]),
    ],
)
def test_keep_stop_keeps_a_callbacks_stop_but_no_time_limit(trigger, keep_stop, steps):
    def start():
        callbacks = [ss.Resume("s", keep_stop=keep_stop), ss.Snapshot("s", ss.AtEnd())]
        with ss.Tracker([*callbacks, ss.StopWhen(trigger())], controls=DictControls()) as tracker:
            steps_of(5)(tracker, tracker.record)
        return tracker.step

    assert [start() for _ in steps] == steps


def test_the_loops_state_and_the_id_are_resumed_also_by_a_resume_added_later():
    first = ss.Tracker([ss.Snapshot("s", ss.AtEnd())], controls=DictControls())
    second = ss.Tracker([ss.Resume("s"), ss.Snapshot("s", ss.AtEnd())], controls=DictControls())
    assert copy.deepcopy(first).run_id != first.run_id
    with first:
        first.state.update(frames=7, best=float("inf"))
        first.data["kept"] = False
    second.state.update(frames=0, new=1)
    with second:
        assert (second.state, second.data) == ({"frames": 7, "best": float("inf"), "new": 1}, {})
        assert second.run_id == first.run_id


def test_state_that_cannot_be_saved_fails_before_the_first_step():
    tracker = ss.Tracker([ss.Snapshot("s", ss.Every(9))], controls=DictControls())
    with pytest.raises(TypeError, match=r"tracker.state holds \{1\} at \['seen'\].*use"), tracker:
        tracker.state["seen"] = {1}
        next(tracker.steps([1]))


@pytest.mark.parametrize("how", ["a crash", "a stop"])
@pytest.mark.parametrize("cut_at", range(1, 12))
def test_an_epoch_of_several_passes_goes_on_in_the_right_one(cut_at, how):
    def loop(tracker, step):
        for _ in tracker.epochs(2):
            for data in ("abc", "X", "12"):
                for item in tracker.steps(data, skip_done=True):
                    tracker.state["seen"] = tracker.state.get("seen", "") + item
                    step()

    def callbacks():
        return [ss.Snapshot("s", ss.Every(1) | ss.AtEnd())]

    if how == "a stop":
        attempts(callbacks, loop, total_steps=cut_at)
    tracker = attempts(callbacks, loop, *[cut_at + 1] * (how == "a crash"))
    assert (tracker.state["seen"], tracker.step, tracker.epoch) == ("abcX12" * 2, 12, 2)


def test_the_loops_state_is_put_back_in_place():
    def run(steps):
        tracker = ss.Tracker(
            [ss.Resume("s"), ss.Snapshot("s", ss.AtEnd())], controls=DictControls()
        )
        seen = []
        tracker.state.update(inner={"seen": seen}, is_warming_up=True)
        with tracker:
            at_start = "is_warming_up" in tracker.state
            for item in tracker.steps(range(steps), skip_done=True):
                seen.append(item)
                tracker.state.pop("is_warming_up", None)
                tracker.record()
        return at_start, tracker.state

    assert run(1) == (True, {"inner": {"seen": [0]}})
    assert run(3) == (False, {"inner": {"seen": [0, 1, 2]}})


@pytest.mark.parametrize("saved_after", [1, 2])
def test_an_iterator_that_the_epochs_share_is_warned_of_on_a_resume(saved_after, tmp_path):
    def run(epochs, shares=True):
        controls = ss.Controls(save=lambda path: Path(path).touch(), load=lambda path: None)
        callbacks = [ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", (1, "epoch"))]
        stream = itertools.count()
        with ss.Tracker(callbacks, controls=controls) as tracker:
            for _ in tracker.epochs(epochs):
                data = itertools.islice(stream if shares else itertools.count(), 3)
                for _ in tracker.steps(enumerate(data), skip_done=True):
                    tracker.record()

    run(saved_after)
    with pytest.warns(UserWarning, match="one iterator, whose position is not restored") as caught:
        run(3)
    assert len(caught) == 1
    shutil.rmtree(tmp_path / "s")
    run(saved_after, shares=False)
    run(3, shares=False)
