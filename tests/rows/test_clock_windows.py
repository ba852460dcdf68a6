"""Windows that the clock closes. The tracker's clock is the fake device's, so nothing sleeps."""

import math
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import Stages, timeless
from stepsignal.rows import schedule
from stepsignal.rows.queue import MOST_COPYING
from stepsignal.rows.timing import Stopwatch
from stepsignal.testing import DeviceFault, FakeDevice


class Run:
    """By default a step takes the device 1.2 seconds, and its input takes the host 0.4."""

    def __init__(self, patch, step_seconds=1.2, input_seconds=0.4, **options):
        self.device = FakeDevice(step_seconds=step_seconds, **options)
        self.input_seconds, self.stages = input_seconds, Stages()
        for module in ("core.recorder", "core.windows", "rows.timing"):
            patch.setattr(f"stepsignal.{module}.time", self.clock)

    def clock(self):
        return self.device.now

    def open(self, *callbacks, **options):
        self.tracker = ss.Tracker([self.stages, *callbacks], **options)
        return self.tracker

    def step(self):
        self.device.host_work(self.input_seconds)
        self.tracker.record(self.device.run())

    def train(self, steps):
        """Return how many rows had been delivered after each step."""
        delivered = []
        for _ in self.tracker.steps(range(steps)):
            self.step()
            delivered.append(sum(self.stages.lengths))
        return delivered

    def column(self, name):
        return [value for one in self.stages.windows if name in one for value in one[name].tolist()]


@pytest.fixture
def run(monkeypatch):
    return Run(monkeypatch)


def test_a_window_is_delivered_at_the_first_step_that_finds_its_copy_done(run):
    run.input_seconds = 0.45  # step 3 closes a window, which the device finishes after 4.05 seconds
    with run.open():
        assert run.train(15) == [0] * 9 + [3] * 6
        assert (run.device.waits, run.device.idle_seconds) == (0, 0)
    assert run.stages.lengths == [3] * 5
    assert run.column("loss") == [1 / step for step in range(1, 16)]


def test_a_step_without_arrays_finds_it_too_and_its_row_keeps_its_place(run):
    with run.open() as tracker:
        run.train(3)
        for _ in range(30):
            run.device.host_work(0.1)
            tracker.record(loss=0.0)
        assert (run.stages.lengths[0], run.device.waits) == (3, 0)
    assert run.column("loss") == [1, 1 / 2, 1 / 3] + [0] * 30


def test_a_multiple_of_100_steps_delivers_everything(run):
    with run.open(start_step=90):
        assert run.train(10) == [0] * 9 + [10]


def test_values_on_the_host_are_delivered_at_once(run):
    with run.open() as tracker:
        run.device.host_work(1)
        tracker.record(loss=1.0, array=np.ones(2))
        assert run.stages.lengths == [1]


def test_overlap_delivers_a_window_when_the_next_one_closes(run):
    with run.open(overlap=True):
        assert run.train(6) == [0] * 5 + [3]


@pytest.mark.parametrize(
    ("can_tell", "expected"), [(False, [1, 1]), (True, [0, 1])], ids=["cannot tell", "can tell"]
)
def test_a_registered_type_waits_only_if_it_cannot_tell(run, can_tell, expected):
    class Remote:
        shape, dtype = (), np.dtype(float)

    def start(copies):
        return (copies.copy, lambda: run.device.now > 1) if can_tell else copies.copy

    ss.register_array_type(Remote, copy=lambda _: 0.5, fetch=list, start=start)
    with run.open() as tracker:
        delivered = []
        for seconds in (1, 0.1):
            run.device.host_work(seconds)
            tracker.record(loss=Remote())
            delivered.append(sum(run.stages.lengths))
    assert (delivered, run.column("loss")) == (expected, [0.5, 0.5])


