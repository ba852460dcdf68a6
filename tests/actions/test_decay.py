"""A decay beside a loop that sets its rate by hand."""

import contextlib
import math

import pytest

import stepsignal as ss
from helpers import DictControls


def train(callbacks, set_rate, each="step", fail_at=None):
    """Return the rate of each step."""
    controls, rates = DictControls(lr=1.0), []
    tracker = ss.Tracker(callbacks, controls=controls)
    with contextlib.suppress(InterruptedError), tracker:
        for _ in tracker.epochs(2):
            for index in tracker.steps(range(4)):
                if each == "step" or index == 0:
                    controls.state["lr"] = set_rate(tracker.step, controls.state["lr"])
                if tracker.step == fail_at:
                    raise InterruptedError
                rates.append(controls.state["lr"])
                tracker.record()
    return rates


def test_the_factor_is_the_product_so_far_and_outlasts_a_resume(tmp_path):
    def run(**options):
        decay, path = ss.Decay("lr", 0.5, ss.Every(3)), tmp_path / "last"
        callbacks = [decay, ss.Resume(path), ss.Snapshot(path, ss.At(4))]
        return train(callbacks, lambda step, rate: decay.factor, **options)

    assert run(fail_at=4) + run() == [1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("each", ["step", "epoch"])
def test_a_loop_that_overwrites_it_gets_one_warning(each):
    with pytest.warns(UserWarning, match=r"overwritten the decay of 'lr'.*decay\.factor") as caught:
        train([ss.Decay("lr", 0.1, ss.At(2))], lambda step, rate: math.cos(step / 20), each)
    assert len(caught) == 1


def test_so_does_one_whose_own_schedule_is_steep():
    with pytest.warns(UserWarning, match="overwritten"):
        train([ss.Decay("lr", 0.9, ss.At(2))], lambda step, rate: 0.96**step)


def test_a_warm_up_that_outweighs_the_decay_has_not_overwritten_it():
    decay = ss.Decay("lr", 0.9, ss.At(5))
    rates = train([decay], lambda step, rate: (step + 5) / 100 * decay.factor)
    assert rates[4:6] == pytest.approx([0.09, 0.09])


def test_a_decay_between_trainings_reaches_an_optimizer_that_is_made_anew():
    tracker, rates = ss.Tracker([ss.Decay("lr", 0.5, ss.Stalled("eval/loss"))]), []
    for score in (1, 2, 0, 3, 4):
        tracker.begin("train", controls=DictControls(lr=1.0))
        rates.append(tracker.controls.state["lr"])
        tracker.record()
        tracker.end()
        with tracker.run("eval"):
            tracker.report({"eval/loss": score})
    assert rates == [1, 1, 0.5, 0.5, 0.25]


def test_a_loop_that_multiplies_the_rate_keeps_it():
    rates = train([ss.Decay("lr", 0.5, ss.At(2))], lambda step, rate: rate * 0.9)
    assert rates[-1] == pytest.approx(0.5 * 0.9**8)
