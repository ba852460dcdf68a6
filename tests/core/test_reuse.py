"""Triggers and monitors that serve more than one tracker."""

import pytest

import stepsignal as ss
from helpers import firings


class Counts(ss.Trigger):
    """Fires at its second row."""

    rows = 0

    def after_row(self, tracker, row):
        self.rows += 1
        return self.rows == 2

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def train(tracker, losses):
    with tracker:
        for loss in losses:
            tracker.record(loss=loss)
    return tracker


@pytest.mark.parametrize(
    "make",
    [
        lambda: ss.Improved("loss"),
        lambda: ss.Stalled("loss", 2),
        lambda: ss.Below("loss", 6),
        Counts,
    ],
)
def test_a_trigger_starts_afresh_with_each_tracker(make):
    def steps_fired(*earlier):
        callback, steps = firings(make())
        trackers = [ss.Tracker([callback], flush_every=1) for _ in range(len(earlier) + 1)]
        for tracker, losses in zip(trackers, earlier):
            train(tracker, losses)
        steps.clear()
        train(trackers[-1], [9, 5, 7, 8])
        return steps

    assert steps_fired([1, 2]) == steps_fired() != []


def test_a_tracker_gets_its_own_state_back_and_can_hand_it_on():
    total = ss.Total("loss")
    first, second, third = (ss.Tracker([total]) for _ in range(3))
    totals = [train(one, [1, 1]).latest["loss/total"] for one in (first, second, first)]
    third.load_state_dict(second.state_dict())
    assert [*totals, train(third, [1]).latest["loss/total"]] == [2, 2, 4, 3]


def test_two_open_trackers_may_share_only_a_trigger_without_state():
    every, best = firings(ss.Every(1))[0], firings(ss.Improved("loss"))[0]
    with ss.Tracker([every, best]):
        train(ss.Tracker([every]), [1])
        with pytest.raises(ValueError, match="Improved min loss is in use by another open tracker"):
            train(ss.Tracker([best]), [1])
