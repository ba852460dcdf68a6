"""When the ranks of a group speak between two windows' ends."""

import pytest

import stepsignal as ss
from stepsignal.groups import sync_interval


class Mirror(ss.Group):
    size = 2

    def __init__(self):
        self.positions = []

    def exchange(self, message, merge):
        self.positions.append(message.position)
        return merge([message, message])


def check_ins(monkeypatch, step_seconds, callbacks=(), **options):
    group = Mirror()
    tracker = ss.Tracker(callbacks, group=group, total_steps=200, **options)
    clock = [0.0]
    monkeypatch.setattr(sync_interval, "monotonic", lambda: clock[0])
    with tracker:
        for step in tracker.steps():
            clock[0] += step_seconds(step)
            tracker.record(loss=1.0)
    return [step for call, step in group.positions if call == "heartbeat"], tracker.step


@pytest.mark.parametrize(
    ("seconds", "options", "expected"),
    [
        (1 / 128, {}, [1]),
        (1 / 32, {}, [1, 33, 65, 97, 132, 164, 196]),
        (1 / 32, {"grace_seconds": 20}, [1, 33, 65, 97, 132, 164, 196]),
        (1 / 32, {"flush_every": 50}, [1, 33, 82, 132, 182]),
        (1 / 32, {"flush_every": 5}, []),
        (3, {}, [step for step in range(1, 200) if step != 100]),
    ],
)
def test_they_come_only_where_a_window_would_outlast_a_second(
    monkeypatch, seconds, options, expected
):
    assert check_ins(monkeypatch, lambda _: seconds, **options)[0] == expected


def test_an_exchange_before_the_first_step_does_not_put_them_off(monkeypatch):
    at_start = ss.when(ss.Every(1000, at_start=True), flush=True)(lambda tracker: None)
    assert check_ins(monkeypatch, lambda _: 1 / 32, [at_start])[0][:3] == [1, 33, 65]


def test_a_slow_first_step_costs_one_more(monkeypatch):
    assert check_ins(monkeypatch, lambda step: 1 / 128 if step else 60)[0] == [1, 2]


def test_they_move_neither_a_window_nor_a_stop(monkeypatch):
    class Sizes(ss.Callback):
        seen = []

        def on_window(self, tracker, window):
            self.seen.append(len(window))

    assert check_ins(monkeypatch, lambda _: 1, [Sizes(), ss.StopWhen(ss.At(5))])[1] == 100
    assert Sizes.seen == [100]
