import pytest

import stepsignal as ss
from helpers import Stages


def train(tracker, epochs, items, stop_at=None):
    with tracker:
        for _ in tracker.epochs(epochs):
            for _ in tracker.steps(items() if callable(items) else items):
                tracker.record(loss=1.0)
                if tracker.step == stop_at:
                    tracker.request_stop("enough")


def test_stages_come_in_order_with_evaluation_nested_in_its_epoch():
    stages = Stages()
    with ss.Tracker([stages], flush_every=10) as tracker:
        for _ in tracker.epochs(1):
            for _ in tracker.steps("ab"):
                tracker.record(loss=1.0)
            with tracker.run("eval"):
                for _ in tracker.steps("c"):
                    tracker.record(loss=2.0)
            tracker.report({"eval/loss": 2.0})
    assert stages.seen == [
        "enter",
        "train begin 0",
        "train epoch_begin 0",
        "train step_begin 0",
        "train step_end 1",
        "train step_begin 1",
        "train step_end 2",
        "train window [1, 2]",
        "eval begin 2",
        "eval epoch_begin 2",
        "eval step_begin 2",
        "eval step_end 2",
        "eval window [2]",
        "eval epoch_end 2",
        "eval end 2",
        "report window [2]",
        "train epoch_end 2",
        "train end 2",
        "exit",
    ]
    assert tracker.latest == {"loss": 1.0, "eval/loss": 2.0}
    assert (tracker.step, tracker.epoch, tracker.phase) == (2, 1, None)


@pytest.mark.parametrize(
    ("items", "stop_at", "epochs"),
    [(range(3), 4, 1), (range(3), 6, 2), (lambda: iter(range(3)), 6, 1), (range(3), None, 4)],
)
def test_only_whole_epochs_are_counted(items, stop_at, epochs):
    stages = Stages()
    tracker = ss.Tracker([stages])
    train(tracker, 4, items, stop_at)
    assert tracker.step == (stop_at or 12)
    assert tracker.epoch == stages.count("epoch_end") == epochs


def test_total_steps_draws_no_spare_item():
    items = iter(range(10))
    tracker = ss.Tracker(total_steps=4)
    train(tracker, 3, items)
    assert (tracker.step, next(items)) == (4, 4)


def test_an_epoch_that_is_whole_counts_although_the_loop_breaks():
    with ss.Tracker() as tracker:
        for _ in tracker.epochs(5):
            for _ in tracker.steps(range(2)):
                tracker.record()
            break
    assert tracker.epoch == 1


def test_a_stop_does_not_shorten_evaluation():
    with ss.Tracker() as tracker:
        tracker.request_stop("first")
        tracker.request_stop("second")
        with tracker.run("eval"):
            assert list(tracker.steps("abc")) == ["a", "b", "c"]
        assert list(tracker.steps("abc")) == []
    assert tracker.stop_reason == "first"


def test_a_closed_tracker_runs_again_and_counts_on():
    tracker = ss.Tracker()
    train(tracker, 1, range(3), stop_at=3)
    train(tracker, 2, range(3))
    assert (tracker.step, tracker.epoch, tracker.stop_requested) == (6, 2, False)
    with pytest.warns(UserWarning, match="no epochs are left"):
        train(tracker, 2, range(3))


def test_a_loop_that_is_run_again_after_the_total_warns():
    tracker = ss.Tracker(total_steps=3)

    def cell():
        with tracker:
            for _ in range(5):
                for _ in tracker.steps("ab"):
                    tracker.record()

    cell()
    with pytest.warns(UserWarning, match="no steps are left.*total_steps=3") as caught:
        cell()
    assert [warning.filename for warning in caught] == [__file__]
    tracker.total_steps = 5
    cell()
    assert tracker.step == 5


def test_the_same_phase_inside_itself_begins_nothing():
    stages = Stages()
    with ss.Tracker([stages]) as tracker:
        with tracker:
            pass
        assert tracker.phase == "train"
    assert stages.seen == ["enter", "train begin 0", "train end 0", "exit"]


def test_a_block_ends_the_phases_that_were_left_open_inside_it():
    stages = Stages()
    with pytest.raises(OSError, match="disk"), ss.Tracker([stages]) as tracker:
        tracker.begin("train")
        tracker.begin("eval")
        raise OSError("disk")
    assert stages.seen[-3:] == ["eval end 0", "train end 0", "exit"]


def test_the_frameworks_position_wins_inside_an_open_run():
    history = ss.History()
    with ss.Tracker([history], total_steps=5) as tracker:
        tracker.record()
        tracker.begin("train", step=900, epoch=9, total_steps=1000)
        tracker.record()
        tracker.end()
    assert history.window().steps.tolist() == [1, 901]
    assert history.window().epochs.tolist() == [0, 9]
    assert tracker.total_steps == 1000


def test_micro_batches_share_one_step_begin_and_count_as_items():
    stages, batches = Stages(), []
    with ss.Tracker([stages]) as tracker:
        for index in tracker.steps(range(8)):
            if index % 4 == 3:
                tracker.record()
                batches.append(tracker.batch)
    assert batches == [4, 8]
    assert stages.count("step_begin") == stages.count("step_end") == 2


def test_skip_done_applies_to_the_interrupted_pass_alone():
    tracker, seen = ss.Tracker(), []
    train(tracker, 2, "abcd", stop_at=3)
    with tracker:
        for _ in tracker.epochs(2):
            seen += tracker.steps("abcd", skip_done=True)
    assert "".join(seen) == "dabcd"


def test_priority_orders_callbacks_and_ties_keep_list_order():
    order = []
    callbacks = [
        ss.when(ss.Every(1), priority=priority)(lambda _, name=name: order.append(name))
        for name, priority in [("low", -1), ("a", 0), ("high", 5), ("b", 0)]
    ]
    with ss.Tracker(callbacks) as tracker:
        tracker.record()
    assert order == ["high", "a", "b", "low"]
