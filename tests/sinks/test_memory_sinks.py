import pytest

import stepsignal as ss
from stepsignal.testing import FakeDevice


@pytest.mark.parametrize(
    ("every", "loop", "expected"),
    [
        (10, 1, [(10, 10), (10, 20), (5, 25)]),
        (10, 4, [(10, 12), (10, 20), (5, 25)]),
        (2, 25, [(2, 25)] * 12 + [(1, 25)]),
        (0, 1, [(25, 25)]),
    ],
)
def test_output_gets_exact_lists_as_soon_as_they_exist(every, loop, expected):
    calls = []
    output = ss.Output(lambda rows: calls.append((rows, tracker.step)), every)
    tracker = ss.Tracker([output], flush_every=7 if loop == 1 else 100)
    FakeDevice(iterations_per_loop=loop).train(tracker, 25)
    assert [(len(rows), step) for rows, step in calls] == expected
    assert [row["step"] for rows, _ in calls for row in rows] == list(range(1, 26))


def test_output_keeps_phases_apart():
    calls = []
    with ss.Tracker([ss.Output(calls.append, 2)]) as tracker:
        for _ in range(3):
            tracker.record()
            with tracker.run("eval"):
                tracker.record()
    phases = [[row["phase"] for row in rows] for rows in calls]
    assert phases == [["train"] * 2, ["eval"] * 2, ["train"], ["eval"]]


def test_history_keeps_the_last_rows_of_each_phase():
    history = ss.History(last=3)
    with ss.Tracker([history], flush_every=4) as tracker:
        tracker.report(accuracy=0.5)
        for step in range(1, 11):
            tracker.record({"early": 1} if step < 8 else {"even": step} if step % 2 == 0 else {})
    assert history.window().steps.tolist() == [8, 9, 10]
    assert history.window().names == ("even",)
    assert history.window().steps_of("even").tolist() == [8, 10]
    assert history.window("report")["accuracy"].tolist() == [0.5]
    assert len(history.window("eval")) == 0
