import threading

import pytest

import stepsignal as ss
from helpers import Stages, run_python
from systems import needs_signals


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


@needs_signals
@pytest.mark.parametrize("method", ["put", "join"])
def test_a_ctrl_c_that_finds_the_queue_locked_does_not_hang(tmp_path, method):
    code = """
        import os, signal, sys
        import stepsignal as ss

        def strike(frame, event, argument):
            is_locked = event == "return" and frame.f_code.co_name == "__enter__"
            if is_locked and frame.f_back.f_code.co_name == sys.argv[1]:
                sys.setprofile(None)
                os.kill(os.getpid(), signal.SIGINT)

        class Waves(ss.Sink):
            def on_epoch_begin(self, tracker):
                pass

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with ss.Tracker([ss.Background(Waves())]) as tracker:
                sys.setprofile(strike)
                tracker.begin_epoch()
                tracker.state_dict()
        except KeyboardInterrupt:
            sys.exit(3)
    """
    result = run_python(code, tmp_path, method, timeout=60)
    assert result.returncode == 3, result.stderr
