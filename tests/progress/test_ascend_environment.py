import math

import numpy as np
import pytest

import stepsignal as ss
from stepsignal.testing import FakeDevice

pytestmark = pytest.mark.usefixtures("signal_variables")


@pytest.mark.parametrize(
    ("mode", "total", "loop", "flush_every", "first_full_step"),
    [
        ("fast|step|0.9", 100, 1, 50, 91),
        ("fast|step|0.55", 100, 10, 50, 61),
        ("fast|step|0.5", 35, 1, 50, 18),  # 17.5 counts as 17
        ("fast|step", 35, 10, 50, 31),  # the last loop is always in full precision
        # The loss is 1 / step and the target 1 / 25, so 1.05 times that is reached at step 24.
        ("fast1|loss", 100, 1, 1, 25),
        ("fast1|loss", 100, 10, 1, 31),
        ("fast1|loss", 100, 1, 20, 41),  # only a delivered loss is told
    ],
)
def test_the_device_switches_precision(mode, total, loop, flush_every, first_full_step):
    device = FakeDevice(iterations_per_loop=loop, accelerate_train_mode=mode)
    assert device.precision == ("bfloat16" if "fast1" in mode else "float16")
    tracker = ss.Tracker(
        [ss.AscendEnvironment()], total_steps=total, target_loss=0.04, flush_every=flush_every
    )
    device.train(tracker, total)
    assert (device.switched_at, device.precision) == (first_full_step, "float32")


def test_the_signal_is_right_from_the_start_and_stays(signal_variables):
    options = {"start_step": 900, "total_steps": 1000, "target_loss": 1e-5, "flush_every": 1}
    fixed = {"TOTAL_STEP": "1000", "TARGET_LOSS": "0.00001"}
    tracker = ss.Tracker([ss.AscendEnvironment()], **options)
    assert signal_variables() == {"STEP_NOW": "900", "LOSS_NOW": "0.0", **fixed}
    with tracker:
        assert signal_variables() == {"STEP_NOW": "900", "LOSS_NOW": "0.0", **fixed}
        tracker.record(loss=2)
        tracker.record(loss=math.nan)
        with tracker.run("eval"):
            tracker.record(loss=7.0)
    assert signal_variables() == {"STEP_NOW": "902", "LOSS_NOW": "2.0", **fixed}


@pytest.mark.parametrize("loss", [np.float32(1e-15), np.float32(3e30), -1.2345678901234567e-300])
def test_an_extreme_loss_is_short_and_exact(loss, signal_variables):
    with ss.Tracker([ss.AscendEnvironment()], target_loss=float(loss)) as tracker:
        tracker.record(loss=loss)
    for name in ("LOSS_NOW", "TARGET_LOSS"):
        assert len(signal_variables()[name]) < 32
        assert float(signal_variables()[name]) == float(loss)
    FakeDevice(accelerate_train_mode="fast|loss").run()


def test_the_device_refuses_a_long_loss(monkeypatch):
    monkeypatch.setenv("LOSS_NOW", "0." + "1" * 30)
    with pytest.raises(RuntimeError, match="too long"):
        FakeDevice(accelerate_train_mode="fast|loss").run()


def test_what_the_runtime_could_not_parse_is_refused():
    with pytest.raises(ValueError, match="total_steps.*4294967295.*4294967296"):
        ss.Tracker([ss.AscendEnvironment()], total_steps=2**32).begin("train")


def test_the_device_fails_without_its_pair_of_variables():
    with pytest.warns(UserWarning, match="needs a total or a target"):
        FakeDevice().train(ss.Tracker([ss.AscendEnvironment()]), 1)
    with pytest.raises(RuntimeError, match="TOTAL_STEP=None"):
        FakeDevice(accelerate_train_mode="fast|step").run()


@pytest.mark.parametrize("mode", ["fast", "slow|step", "fast|step|0.95", "fast|loss|1"])
def test_a_bad_mode_is_refused(mode):
    with pytest.raises(ValueError, match="must"):
        FakeDevice(accelerate_train_mode=mode)
