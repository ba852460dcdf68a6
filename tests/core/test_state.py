import json
import math

import numpy as np
import pytest

import stepsignal as ss
from released import SAMPLES
from stepsignal.testing import FakeDevice


class Keeper(ss.Callback):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"kept": self.state}

    def load_state_dict(self, state):
        self.state = state["kept"]


def through_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def test_state_is_strict_json_and_flushes_first():
    history, restored = ss.History(), Keeper()
    with ss.Tracker([history, Keeper([math.inf, np.float32(2), "inf"])]) as tracker:
        tracker.record(loss=1.0)
        state = through_json(tracker.state_dict())
        assert len(history.window()) == 1
    ss.Tracker([ss.History(), restored]).load_state_dict(state)
    assert restored.state == [math.inf, 2.0, "inf"]


def test_a_changed_list_loads_what_matches_and_warns():
    state = ss.Tracker([ss.History(), Keeper(1), Keeper(2)], start_step=5).state_dict()
    keepers = [Keeper(), Keeper()]
    tracker = ss.Tracker([*keepers, ss.ProgressBar()])
    with pytest.warns(UserWarning, match=r"here: \['History'\].*afresh: \['ProgressBar'\]"):
        tracker.load_state_dict(state)
    assert (tracker.step, keepers[0].state, keepers[1].state) == (5, 1, 2)


def test_state_that_json_would_alter_is_refused_by_name():
    with pytest.raises(TypeError, match="Keeper holds {1: 2}"):
        ss.Tracker([Keeper({1: 2})]).state_dict()


@pytest.mark.parametrize(
    ("state", "message"),
    [({"version": 2}, "version 2.*upgrade"), ({"weight": 1}, "'weight'"), (None, "NoneType")],
)
def test_foreign_state_changes_nothing(state, message):
    tracker = ss.Tracker(start_step=3)
    with pytest.raises(ValueError, match=message):
        tracker.load_state_dict(state)
    assert tracker.step == 3


def test_version_1_loads():
    keeper = Keeper()
    tracker = ss.Tracker([keeper, ss.Log(ss.Every(60, "second"))])
    tracker.load_state_dict(
        {
            "version": 1,
            "step": 25,
            "epoch": 2,
            "batch": 5,
            "callbacks": {"Keeper": {"kept": {"__float__": "-inf"}}, "Log": {}},
            "triggers": {"Every second": {"seconds": 1.5}},
        }
    )
    assert (tracker.step, tracker.epoch, tracker.batch, keeper.state) == (25, 2, 5, -math.inf)
    FakeDevice().train(tracker, 1)
    assert tracker.step == 26


def test_a_state_of_the_first_release_keeps_its_patience_and_counts_a_replay_once():
    """It was saved in the second epoch, after a validation that was no new best."""
    callbacks = [ss.Sink(), ss.StopWhen(ss.Stalled("val", 3, mode="min"))]
    callbacks += [ss.StopWhen(ss.Below("val", 0) | ss.Every(3600, "second"))]
    tracker = ss.Tracker(callbacks)
    with pytest.warns(UserWarning, match=r"here: \['JsonLines'\]; starting afresh: \['Sink'\]"):
        tracker.load_state_dict(json.loads((SAMPLES / "state-version-1.json").read_text()))
    with tracker:
        for _ in tracker.epochs(9):
            for _ in tracker.steps(range(3), skip_done=True):
                tracker.record(loss=1.0)
            tracker.report(val=2.0)
    assert (tracker.step, tracker.epoch, tracker.stop_requested) == (12, 4, True)