@pytest.mark.parametrize("input_seconds", [0.1, 0.4, 1.1])
def test_a_host_that_is_far_ahead_is_held_back_and_the_device_stays_busy(run, input_seconds):
    run.input_seconds = input_seconds
    with run.open():
        delivered = run.train(99)
    assert run.device.idle_seconds == 0
    ends = [window.steps[-1] for window in run.stages.windows]
    pending = [sum(rows < end <= step for end in ends) for step, rows in enumerate(delivered, 1)]
    assert max(pending) == MOST_COPYING


def test_a_nan_in_slow_steps_stops_the_run_a_few_steps_later(monkeypatch):
    run = Run(monkeypatch, model=lambda step: {"loss": math.nan if step == 50 else 1.0})
    with run.open(ss.StopOnNonFinite()) as tracker:
        run.train(100)
    assert tracker.stop_reason == "loss is nan at step 50"
    assert tracker.step <= 50 + MOST_COPYING


def test_windows_on_their_way_count_towards_the_byte_limit(monkeypatch):
    monkeypatch.setattr(schedule, "BYTE_LIMIT", 750_000)
    run = Run(monkeypatch, model=lambda step: {"array": np.zeros(100_000, np.uint8)})
    with run.open():
        assert run.train(14) == [0] * 6 + [7] * 7 + [14]


def test_and_towards_the_rows_of_an_output(run):
    calls = []
    with run.open(ss.Output(lambda rows: calls.append((run.tracker.step, len(rows))), 5)):
        run.train(20)
    assert calls == [(5, 5), (10, 5), (15, 5), (20, 5)]


def test_a_slow_sink_does_not_shorten_the_windows(monkeypatch):
    class Slow(ss.Sink):
        def on_window(self, tracker, window):
            run.device.host_work(2)

    run = Run(monkeypatch, step_seconds=0.01, input_seconds=0.125)
    with run.open(Slow()):
        run.train(40)
    assert run.stages.lengths == [8] * 5


def test_an_evaluation_does_not_wait_either(run):
    with run.open() as tracker, tracker.run("eval"):
        assert (run.train(12)[-1], run.device.waits) == (3, 0)


def test_in_a_group_its_rows_leave_the_device_and_queue_behind_the_training_rows(run):
    class Mirror(ss.Group):
        size = 2

        def exchange(self, message, merge):
            return merge([message, message])

    with run.open(group=Mirror()) as tracker:
        run.train(4)
        with tracker.run("eval"):
            waits, transfers = run.device.waits, run.device.transfers
            assert run.train(12) == [0] * 12
            assert (run.device.waits, run.device.transfers) == (waits, transfers + 3)
    assert [window.phase for window in run.stages.windows] == ["train"] + ["eval"] * 4
    assert run.column("loss") == [1 / step for step in range(1, 17)]


def test_a_device_fault_keeps_the_steps_before_it(monkeypatch):
    run = Run(monkeypatch, fault_at=5)
    with pytest.raises(DeviceFault), run.open():
        run.train(100)
    assert run.column("loss") == [1, 1 / 2, 1 / 3, 1 / 4]
    assert run.tracker.step < 30


def test_a_snapshot_holds_the_rows_that_were_on_their_way(run, tmp_path):
    controls = ss.Controls(save=lambda path: Path(path).touch(), load=lambda path: None)

    def train(steps):
        saving = ss.Resume(tmp_path / "last"), ss.Snapshot(tmp_path / "last", ss.At(7))
        with run.open(ss.Total("loss"), *saving, controls=controls) as tracker:
            run.device.step = tracker.step
            run.train(steps)
        return {name: value for name, value in tracker.latest.items() if name != "loss"}

    whole = train(12)
    assert list(whole.values()) == [pytest.approx(sum(1 / step for step in range(1, 13)))]
    assert train(12) == pytest.approx(whole)
    assert run.stages.windows[-2].steps[0] == 8


def test_a_spike_in_several_windows_on_their_way_is_rolled_back_once(monkeypatch, tmp_path):
    loads, path = [], tmp_path / "{step}"
    run = Run(monkeypatch, model=lambda step: {"loss": 9.0 if step > 4 and not loads else 1.0})
    controls = ss.Controls(save=lambda path: Path(path).touch(), roll_back=loads.append)
    steering = ss.Snapshot(path, ss.At(2)), ss.Rollback(path, ss.Above("loss", 5))
    with run.open(*steering, controls=controls) as tracker:
        run.train(30)
    assert run.column("loss").count(9) > 3
    assert (len(loads), run.column("rollback/to_step"), tracker.step) == (1, [2], 30)


