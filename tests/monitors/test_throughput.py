"""On a fake device, whose speed and input wait are known, and which runs behind the host."""

import time
from pathlib import Path

import pytest

import stepsignal as ss
from stepsignal.rows.timing import Stopwatch
from stepsignal.testing import FakeDevice


class Run:
    def __init__(self, *callbacks, step_seconds=0.01, input_seconds=0.002, **options):
        self.input_seconds, self.history = input_seconds, ss.History()
        model = lambda step: {"loss": 1.0, "tokens": 64}  # noqa: E731
        self.device = FakeDevice(model, step_seconds=step_seconds, transfer_seconds=1e-9)
        monitor = ss.Throughput("tokens", clock=lambda: self.device.now)
        self.tracker = ss.Tracker([self.history, monitor, *callbacks], flush_every=50, **options)

    def batches(self, count):
        for _ in range(count):
            self.device.host_work(self.input_seconds)
            yield

    def train(self, steps):
        for _ in self.tracker.steps(self.batches(steps)):
            self.tracker.record(self.device.run())

    def speeds(self, name="steps_per_second"):
        return self.history.window()[f"speed/{name}"].tolist()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("step_seconds", "input_seconds", "speed", "data_wait"),
    [(0.01, 0.002, 100, 0.2), (0.001, 0.02, 50, 1.0)],
    ids=["the device sets the pace", "the input does"],
)
def test_the_speed_is_true(step_seconds, input_seconds, speed, data_wait, overlap):
    run = Run(step_seconds=step_seconds, input_seconds=input_seconds, overlap=overlap)
    with run.tracker:
        run.train(230)
    # With overlap and no wait, nothing shows that the device keeps up until the end does.
    steps = [230] if overlap and data_wait == 1 else [50, 100, 150, 200, 230]
    assert run.history.window().steps_of("speed/data_wait").tolist() == steps
    assert run.speeds() == pytest.approx([speed] * len(steps), rel=0.01)
    assert run.speeds("tokens_per_second") == pytest.approx([64 * speed] * len(steps), rel=0.01)
    assert run.speeds("data_wait") == pytest.approx([data_wait] * len(steps), rel=0.01)


@pytest.mark.parametrize("step_seconds", [0.005, 0.0102, 0.011, 0.013, 0.019])
def test_with_overlap_no_window_gets_the_speed_of_a_host_that_is_ahead(step_seconds):
    run = Run(step_seconds=step_seconds, input_seconds=0.01, overlap=True)
    with run.tracker:
        run.train(2000)
    assert len(run.speeds()) >= 20
    assert run.speeds() == pytest.approx(
        [1 / max(step_seconds, 0.01)] * len(run.speeds()), rel=0.05
    )


def test_a_window_with_a_trainers_checkpoint_in_it_gets_no_speed():
    run = Run()
    with run.tracker as tracker:
        run.train(90)
        Stopwatch.of(tracker).call_untimed(run.device.host_work, 30)
        run.train(60)
    assert run.history.window().steps_of("speed/steps_per_second").tolist() == [50, 150]
    assert run.speeds() == pytest.approx([100, 100], rel=0.01)


@pytest.mark.parametrize("overlap", [False, True])
def test_evaluations_snapshots_and_the_start_are_left_out(overlap, tmp_path):
    def save(path):
        run.device.host_work(30)
        Path(path).touch()

    snapshot = ss.Snapshot(tmp_path / "last", ss.Every(70, at_start=True))
    run = Run(snapshot, controls=ss.Controls(save=save), overlap=overlap)
    with run.tracker as tracker:
        run.device.host_work(30)
        for _ in tracker.epochs(2):
            run.train(120)
            with tracker.run("eval"):
                run.train(40)
                run.device.host_work(30)
            run.device.host_work(30)
    assert run.speeds() == pytest.approx([100] * 9, rel=0.03)


def test_a_device_loop_counts_all_its_steps():
    run = Run()
    with run.tracker:
        for _ in range(10):
            values = [run.device.run() for _ in range(10)][-1]
            run.tracker.record_loop(10, last=values)
    assert run.speeds("tokens_per_second") == pytest.approx([6400] * 2)
    assert "speed/data_wait" not in run.history.window()


@pytest.mark.parametrize("on_device", [False, True])
def test_an_evaluation_that_the_tracker_is_not_told_of(on_device, monkeypatch):
    """After host values it is left out. After a device's, that window's speed cannot be known."""
    run = Run(input_seconds=0.01)
    for module in ("core.recorder", "core.windows", "rows.timing"):
        monkeypatch.setattr(f"stepsignal.{module}.time", lambda: run.device.now)
    with run.tracker as tracker:
        for _ in tracker.steps(run.batches(70)):
            tracker.record(run.device.run() if on_device else {"tokens": 1})
        run.device.host_work(30)
        tracker.report(score=1)
    assert run.speeds() == pytest.approx([100] * (1 if on_device else 2), rel=0.03)


def test_the_real_clock_is_the_default():
    history, began = ss.History(), time.perf_counter()
    with ss.Tracker([history, ss.Throughput()], flush_every=2) as tracker:
        for _ in range(2):
            time.sleep(0.01)
            tracker.record()
    assert 2 / (time.perf_counter() - began) <= history.window()["speed/steps_per_second"][0] <= 100


def test_such_an_evaluation_just_after_a_window_has_closed_with_overlap(caplog):
    run = Run(overlap=True)
    with run.tracker as tracker:
        for _ in range(4):
            run.train(50)
            run.device.host_work(30)
            tracker.report(score=1)
    assert "speed/steps_per_second" not in run.history.window()
    assert 'inside `with tracker.run("eval"):`' in caplog.text


@pytest.mark.parametrize("is_first", [True, False])
def test_one_for_a_count_works_beside_the_one_in_defaults(is_first, tmp_path):
    own, usual = [ss.Throughput("tokens")], ss.defaults(tmp_path, snapshot=None)
    with ss.Tracker(own + usual if is_first else usual + own, flush_every=5) as tracker:
        for _ in tracker.steps(range(10)):
            tracker.record(loss=1.0, tokens=64)
    rows = ss.read_run(tmp_path)
    assert rows.steps_of("speed/data_wait").tolist() == [5, 10]
    assert rows["speed/tokens_per_second"] == pytest.approx(64 * rows["speed/steps_per_second"])
