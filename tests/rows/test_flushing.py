import time

import numpy as np
import pytest

import stepsignal as ss
from helpers import Stages
from stepsignal.rows import schedule
from stepsignal.testing import FakeDevice


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    for module in ("recorder", "windows"):
        monkeypatch.setattr(f"stepsignal.core.{module}.time", lambda: now[0])
    return now


def window_lengths(steps, values=dict, **options):
    kept = []

    class Lengths(ss.Sink):  # no per-step stage, so that the fast path is the one tested
        def on_window(self, tracker, window):
            kept.append(len(window))

    with ss.Tracker([Lengths()], **options) as tracker:
        for _ in range(steps):
            tracker.record(values())
    return kept


def test_windows_close_on_multiples_of_the_step():
    assert window_lengths(12, flush_every=5, start_step=3) == [2, 5, 5]
    assert window_lengths(1500, flush_every=700) == [700, 700, 100]


def test_a_short_run_is_delivered():
    assert window_lengths(3, flush_every=20) == [3]


def test_a_loop_that_crosses_a_multiple_closes_the_window():
    stages = Stages()
    FakeDevice(iterations_per_loop=4).train(ss.Tracker([stages], flush_every=10), 40)
    assert [window.steps[-1] for window in stages.windows] == [12, 20, 32, 40]


def test_the_default_is_100_steps_or_a_second(clock):
    def slow_step():
        clock[0] += 0.25
        return {}

    assert window_lengths(250) == [100, 100, 50]
    assert window_lengths(10, slow_step) == [4, 4, 2]
    assert window_lengths(10, slow_step, flush_every=8) == [8, 2]


def test_a_window_closes_before_arrays_outgrow_the_byte_limit():
    image = np.zeros(schedule.BYTE_LIMIT // 4 + 1, np.uint8)
    assert window_lengths(7, lambda: {"image": image}, flush_every=100) == [3, 3, 1]


def test_plain_numbers_count_towards_the_byte_limit_too(monkeypatch):
    monkeypatch.setattr(schedule, "BYTE_LIMIT", 2**20)
    lengths = window_lengths(10_000, lambda: {"loss": 1.0}, flush_every=10**9)
    assert sum(lengths) == 10_000
    assert 1000 < max(lengths) < 2**20 / 300


def test_evaluation_windows_follow_the_batch():
    stages = Stages()
    with ss.Tracker([stages], flush_every=4, start_step=3).run("eval") as tracker:
        for _ in range(6):
            tracker.record(loss=1.0)
    assert [window.steps.tolist() for window in stages.windows] == [[3] * 4, [3] * 2]
    assert tracker.latest == {}


def test_a_callback_may_evaluate_and_report_and_all_see_rows_in_order():
    class Evaluate(Stages):
        priority = 1

        def on_window(self, tracker, window):
            if window.phase == "train":
                with tracker.run("eval"):
                    tracker.record(loss=0.5)
                tracker.report(accuracy=tracker.step)
                assert tracker.latest["accuracy"] == tracker.step
            super().on_window(tracker, window)

    first, second = Evaluate(), Stages()
    FakeDevice().train(ss.Tracker([first, second], flush_every=2), 3)
    expected = [("train", 2), ("eval", 2), ("report", 2), ("train", 3), ("eval", 3), ("report", 3)]
    for stages in (first, second):
        assert [(window.phase, window.steps[-1]) for window in stages.windows] == expected
    assert second.seen.index("eval window [2]") < second.seen.index("eval end 2")


@pytest.mark.parametrize(("flush", "expected"), [(True, [1 / 3, 1 / 6]), (False, [None, None])])
def test_when_makes_latest_current_only_on_request(flush, expected):
    seen = []
    look = ss.when(ss.Every(3), flush=flush)(lambda t: seen.append(t.latest.get("loss")))
    FakeDevice().train(ss.Tracker([look], flush_every=100), 6)
    assert seen == expected


def test_windows_close_by_time_after_the_systems_clock_is_set_back(clock, monkeypatch):
    stages, set_back = Stages(), [0]
    monkeypatch.setattr(time, "time", lambda: 2e9 + clock[0] - set_back[0])
    monkeypatch.setattr("stepsignal.support.clock.time", lambda: clock[0])
    with ss.Tracker([stages]) as tracker:
        for step in range(8):
            clock[0], set_back[0] = clock[0] + 0.5, 3600 * (step >= 2)
            tracker.record()
    assert stages.lengths == [2] * 4
    assert [window.times[0] - 2e9 for window in stages.windows[:2]] == [0.5, 1.5 - 3600]
