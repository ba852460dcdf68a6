"""Ten times the work takes about ten times the calls. benchmarks/growth.py measures the time."""

import itertools
import sys
import tracemalloc
import weakref

import pytest

import stepsignal as ss


def train(callbacks, rows, **options):
    with ss.Tracker(callbacks, **options) as tracker:
        for row in rows:
            tracker.record(row)


def flushing_at_each_row(n):
    steps = []
    callback = ss.when(ss.Improved("loss"), flush=True)(
        lambda tracker: steps.append(tracker.trigger_row["step"])
    )
    train([callback], ({"loss": -step} for step in range(2 * n)), flush_every=n, overlap=True)
    assert steps == list(range(1, 2 * n + 1))


def a_trigger_for_each_name(n):
    row = {f"value {at}": 0.5 for at in range(n)}
    train([ss.StopWhen(ss.Below(name, 1)) for name in row], [row])


def firing_among_new_names(n):
    rows = ({"loss": -step, f"value {step}": 0.5} for step in range(2 * n))
    train([ss.when(ss.Improved("loss"))(lambda tracker: None)], rows, flush_every=2 * n)


def count_calls(case, n):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        case(n)
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize(
    "case", [flushing_at_each_row, a_trigger_for_each_name, firing_among_new_names]
)
def test_calls_grow_in_proportion(case):
    case(2)  # imports
    assert count_calls(case, 600) < 11 * count_calls(case, 60)


def test_a_window_with_a_new_name_in_each_row_is_written_in_little_memory(tmp_path):
    rows = [{f"value {step}": step} for step in range(2000)]
    sink = ss.JsonLines(tmp_path / "run")
    tracemalloc.start()
    try:
        train([sink], rows, flush_every=2000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20  # a cell for each name in each row would take 32 MB
    assert ss.read_run(sink.path).steps_of("value 1999").tolist() == [2000]


def test_a_finished_tracker_is_freed_without_the_garbage_collector():
    with ss.Tracker([ss.History()], handle_signals=False) as tracker:  # 3.7's signal has cycles
        tracker.record(loss=1.0)
    alive = weakref.ref(tracker)
    del tracker
    assert alive() is None
