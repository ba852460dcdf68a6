"""`add`, `discard` and the rules of `reduce`, within one process."""

import json
import math

import numpy as np
import pytest

import stepsignal as ss
from helpers import timeless
from stepsignal.testing import FakeDevice

BY_TOKENS = {"tokens": "sum", "loss": ss.Weighted("tokens")}


def one_step(calls, reduce=None, **recorded):
    history = ss.History()
    with ss.Tracker([history], reduce=reduce) as tracker:
        for values in calls:
            tracker.add(values)
        tracker.record(recorded)
    window = history.window()
    return {name: window.rows()[0][name] for name in window.names}


def test_without_a_rule_the_loss_is_averaged_and_else_the_last_stays():
    calls = [{"loss": 1.0, "n": 1, "note": "a"}, {"loss": 2.0, "n": 2, "note": "b", "m": 5}]
    assert one_step(calls, loss=6.0, m=6) == {"loss": 3.0, "n": 2, "note": "b", "m": 6}


@pytest.mark.parametrize(
    ("rule", "values", "expected"),
    [
        ("mean", [1, 2], 1.5),
        ("mean", [0.1] * 3, 0.1),
        ("mean", [True, False], 0.5),
        ("sum", [2**70, 1], 2**70 + 1),
        ("sum", [True, True], 2),
        ("max", [False, True, False], True),
        ("min", [3, -(2**60) - 1], -(2**60) - 1),
        ("last", ["a", np.zeros(3), 2], 2),
        ("sum", [np.uint8([200, 1])] * 2, [400, 2]),
        ("mean", [[1, 2], [2, 4]], [1.5, 3.0]),
        ("max", [[1, 5], [2, 4]], [2, 5]),
    ],
)
def test_each_rule(rule, values, expected):
    result = one_step([{"x": value} for value in values], {"x": rule})["x"]
    result = result.tolist() if isinstance(result, np.ndarray) else result
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize("rule", ["mean", "sum", "max", "min"])
@pytest.mark.parametrize("values", [(math.nan, 1.0), (1.0, math.nan)])
def test_no_rule_hides_a_nan(rule, values):
    assert math.isnan(one_step([{"x": value} for value in values], {"x": rule})["x"])


def test_a_name_goes_before_the_first_pattern_that_matches():
    reduce = {"n/*": "sum", "*": "max", "n/low": "min", "f1[0]": "sum"}
    calls = [dict.fromkeys(("n/all", "n/low", "other", "f1[0]"), value) for value in (3, 2)]
    assert one_step(calls, reduce) == {"n/all": 5, "n/low": 2, "other": 3, "f1[0]": 5}


def test_a_weighted_mean_leaves_out_what_has_no_weight():
    calls = [{"loss": 1.0, "tokens": 10}, {"loss": math.nan, "tokens": 0}]
    assert one_step(calls, BY_TOKENS, loss=2.0, tokens=90) == {"loss": 1.9, "tokens": 100}


def test_a_missing_weight_counts_as_1_with_one_warning():
    with pytest.warns(UserWarning, match="'loss' came without its weight 'tokens'") as caught:
        row = one_step([{"loss": 8.0}, {"loss": 2.0}, {"loss": 0.0, "tokens": 3}], BY_TOKENS)
    assert (row, len(caught)) == ({"loss": 2.0, "tokens": 3}, 1)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"n": "many"}, "'n' by 'sum': it is text"),
        ({"n": [1, 2]}, r"'n' by 'sum': its shape is \(2,\), and was \(\)"),
        ({"loss": 1.0, "tokens": [1, 2]}, "'tokens' as a weight"),
        ({"x": object()}, "cannot record 'x'"),
        ({"step": 1}, "'step' is reserved"),
    ],
)
@pytest.mark.parametrize("call", ["add", "record"])
def test_a_refused_value_is_named_and_the_others_stay(call, bad, message):
    history = ss.History()
    with ss.Tracker([history], reduce={"n": "sum", "m": "sum", **BY_TOKENS}) as tracker:
        tracker.add(n=1, m=1, loss=3.0, tokens=2)
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(tracker, call)({"m": 100, **bad})
        tracker.record(n=2)
    common = {"step": 1, "epoch": 0, "phase": "train"}
    assert timeless(history.window()) == [{**common, "loss": 3.0, "n": 3, "m": 1, "tokens": 2}]


def test_discard_drops_only_what_the_coming_step_has():
    history = ss.History()
    with ss.Tracker([history]) as tracker:
        tracker.add(loss=1.0)
        tracker.record()
        tracker.add(loss=math.inf, overflow=True)
        tracker.discard()
        tracker.record(loss=2.0)
    assert history.window().names == ("loss",)
    assert history.window()["loss"].tolist() == [1.0, 2.0]


def test_device_values_are_taken_at_the_call_with_no_wait():
    history, device = ss.History(), FakeDevice(lambda step: {"loss": 1.0 * step, "tokens": step})
    with ss.Tracker([history], reduce=BY_TOKENS) as tracker:
        for _ in range(2):
            tracker.add(device.run())
            tracker.add(device.run())
            tracker.record()
        assert device.waits == 0
    assert device.waits == 1
    assert history.window()["loss"].tolist() == [5 / 3, 25 / 7]


