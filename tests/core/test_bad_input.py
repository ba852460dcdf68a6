import numpy as np
import pytest

import stepsignal as ss


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ss.Tracker(flush_every=0), "flush_every must be at least 1, got 0"),
        (lambda: ss.Tracker(flush_every=2.5), "flush_every must be a whole number, got 2.5"),
        (lambda: ss.Tracker(start_step=-1), "start_step must be at least 0, got -1"),
        (lambda: ss.Tracker(target_loss=float("nan")), "target_loss must be finite"),
        (lambda: ss.Tracker(on_sink_error="ignore"), "'raise', 'warn', got 'ignore'"),
        (
            lambda: ss.Tracker(reduce={"a": "avg"}),
            r"reduce\['a'\].*'mean', 'sum', 'max', 'min', 'last' or Weighted.*got 'avg'",
        ),
        (lambda: ss.Tracker(reduce={"a": sum}), "one of 'mean'"),
        (lambda: ss.Tracker(reduce="sum"), "reduce must be a mapping"),
        (lambda: ss.Tracker(reduce={1: "sum"}), "a name or a pattern, got 1"),
        (lambda: ss.Weighted(3), "name of a value.*got 3"),
        (lambda: ss.Tracker([ss.History]), r"class History.*instance: History\("),
        (lambda: ss.Tracker(ss.History()), "must be a list"),
        (lambda: ss.Tracker([print]), "stepsignal.when"),
        (lambda: ss.Tracker([ss.History()] * 2), "twice"),
        (lambda: ss.Tracker().begin("valid"), "'predict', got 'valid'"),
        (lambda: ss.Every(1, "minute"), "'second', got 'minute'"),
        (lambda: ss.Every(0), "n must be at least 1"),
        (lambda: ss.At(), "a step or a fraction"),
        (lambda: ss.At(fraction=90), "at most 1, got 90"),
        (lambda: ss.Log(100), r"Every\(100\).*got 100"),
        (lambda: ss.Output(print, every=-1), "every must be at least 0"),
        (lambda: ss.Output(None), "fn must be a function"),
        (lambda: ss.History().window("valid"), "got 'valid'"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.record(step=3), "'step' is reserved.*my_step"),
        (lambda t: t.report({"time": 3}), "'time' is reserved"),
        (lambda t: t.record(loss=None, x=1), "'loss'.*None.*leave the name out"),
        (lambda t: t.record({"loss": None}), "'loss'.*None.*leave the name out"),
        (lambda t: t.record(x=[[1, 2], [3]]), "'x'.*list with items of different shapes"),
        (lambda t: t.record(x=[1, "a"]), "'x'.*list with text"),
        (lambda t: t.record(x=[1, None]), "'x'.*None"),
        (lambda t: t.record({1: 1, "1": 2}), "'1' is given twice"),
        (lambda t: t.record(a={"b": object()}), "'a/b'.*object"),
        (lambda t: t.record(x=np.array([None])), "'x'.*dtype object"),
        (lambda t: t.record(x=np.ma.masked_invalid([np.nan])), "'x'.*masked"),
        (lambda t: t.record(x=np.datetime64("2020")), "'x'.*datetime64"),
        (lambda t: t.record(0.5), "need names.*float"),
        (lambda t: t.record({0.5: 1}), "string or an integer, got 0.5"),
        (lambda t: t.record({"": 1}), "non-empty string"),
        (lambda t: t.record({"a": 1}, a=2), "'a' is given twice"),
        (lambda t: t.record_loop(4, {"loss": np.ones(3)}), r"'loss'.*\(3,\).*axis of 4"),
        (lambda t: t.record_loop(4, {"lr": 0.1}), "'lr'.*goes in `last`"),
        (lambda t: t.record_loop(1, {"a": np.ones(1)}, {"a": 1}), "'a' is given twice"),
        (lambda t: t.record_loop(0), "n must be at least 1"),
    ],
)
def test_a_refused_call_counts_no_step_and_loses_no_row(call, message):
    history = ss.History()
    with ss.Tracker([history]) as tracker:
        tracker.record(loss=1.0)
        with pytest.raises((TypeError, ValueError), match=message):
            call(tracker)
        tracker.record(loss=2.0)
    assert history.window().steps.tolist() == [1, 2]
    assert history.window()["loss"].tolist() == [1.0, 2.0]


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.record(),
        lambda t: t.record_loop(2),
        lambda t: t.report(a=1),
        lambda t: t.add(a=1),
        lambda t: t.discard(),
        lambda t: t.steps([]),
        lambda t: t.epochs(1),
    ],
)
def test_recording_needs_a_run(call):
    with pytest.raises(RuntimeError, match="outside a run.*with tracker"):
        call(ss.Tracker())


def test_a_loop_that_never_records_is_warned_of_after_its_first_epoch():
    with ss.Tracker() as tracker:
        epochs = tracker.epochs(2)
        next(epochs)
        list(tracker.steps(range(3)))
        with pytest.warns(UserWarning, match=r"call tracker\.record"):
            next(epochs)
    with pytest.warns(UserWarning, match="no step is recorded"), ss.Tracker() as tracker:
        list(tracker.steps(range(3)))
