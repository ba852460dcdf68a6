import numpy as np
import pytest

import stepsignal as ss
from stepsignal.testing import FakeDevice


def test_a_window_costs_one_wait_whatever_the_values_and_callbacks(tmp_path):
    def model(step):
        return {"loss": np.float32(step), "tokens": step, "grid": np.eye(2)}

    history, device = ss.History(), FakeDevice(model)
    callbacks = [history, ss.ProgressBar(), ss.JsonLines(tmp_path / "run"), ss.StopOnNonFinite()]
    device.train(ss.Tracker(callbacks, flush_every=25), 100)
    assert (device.waits, device.transfers) == (4, 300)
    assert history.window()["loss"].tolist() == list(range(1, 101))


def test_outputs_are_overwritten_by_the_next_run():
    device = FakeDevice()
    first = device.run()["loss"]
    copy = first.copy()
    device.run()
    assert device.waits == 0
    assert (float(first), float(copy), device.waits) == (0.5, 1.0, 2)


def test_a_queued_copy_is_not_reached_by_the_next_run():
    device = FakeDevice(fault_at=2)
    finish = device.start_fetch([device.run()["loss"]])
    device.run()
    assert finish() == [1.0]


@pytest.mark.parametrize(("read", "idle", "now"), [(True, 9 * 3, 10 * 8), (False, 0, 10 * 2)])
def test_reading_each_step_starves_the_queue(read, idle, now):
    device = FakeDevice(step_seconds=5, transfer_seconds=1)
    for _ in range(10):
        device.host_work(2)
        loss = device.run()["loss"]
        if read:
            loss.item()
    assert (device.idle_seconds, device.now) == (idle, now)


def test_the_last_loop_is_cut_to_the_total():
    tracker = ss.Tracker(total_steps=10)
    FakeDevice(iterations_per_loop=4).train(tracker, 100)
    assert tracker.step == 10