def test_each_phase_has_its_own_additions():
    history = ss.History()
    with ss.Tracker([history], reduce={"n": "sum"}) as tracker:
        tracker.add(n=1)
        with tracker.run("eval"):
            tracker.add(n=10)
            tracker.record()
            tracker.add(n=100)
        tracker.record_loop(2, each={"n": [5, 6]})
        tracker.add(n=1000)
    with tracker:
        tracker.record(n=0)
    assert history.window()["n"].tolist() == [5, 7, 0]
    assert history.window("eval")["n"].tolist() == [10]


class AddsAtStepEnd(ss.Callback):
    def on_step_end(self, tracker):
        if tracker.step == 2:
            tracker.flush()
        tracker.add(late=tracker.step, n=10)


@pytest.mark.parametrize("flush_every", [1, 100])
def test_in_step_end_values_go_to_that_step(flush_every):
    history, marks = ss.History(), ss.when(ss.At(3))(lambda tracker: tracker.add(mark=True))
    callbacks = [history, AddsAtStepEnd(), marks]
    with ss.Tracker(callbacks, flush_every=flush_every, reduce={"n": "sum"}) as tracker:
        tracker.record(loss=0.5)
        tracker.record(n=1)
        tracker.add(n=1)
        tracker.record(n=1)
    train, reports = history.window(), history.window("report")
    assert (train.steps_of("late").tolist(), train["late"].tolist()) == ([1, 3], [1, 3])
    assert (train["n"].tolist(), train.steps_of("mark").tolist()) == ([10, 1, 12], [3])
    assert (reports.steps.tolist(), reports["late"].tolist()) == ([2], [2])


def test_an_evaluation_inside_step_end_adds_to_its_own_batch():
    @ss.when(ss.At(1))
    def evaluate(tracker):
        with tracker.run("eval"):
            tracker.add(right=1)
            tracker.record()

    history = ss.History()
    with ss.Tracker([history, evaluate]) as tracker:
        tracker.record()
    assert history.window("eval").names == ("right",)
    assert len(history.window("report")) == 0


def test_a_weighted_value_from_step_end_joins_the_recorded_one():
    history, more = ss.History(), ss.when(ss.Every(1))(lambda one: one.add(loss=5.0, tokens=1))
    with ss.Tracker([history, more], reduce=BY_TOKENS) as tracker:
        tracker.record(loss=1.0, tokens=3)
    assert (history.window()["loss"].tolist(), history.window()["tokens"].tolist()) == ([2], [4])


@pytest.mark.parametrize(("has_begun", "expected"), [(False, [2.0, 4]), (True, [1.0, 3])])
def test_a_resume_keeps_additions_unless_their_step_is_trained_again(has_begun, expected):
    with ss.Tracker(reduce=BY_TOKENS) as first:
        if has_begun:
            first.begin_step()
        first.add(loss=5.0, tokens=FakeDevice(lambda step: {"n": 1}).run()["n"])
        state = json.dumps(first.state_dict(), allow_nan=False)
    history = ss.History()
    tracker = ss.Tracker([history], reduce=BY_TOKENS)
    tracker.load_state_dict({**json.loads(state), "callbacks": {"History": {}}})
    with tracker:
        tracker.record(loss=1.0, tokens=3)
    assert [history.window()[name].item() for name in ("loss", "tokens")] == expected


@pytest.mark.parametrize("monitor", [ss.Total, ss.Throughput])
@pytest.mark.parametrize(("reduce", "expected"), [(None, 6), ({"tok*": "max"}, 3)])
def test_a_count_is_summed_unless_it_has_a_rule(monitor, reduce, expected):
    with ss.Tracker([monitor("tokens", "loss")], reduce=reduce) as tracker:
        for count in (1, 3):
            tracker.add(tokens=count, loss=1.0)
        tracker.record(tokens=2)
    assert (tracker.latest["tokens"], tracker.latest["loss"]) == (expected, 1.0)


def test_a_rule_that_matches_no_name_is_warned_of():
    rules = {"tokns": "sum", "grad/*": "max", "correct": "sum", "other*": "sum"}
    with pytest.warns(UserWarning, match=r"'other\*' of reduce") as caught:  # noqa: PT031, SIM117
        with ss.Tracker(reduce=rules, flush_every=1) as tracker:
            tracker.record(tokens=1, grad={"norm": 1.0})
            assert "did you mean 'tokens'" in str(caught[0].message)
            with tracker.run("eval"):
                tracker.record(correct=1)
    assert len(caught) == 2


@pytest.mark.parametrize(("rule", "expected"), [("sum", 2**63 + 2), ("mean", 2.0**62)])
def test_large_integers_in_arrays_do_not_wrap(rule, expected):
    with ss.Tracker([ss.Averages("n")], reduce={"n": rule}) as tracker:
        for _ in range(2):
            tracker.add(n=np.array([2**62 + 1]))
        tracker.record()
        with tracker.run("eval"):
            for _ in range(2):
                tracker.record(n=np.array([2**62 + 1]))
    assert tracker.latest["n"].tolist() == tracker.latest["eval/n"].tolist() == [expected]


def test_a_sum_that_no_array_can_hold_is_an_error_and_loses_no_other_value():
    tracker = ss.Tracker(reduce={"n": "sum"})
    with pytest.raises(OverflowError, match="does not fit into 64 bits"), tracker:
        for _ in range(5):
            tracker.add(n=np.array([2**62]))
        tracker.record(loss=0.5)
    assert tracker.latest == {"loss": 0.5}
