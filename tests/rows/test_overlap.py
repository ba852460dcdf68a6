import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import Stages, timeless
from stepsignal.testing import DeviceFault, FakeDevice


@pytest.mark.parametrize(("overlap", "runs_dry"), [(False, True), (True, False)])
def test_the_queue_never_runs_dry(overlap, runs_dry):
    device = FakeDevice()
    with ss.Tracker([ss.History()], flush_every=10, overlap=overlap) as tracker:
        for _ in range(100):
            device.host_work(0.005)
            tracker.record(device.run())
    assert (device.idle_seconds > 0, device.waits) == (runs_dry, 10)


def test_a_window_is_delivered_when_the_next_one_closes():
    stages, device = Stages(), FakeDevice()
    with ss.Tracker([stages], flush_every=2, overlap=True) as tracker:
        delivered = []
        for _ in range(7):
            tracker.record(device.run())
            delivered.append(sum(stages.lengths))
        tracker.flush()
        assert (delivered, stages.lengths) == ([0, 0, 0, 2, 2, 4, 4], [2, 2, 2, 1])


CALLS = ["step"] * 4 + ["flush", "report", "epoch", "eval", "state"]


@given(st.lists(st.sampled_from(CALLS), max_size=40), st.integers(1, 5))
def test_the_rows_and_their_order_are_the_same_with_and_without(calls, every):
    def rows(overlap):
        stages, device, lists = Stages(), FakeDevice(), []
        tracker = ss.Tracker(
            [stages, ss.Output(lists.append, 3)], flush_every=every, overlap=overlap
        )

        def evaluate():
            with tracker.run("eval"):
                for _ in range(3):
                    tracker.record(device.run())

        actions = {"step": lambda: tracker.record(device.run()), "flush": tracker.flush}
        actions.update(report=lambda: tracker.report(x=1), epoch=tracker.end_epoch)
        actions.update(eval=evaluate, state=tracker.state_dict)
        with tracker:
            for call in calls:
                actions[call]()
        return [row for window in stages.windows for row in timeless(window)], list(map(len, lists))

    assert rows(True) == rows(False)


def test_a_device_fault_keeps_the_steps_before_it():
    history = ss.History()
    with pytest.raises(DeviceFault):
        FakeDevice(fault_at=15).train(ss.Tracker([history], flush_every=10, overlap=True), 100)
    assert history.window().steps_of("loss").tolist() == list(range(1, 15))
