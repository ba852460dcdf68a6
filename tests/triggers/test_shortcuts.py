"""Built-in triggers skip steps and scan columns. Inside a user's trigger they can do neither."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import firings


class Wrapped(ss.Trigger):
    def __init__(self, inner):
        self.after_step = lambda *arguments: inner.after_step(*arguments)
        self.after_row = lambda *arguments: inner.after_row(*arguments)


TRIGGERS = [
    lambda: ss.Every(7),
    lambda: ss.At(11),
    lambda: ss.At(fraction=0.3),
    lambda: ss.Above("x", 2),
    lambda: ss.Below("x", 1),
    lambda: ss.Improved("x", min_delta=0.5, mode="min"),
    lambda: ss.Stalled("x", 3, mode="max"),
    lambda: ss.Stalled("x", mode="min"),
]
VALUES = st.sampled_from([None, math.nan, math.inf, 0, 0.5, 1, 2, 2.5, 3])


@pytest.mark.filterwarnings("ignore:.*has not appeared")
@given(st.lists(st.tuples(st.sampled_from([1, 1, 1, 5]), VALUES)), st.integers(1, 30))
def test_they_fire_as_if_asked_at_every_step_and_row(steps, flush_every):
    def fired(wrap):
        seen = []

        def noting(index):
            def note(tracker):
                row = tracker.trigger_row or {}
                seen.append((index, tracker.step, row.get("step"), repr(row.get("x")), len(row)))

            return note

        callbacks = [ss.when(wrap(make()))(noting(n)) for n, make in enumerate(TRIGGERS)]
        with ss.Tracker(callbacks, total_steps=50, flush_every=flush_every) as tracker:
            for count, value in steps:
                if count == 1:
                    tracker.record(x=value)
                else:
                    tracker.record_loop(count, last={"x": value})
        return seen

    assert fired(lambda trigger: trigger) == fired(Wrapped)


def test_a_change_between_two_steps_is_noticed():
    every = ss.Every(1000)
    (often, often_at), (half, half_at) = firings(every), firings(ss.At(fraction=0.5))
    once, once_at = firings(ss.At(90))
    with ss.Tracker([often, half, once], total_steps=1000) as tracker:
        while tracker.step < 95:
            tracker.record(loss=1.0)
            if tracker.step == 5:
                tracker.total_steps = 20
            if tracker.step == 15:
                every.n = 40
            if tracker.step == 45:
                tracker.step = 78
    assert (often_at, half_at, once_at) == ([40, 80], [10], [90])


def test_a_subclass_is_asked_its_own_questions():
    class Odd(ss.Every):
        def after_step(self, tracker, previous_step):
            return tracker.step % 2

    class Always(ss.Improved):
        def after_row(self, tracker, row):
            return True

    (odd, odd_at), (always, always_at) = firings(Odd(1000)), firings(Always("loss"))
    with ss.Tracker([odd, always]) as tracker:
        for _ in range(6):
            tracker.record(loss=1.0)
    assert (odd_at, len(always_at)) == ([1, 3, 5], 6)
