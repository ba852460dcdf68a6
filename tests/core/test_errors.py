import pytest

import stepsignal as ss
from helpers import DictControls, Stages, firings
from stepsignal.testing import DeviceFault, FakeDevice

OCCASIONAL = ("on_trigger", "on_snapshot")
STAGES = [name for name in vars(ss.Callback) if name.startswith("on_") and name not in OCCASIONAL]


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


def train_with_defaults(folder, *more, steps=10, **options):
    controls = DictControls(weight=0)
    tracker = ss.Tracker([*ss.defaults(folder), *more], controls=controls, **options)
    with tracker:
        for _ in tracker.steps(range(steps)):
            tracker.record(loss=1.0)
            controls.state["weight"] += 1


@pytest.mark.parametrize(
    ("stage", "saved"), [("on_step_end", 1), ("on_window", 4), ("on_end", 10), ("__exit__", 10)]
)
def test_a_failing_sink_is_raised_after_a_save_at_the_next_safe_point(stage, saved, tmp_path):
    at_end, fired = firings(ss.AtEnd())
    with pytest.raises(OSError, match=f"broken {stage}"):
        train_with_defaults(tmp_path, failing(stage, ss.Sink), at_end, flush_every=4)
    loaded = DictControls()
    assert ss.load_snapshot(tmp_path / "snapshots/{step}", loaded).step == saved
    assert (loaded.state["weight"], fired) == (saved, [10] * (saved == 10))
    assert ss.read_run(tmp_path / "run.jsonl").steps[-1] == saved


def test_a_sink_that_fails_on_the_last_rows_costs_no_final_snapshot(tmp_path):
    with pytest.raises(OSError, match="broken on_window"):
        train_with_defaults(tmp_path, failing("on_window", ss.Sink), steps=3)
    assert ss.load_snapshot(tmp_path / "snapshots/{step}", DictControls()).step == 3
