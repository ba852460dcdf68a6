import contextlib
import copy
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import DictControls, timeless

LOSSES = st.lists(st.none() | st.floats(0, 10) | st.sampled_from([math.nan, 1e30]), max_size=40)


@given(LOSSES, st.integers(1, 12), st.integers(1, 9), st.integers(0, 40))
def test_a_moving_mean_in_any_windows_and_across_a_restart(values, steps, flush_every, cut):
    values, history, state = [1.0, *values], ss.History(), None
    for part in (values[: cut + 1], values[cut + 1 :]):
        tracker = ss.Tracker([history, ss.MovingMean("x", steps)], flush_every=flush_every)
        if state:
            tracker.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
        with tracker:
            for value in part:
                tracker.record(x=value)
        state = tracker.state_dict()
    given = [value for value in values if value is not None]
    expected = [np.mean(given[max(0, end - steps) : end]) for end in range(1, len(given) + 1)]
    window = history.window()
    assert window["x/mean"].tolist() == pytest.approx(expected, nan_ok=True)
    assert window.steps_of("x/mean").tolist() == window.steps_of("x").tolist()


def test_reports_get_the_total_and_count_in_a_moving_mean():
    history = ss.History()
    with ss.Tracker([history, ss.Total("tokens"), ss.MovingMean("score", 2)]) as tracker:
        for tokens, score in ((2**60 + 1, 1), (None, 3), (np.array([2]), 7)):
            tracker.record(tokens=tokens)
            tracker.report(score=score)
    totals = [2**60 + 1, 2**60 + 1, 2**60 + 3]
    reports = history.window("report")
    assert history.window()["tokens/total"].tolist() == reports["tokens/total"].tolist() == totals
    assert reports["score/mean"].tolist() == [1, 2, 5]


def test_text_or_an_array_is_refused_by_name():
    for value in ("a", np.ones(2)):
        tracker = ss.Tracker([ss.Total("x")])
        with pytest.raises(TypeError, match="Total needs one real number in 'x'"), tracker:
            tracker.record(x=value)


def test_averages_go_by_the_rules_of_reduce():
    history, rules = (
        ss.History(),
        {"loss": ss.Weighted("n"), "n": "sum", "to*": "max", "grid": "sum"},
    )
    averages = ss.Averages("loss", "n", "top", "plain", "grid")
    with ss.Tracker([history, averages], reduce=rules, flush_every=2) as tracker:
        for epoch in tracker.epochs(2):
            for loss, n in tracker.steps([(1, 9), (math.nan, 0), (11 + epoch * 10, 1)]):
                tracker.record(loss=loss, n=n, top=n, plain=n - 1)
            with tracker.run("eval"):
                for n in (1, 3):
                    tracker.record(loss=n, n=n, grid=np.full(2, 200, np.uint8))
    reports = history.window("report")
    assert {name: reports[name].tolist() for name in reports.names} == {
        "eval/loss": [2.5, 2.5],
        "eval/n": [4, 4],
        "eval/grid": [[400, 400]] * 2,
        "epoch/loss": [2, 3],
        "epoch/n": [10, 10],
        "epoch/top": [9, 9],
        "epoch/plain": [7 / 3, 7 / 3],
    }


@pytest.mark.parametrize("trigger", [ss.At(5), ss.Every(1, "epoch"), ss.Improved("eval/loss")])
@pytest.mark.parametrize("fail_at", [6, 7])
def test_a_resumed_run_has_the_same_values(trigger, fail_at, tmp_path):
    def run(folder, fail_at=None):
        monitors = (
            ss.Total("n"),
            ss.MovingMean("loss", 4),
            ss.MovingMean("eval/loss", 2),
            ss.Averages(),
        )
        saving = ss.Resume(folder / "s"), ss.Snapshot(folder / "s", copy.deepcopy(trigger))
        callbacks = [ss.JsonLines(folder / "run"), *monitors, *saving]
        with contextlib.suppress(InterruptedError), ss.Tracker(
            callbacks, controls=DictControls()
        ) as tracker:
            for _ in tracker.epochs(3):
                for n in tracker.steps([1, 2, 3], skip_done=True):
                    tracker.record(loss=1 / (tracker.step + 1), n=n)
                    if tracker.step == fail_at:
                        raise InterruptedError
                with tracker.run("eval"):
                    tracker.record(loss=1 / tracker.step)
        return [timeless(ss.read_run(folder / "run", phase)) for phase in ("train", "report")]

    run(tmp_path / "cut", fail_at)
    assert run(tmp_path / "cut") == run(tmp_path / "whole")


def test_memory_shows_an_allocation_once_a_window():
    class Told(ss.Controls):
        def device_bytes(self):
            return 123

    history = ss.History()
    with ss.Tracker([history, ss.Memory()], flush_every=2, controls=Told()) as tracker:
        tracker.record_loop(2)
        block = np.ones(2**27, np.uint8)
        tracker.record_loop(2)
    before, after = history.window()["memory/host_bytes"].tolist()
    assert after - before == pytest.approx(block.nbytes, rel=0.1)
    assert history.window()["memory/device_bytes"].tolist() == [123, 123]
