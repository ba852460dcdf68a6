import pytest

import stepsignal as ss
from helpers import firings
from stepsignal.groups import process_group
from stepsignal.testing import FakeDevice


@pytest.mark.parametrize(
    ("trigger", "loop", "expected"),
    [
        (ss.Every(10), 1, [10, 20, 30, 40]),
        (ss.Every(10), 4, [12, 20, 32, 40]),
        ((15, "iteration"), 1, [15, 30]),
        (ss.At(7), 4, [8]),
        (ss.At(fraction=0.9), 1, [36]),
        (ss.Every(20) | ss.At(20) | (25, "iteration"), 1, [20, 25, 40]),
    ],
)
def test_step_triggers_fire_on_crossing_and_force_no_flush(trigger, loop, expected):
    callback, steps = firings(trigger)
    device = FakeDevice(iterations_per_loop=loop)
    device.train(ss.Tracker([callback], total_steps=40, flush_every=100), 40)
    assert steps == expected
    assert device.waits == 1


def test_a_fraction_is_not_thrown_off_by_rounding():
    callback, steps = firings(ss.At(fraction=0.07))
    FakeDevice().train(ss.Tracker([callback], total_steps=100), 100)
    assert steps == [7]


def test_a_fraction_without_a_total_fails_at_the_first_step():
    tracker = ss.Tracker([firings(ss.At(fraction=0.5))[0]])
    with pytest.raises(ValueError, match="needs a total"):
        FakeDevice().train(tracker, 100)
    assert tracker.step == 1


def test_triggers_follow_training_alone():
    callback, steps = firings(ss.Every(2, "epoch") | ss.Every(5))
    with ss.Tracker([callback]) as tracker:
        for _ in tracker.epochs(4):
            tracker.record_loop(2)
            with tracker.run("eval"):
                tracker.record_loop(5)
    assert steps == [4, 6, 8]


def test_seconds_are_counted_while_training_runs(monkeypatch):
    now = [0]
    monkeypatch.setattr(process_group, "monotonic", lambda: now[0])
    callback, steps = firings(ss.Every(10, "second"))
    tracker = ss.Tracker([callback])
    now[0] = 1000
    with tracker:
        for _ in range(10):
            now[0] += 4
            tracker.record()
    assert steps == [3, 5, 8, 10]


def test_a_shared_trigger_is_asked_once():
    class EveryOtherRow(ss.Trigger):
        rows = 0

        def after_row(self, tracker, row):
            self.rows += 1
            return self.rows % 2 == 0

    trigger = EveryOtherRow()
    (first, first_steps), (second, second_steps) = firings(trigger), firings(trigger | ss.At(1))
    FakeDevice().train(ss.Tracker([first, second], flush_every=4), 6)
    assert first_steps == [4, 4, 6]
    assert second_steps == [1, 4, 4, 6]
