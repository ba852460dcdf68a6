import pytest

import stepsignal as ss
from helpers import DictControls, Stages
from stepsignal.testing import DeviceFault, FakeDevice

STAGES = [name for name in vars(ss.Callback) if name.startswith("on_") and name != "on_trigger"]


def failing(stage, base=ss.Callback):
    def fail(*arguments):
        raise OSError(f"broken {stage}")

    return type("Broken", (base,), {stage: fail, "priority": 1})()


def train(tracker):
    with tracker:
        for _ in tracker.epochs(1):
            for _ in tracker.steps(range(3)):
                tracker.record(loss=1.0)


@pytest.mark.parametrize("stage", [*STAGES, "__exit__"])
def test_when_a_callback_raises_the_others_lose_nothing(stage):
    stages = Stages()
    tracker = ss.Tracker([failing(stage), stages], flush_every=2)
    with pytest.raises(OSError, match="broken") as caught:
        train(tracker)
    assert caught.value.__notes__ == [f"raised by stepsignal's callback Broken in {stage}"]
    assert sum(stages.lengths) == tracker.step
    assert stages.seen[-2:] == [f"train end {tracker.step}", "exit"]
    assert tracker.phase is None


def test_a_failed_enter_exits_those_that_had_entered():
    stages, broken = Stages(), failing("__enter__")
    broken.priority = -1
    with pytest.raises(OSError, match="broken"):
        train(ss.Tracker([stages, broken]))
    assert stages.seen == ["enter", "exit"]


@pytest.mark.parametrize("stage", ["on_window", "on_end", "__exit__"])
@pytest.mark.parametrize("error", [ZeroDivisionError("training"), KeyboardInterrupt()])
def test_a_training_error_is_never_masked(stage, error, caplog):
    class Swallow(ss.Callback):
        def __exit__(self, *details):
            return True

    stages = Stages()
    tracker = ss.Tracker([failing(stage), Swallow(), stages])
    with pytest.raises(type(error)) as caught, tracker:
        tracker.record(loss=1.0)
        raise error
    assert caught.value is stages.exit_error is error
    assert stages.lengths == [1]
    assert f"broken {stage}" in caplog.text


@pytest.mark.parametrize("stage", [*STAGES, "__enter__", "__exit__"])
def test_warn_forgives_a_sink_but_never_an_action(stage, caplog):
    tracker = ss.Tracker([failing(stage, ss.Sink)], on_sink_error="warn")
    train(tracker)
    assert tracker.step == 3
    assert f"Broken failed in {stage}" in caplog.text
    with pytest.raises(OSError, match="broken"):
        train(ss.Tracker([failing(stage)], on_sink_error="warn"))


def test_an_actions_error_is_raised_even_if_a_sink_caused_the_flush():
    class Flusher(ss.Sink):
        def on_step_end(self, tracker):
            tracker.flush()

    with pytest.raises(OSError, match="broken on_window"):
        train(ss.Tracker([Flusher(), failing("on_window")], on_sink_error="warn"))


@pytest.mark.parametrize("iterations", [1, 3])
def test_a_device_fault_keeps_the_values_before_it_and_invents_none(iterations):
    history, device = ss.History(), FakeDevice(fault_at=7, iterations_per_loop=iterations)
    with pytest.raises(DeviceFault, match="step 7"):
        device.train(ss.Tracker([history], flush_every=9), 20)
    assert history.window().steps.tolist() == list(range(1, 10))
    assert history.window()["loss"].tolist() == [1 / step for step in range(1, 7)]


def test_a_device_fault_is_not_forgiven_for_passing_through_a_sink():
    class Peek(ss.Sink):
        def on_step_end(self, tracker):
            if tracker.step % 10 == 0:
                tracker.flush()

    tracker = ss.Tracker([Peek()], on_sink_error="warn")
    with pytest.raises(DeviceFault):
        FakeDevice(fault_at=15).train(tracker, 1000)
    assert tracker.step == 20


def test_a_sink_whose_state_fails_is_forgiven_or_named(tmp_path, caplog):
    def saving(policy):
        callbacks = [failing("state_dict", ss.Sink), ss.Snapshot(tmp_path / "s", ss.At(2))]
        return ss.Tracker(callbacks, on_sink_error=policy, controls=DictControls(weight=0))

    train(saving("warn"))
    assert "Broken failed in state_dict" in caplog.text
    assert (tmp_path / "s").is_dir()
    with pytest.raises(OSError, match="broken") as caught:
        train(saving("raise"))
    assert caught.value.__notes__ == ["raised by stepsignal's callback Broken in state_dict"]
