import threading

import pytest

import stepsignal as ss
from helpers import Stages


class SinkStages(Stages, ss.Sink):
    pass


def test_the_sink_sees_what_it_would_see_in_the_foreground():
    near, far = SinkStages(), SinkStages()
    with ss.Tracker([near, ss.Background(far, capacity=2)], flush_every=3) as tracker:
        for _ in tracker.epochs(3):
            for _ in tracker.steps(range(10)):
                tracker.record(loss=1.0)
            with tracker.run("eval"):
                tracker.record()
    assert far.seen == near.seen


def test_training_waits_when_the_queue_is_full():
    gate, arrived, queued = threading.Event(), [], threading.Semaphore(0)
    slow = ss.Output(lambda rows: (gate.wait(), arrived.append(rows[0]["step"])), every=1)
    tracker = ss.Tracker([ss.Background(slow, capacity=2)], flush_every=1)

    def train():
        with tracker:
            for _ in range(10):
                tracker.record()
                queued.release()

    thread = threading.Thread(target=train)
    thread.start()
    taken = [queued.acquire(timeout=wait) for wait in (30, 30, 30, 0.1)]
    gate.set()
    thread.join()
    assert taken == [True, True, True, False]  # one in the sink, and two in the queue
    assert arrived == list(range(1, 11))


@pytest.mark.parametrize("steps", [1, 1000])
def test_an_error_reaches_the_loop_and_nothing_hangs(steps):
    failing = ss.Background(ss.Output(lambda rows: 1 / 0, every=1))
    with pytest.raises(ZeroDivisionError), ss.Tracker([failing], flush_every=1) as tracker:
        for _ in range(steps):
            tracker.record()
    assert tracker.step < 100


def test_under_warn_training_goes_on(caplog):
    failing = ss.Background(ss.Output(lambda rows: 1 / 0, every=1))
    with ss.Tracker([failing], on_sink_error="warn") as tracker:
        tracker.record()
    assert "Output failed" in caplog.text


def test_an_action_is_refused():
    with pytest.raises(TypeError, match="instance of Sink"):
        ss.Background(ss.StopOnNonFinite())


def test_an_output_gets_its_rows_as_soon_as_they_exist():
    stages = Stages()
    with ss.Tracker([ss.Background(ss.Output(len, 5)), stages], flush_every=100) as tracker:
        for _ in range(12):
            tracker.record()
    assert stages.lengths == [5, 5, 2]
