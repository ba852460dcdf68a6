import contextlib
import itertools
import os
import threading
from pathlib import Path

import pytest

import stepsignal as ss
from helpers import Stages
from stepsignal.sinks import background
from systems import interrupted_at_line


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


def test_with_a_new_name_at_each_step_latest_is_right_and_is_not_copied_each_time():
    class Looking(ss.Sink):
        def __init__(self):
            self.seen, self.copies = [], {}

        def on_step_end(self, tracker):
            self.seen.append((len(tracker.latest), sum(tracker.latest.values())))
            self.copies[id(tracker.latest)] = tracker.latest

    near, far = Looking(), Looking()
    with ss.Tracker([near, ss.Background(far)], flush_every=3) as tracker:
        for step in range(1000):
            tracker.record({f"name{step}": step}, loss=step)
    assert far.seen == near.seen
    assert len(far.copies) < 300


@pytest.mark.parametrize("call", ["record", "add", "discard"])
def test_the_sink_cannot_touch_a_step_that_training_has_left_behind(call):
    class Meddler(ss.Sink):
        def on_step_end(self, tracker):
            getattr(tracker, call)()

    tracker = ss.Tracker([ss.Background(Meddler())])
    with pytest.raises(AttributeError, match=f"cannot call tracker.{call}"), tracker:
        tracker.record(loss=1.0)


def test_a_ctrl_c_at_any_line_of_handing_over_loses_no_call():
    for line in itertools.count(1):
        far, finished = SinkStages(), False
        with contextlib.suppress(KeyboardInterrupt), ss.Tracker([ss.Background(far)]) as tracker:
            interrupted_at_line(line, lambda: (tracker.begin_epoch(), tracker.state_dict()))
            finished = True
        assert far.seen[-2:] == ["train end 0", "exit"]
        if finished:
            break
    assert line > 50


def test_no_save_waits_for_a_stuck_sink_and_training_does_only_after_a_save(tmp_path, monkeypatch):
    for name in ("CATCH_UP_SECONDS", "STUCK_SINK_SECONDS"):
        monkeypatch.setattr(background, name, 0.01)
    gate, arrived = threading.Event(), []
    stuck = ss.Output(lambda rows: (gate.wait(), arrived.append(rows[0]["step"])), every=1)

    def save(path):
        Path(path).write_text("")
        if tracker.step > 2:  # the queue has run over
            gate.set()

    saving = ss.defaults(tmp_path, snapshot=ss.At(2) | ss.AtEnd(), keep=9)
    controls = ss.Controls(save=save, load=print)
    with ss.Tracker([*saving, ss.Background(stuck, capacity=2)], controls=controls) as tracker:
        for _ in tracker.steps(range(6)):
            tracker.record(loss=1.0)
    assert sorted(os.listdir(tmp_path / "snapshots")) in (["2", "3", "6"], ["2", "4", "6"])
    assert arrived == [1, 2, 3, 4, 5, 6]