@pytest.mark.skipif(os.name == "nt", reason="there SIGTERM calls no handler")
def test_a_signal_delivers_them_before_it_takes_effect(run, tmp_path):
    seen, controls = [], ss.Controls(save=lambda path: Path(path).touch())
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(sum(run.stages.lengths)))
    try:
        with run.open(ss.Snapshot(tmp_path / "{step}", ss.AtEnd()), controls=controls) as tracker:
            for step in tracker.steps(range(1, 9)):
                run.step()
                if step == 7:
                    assert not run.stages.lengths
                    os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [7]
    assert (tmp_path / "7").is_dir()


CALLS = ["step"] * 8 + ["pause", "flush", "report", "epoch", "eval", "state"]


@given(st.lists(st.sampled_from(CALLS), max_size=50), st.sampled_from([0.1, 0.7, 5]), st.booleans())
def test_the_rows_and_their_order_do_not_depend_on_the_clock(calls, step_seconds, reacts):
    def rows(flush_every):
        with pytest.MonkeyPatch.context() as patch:
            run = Run(patch, step_seconds, 0.6)
            flusher = ss.when(ss.Below("loss", 0.2), flush=reacts)(lambda tracker: None)
            tracker = run.open(flusher, flush_every=flush_every, start_step=80)

            def evaluate():
                with tracker.run("eval"):
                    run.train(5)

            actions = {"step": run.step, "pause": lambda: run.device.host_work(9)}
            actions.update(flush=tracker.flush, report=lambda: tracker.report(x=1))
            actions.update(epoch=tracker.end_epoch, eval=evaluate, state=tracker.state_dict)
            with tracker:
                for call in ["step", *calls]:
                    actions[call]()
        return [row for window in run.stages.windows for row in timeless(window)]

    assert rows(None) == rows(1)


class TestThroughput:
    @pytest.mark.parametrize("input_seconds", [0.03, 0.4, 0.7, 1.1, 1.19, 1.3, 4])
    def test_every_speed_is_true(self, run, input_seconds):
        run.input_seconds = input_seconds
        with run.open(ss.Throughput(clock=run.clock)):
            run.train(95)
        speeds = run.column("speed/steps_per_second")[1:]  # the device waited for the first input
        assert len(speeds) >= (4 if input_seconds == 1.19 else len(run.stages.windows) / 2)
        assert speeds == pytest.approx([1 / max(1.2, input_seconds)] * len(speeds), rel=0.055)

    @pytest.mark.parametrize("steps_ahead", [1, 3])
    def test_and_so_it_is_where_the_framework_holds_the_host_back(self, run, steps_ahead):
        with run.open(ss.Throughput(clock=run.clock)) as tracker:
            queued = []
            for _ in range(230):
                if len(queued) == steps_ahead:
                    queued.pop(0)()
                values = run.device.run()
                queued.append(run.device.start_fetch([values["loss"]]))
                tracker.record(values)
        speeds = run.column("speed/steps_per_second")
        assert len(speeds) >= (200 if steps_ahead == 1 else 10)
        assert speeds == pytest.approx([1 / 1.2] * len(speeds), rel=0.055)

    @pytest.mark.parametrize("input_seconds", [0.4, 1.3])
    def test_a_trainers_checkpoint_is_left_out(self, run, input_seconds):
        run.input_seconds = input_seconds
        with run.open(ss.Throughput(clock=run.clock)) as tracker:
            for _ in range(3):
                run.train(25)
                Stopwatch.of(tracker).call_untimed(run.device.host_work, 30)
            run.train(20)
        speeds = run.column("speed/steps_per_second")[1:]
        assert len(speeds) >= 15
        assert speeds == pytest.approx([1 / max(1.2, input_seconds)] * len(speeds), rel=0.055)
