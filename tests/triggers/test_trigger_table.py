"""One table of expected firings, for plain, jumping and resumed runs."""

import json
from math import inf, nan

import numpy as np
import pytest

import stepsignal as ss
from helpers import firings

VALUES = [nan, 5, 4, 4, 6, 3.9, nan, -inf, 7, 1, 8, 9]  # of steps 1 to 12, in epochs of 6
TABLE = [
    (lambda: ss.Every(5), [5, 10]),
    (lambda: ss.Every(1, "epoch"), [6, 12]),
    (lambda: ss.At(4), [4]),
    (lambda: ss.At(fraction=0.75), [9]),
    (lambda: ss.AtEnd(), [12]),
    (lambda: ss.Below("x", 4), [6]),
    (lambda: ss.Above("x", 5), [5]),
    (lambda: ss.Improved("x", mode="min"), [2, 3, 6, 10]),
    (lambda: ss.Improved("x", min_delta=0.5, mode="min"), [2, 3, 10]),
    (lambda: ss.Improved("x", mode="max"), [2, 5, 9, 11, 12]),
    (lambda: ss.Improved("x", mode="max", min_delta=1), [2, 9, 12]),
    (lambda: ss.Stalled("x", mode="min"), [1, 4, 5, 7, 8, 9, 11, 12]),
    (lambda: ss.Stalled("x", 3, mode="min"), [9]),
    (lambda: ss.Stalled("x", 2, min_delta=0.5, mode="min"), [5, 7, 9, 12]),
    (lambda: ss.Stalled("x", 2, mode="max"), [4, 7]),
    (lambda: ss.At(1) | ss.Above("x", 7), [1, 11]),
]
table = pytest.mark.parametrize(("make", "expected"), TABLE, ids=[repr(m()) for m, _ in TABLE])


def run(make, loop=1, cut=None, state=None, reports=False):
    """Return the steps at which the trigger fired, and the state at the cut."""
    callback, steps = firings(make())
    tracker = ss.Tracker([callback], total_steps=12, flush_every=1)
    if state:
        tracker.load_state_dict(json.loads(state))
    tracker.begin("train")
    for _ in tracker.epochs(2):
        for _ in tracker.steps(range(6 // loop), skip_done=True):
            values = {"x": np.array(VALUES[tracker.step : tracker.step + loop])}
            tracker.record_loop(loop, each={} if reports else values)
            if reports:
                tracker.report(x=values["x"][0])
            if tracker.step == cut:
                state = json.dumps(tracker.state_dict(), allow_nan=False)
                tracker.end(InterruptedError())
                return steps, state
    tracker.end()
    return steps, None


@table
@pytest.mark.parametrize("reports", [False, True])
def test_plain(make, expected, reports):
    assert run(make, reports=reports)[0] == expected


@table
def test_jumping(make, expected):
    assert run(make, loop=3)[0] == [-(-step // 3) * 3 for step in expected]


@table
def test_resumed_at_any_step(make, expected):
    for cut in range(1, 12):
        before, state = run(make, cut=cut)
        assert before + run(make, state=state)[0] == expected


def test_a_name_that_never_appears_is_warned_of_early():
    with ss.Tracker([ss.StopWhen(ss.Above("acuracy", 1))]) as tracker:
        tracker.report(accuracy=1)
        tracker.report(accuracy=1)
        with pytest.warns(UserWarning, match=r"'acuracy'.*\['accuracy'\]"):
            tracker.report(accuracy=1)


def test_a_value_that_is_no_number_is_named():
    tracker = ss.Tracker([ss.StopWhen(ss.Below("x", 1))])
    with pytest.raises(TypeError, match=r"Below\('x', 1.0\) needs one real number"), tracker:
        tracker.report(x=np.ones(2))


def test_at_end_is_silent_after_an_error():
    callback, steps = firings(ss.AtEnd())
    with pytest.raises(KeyError), ss.Tracker([callback]):
        raise KeyError
    assert steps == []
