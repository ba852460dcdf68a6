import math

import numpy as np
import pytest

import stepsignal as ss
from stepsignal.testing import FakeDevice


@pytest.mark.parametrize(
    ("bad", "text"), [(math.nan, "nan"), (-math.inf, "-inf"), (np.array([1, np.nan]), "not finite")]
)
def test_it_stops_at_the_window_and_names_the_first_bad_step(bad, text):
    tracker = ss.Tracker([ss.StopOnNonFinite()], flush_every=10)
    FakeDevice(lambda step: {"loss": bad if step >= 15 else 1.0}).train(tracker, 100)
    assert (tracker.step, tracker.stop_reason) == (20, f"loss is {text} at step 15")


def test_control_codes_in_a_name_are_spelled_out(caplog):
    with ss.Tracker([ss.StopOnNonFinite("a\x1b[2J")]) as tracker:
        tracker.record({"a\x1b[2J": math.nan})
    assert caplog.messages == [r"stopping: 'a\x1b[2J' is nan at step 1"]
    assert tracker.stop_reason.isprintable()


def test_an_evaluation_batch_does_not_stop_training():
    with ss.Tracker([ss.StopOnNonFinite()]) as tracker, tracker.run("eval"):
        tracker.record(loss=math.nan)
    assert not tracker.stop_requested


def test_a_name_that_never_appears_gets_a_warning():
    with pytest.warns(UserWarning, match=r"'los'.*\['loss'\]"):
        FakeDevice().train(ss.Tracker([ss.StopOnNonFinite("los")]), 3)
