"""When waiting work runs. What that gives a resumed run is in actions/ and process/."""

import pytest

import stepsignal as ss
from helpers import DictControls, Stages


def asking_at(trigger, seen, **options):
    def ask(tracker):
        tracker.at_safe_point(lambda: seen.append("work"))

    return ss.when(trigger, **options)(ask)


def test_steps_has_one_after_each_body_that_recorded():
    seen = []
    with ss.Tracker([asking_at(ss.Every(1), seen)]) as tracker:
        for item in tracker.steps("abc"):
            if item == "a":
                tracker.at_safe_point(lambda: seen.append("early"))
            else:
                tracker.record()
            seen.append(item)
    assert seen == ["a", "b", "early", "work", "c", "work"]


def test_an_epoch_has_one_after_its_end():
    stages = Stages()
    with ss.Tracker([asking_at((1, "epoch"), stages.seen, priority=9), stages]) as tracker:
        for _ in tracker.epochs(1):
            tracker.record()
    assert stages.seen[-4:] == ["train epoch_end 1", "work", "train end 1", "exit"]


def test_an_epoch_without_steps_waits_for_its_end_unless_it_is_long():
    steps = []
    ask = ss.when(ss.Every(40))(lambda t: t.at_safe_point(lambda: steps.append(t.step)))
    with ss.Tracker([ask]) as tracker:
        for size, _ in zip((50, 150), tracker.epochs(2)):
            for _ in range(size):
                tracker.record()
    assert steps == [50, 151, 151, 160, 200]


@pytest.mark.parametrize(
    ("error", "expected"), [(None, ["broke", "work"]), (KeyError(), ["broke"])]
)
def test_after_a_break_work_waits_for_a_clean_end(error, expected):
    seen = []
    tracker = ss.Tracker([asking_at(ss.At(1), seen)])
    tracker.begin("train")
    for _ in tracker.steps("ab"):
        tracker.record()
        break
    seen.append("broke")
    tracker.end(error)
    with tracker:
        tracker.record()
    assert seen == expected


def test_a_while_loop_has_them_where_it_says():
    seen = []
    with ss.Tracker([asking_at(ss.Every(1), seen)]) as tracker:
        tracker.safe_point()
        while tracker.step < 2:
            tracker.record()
            seen.append("body")
            tracker.safe_point()
    assert seen == ["body", "work"] * 2


def test_a_save_at_the_first_record_is_made_again_if_a_safe_point_follows(tmp_path):
    controls, loaded = DictControls(lr=1.0), DictControls()
    with ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(1))], controls=controls) as tracker:
        tracker.record()
        controls.scale("lr", 0.5)
        tracker.report(val=1)
        tracker.safe_point()
    assert ss.load_snapshot(tmp_path / "s", loaded, weights_only=False).latest == {"val": 1}
    assert loaded.state == {"lr": 0.5}


def test_any_other_loop_has_one_at_the_end_of_each_record():
    stages = Stages()
    with ss.Tracker([asking_at(ss.At(1), stages.seen), stages]) as tracker:
        tracker.record()
        assert stages.seen[-2:] == ["train step_end 1", "work"]


def test_work_from_the_loop_is_noticed_by_the_fast_path():
    steps = []
    with ss.Tracker() as tracker:
        for _ in range(9):
            tracker.record(loss=1.0)
            if tracker.step == 3:
                tracker.at_safe_point(lambda tracker: steps.append(tracker.step))
    assert steps == [4]


def test_neither_an_evaluation_nor_a_callback_has_any():
    seen = []
    inside = ss.when(ss.At(1))(lambda tracker: (tracker.safe_point(), seen.append("callback")))
    with ss.Tracker([asking_at(ss.At(1), seen), inside]) as tracker:
        for _ in tracker.steps("a"):
            tracker.record()
            with tracker.run("eval"):
                for _ in tracker.steps("b"):
                    tracker.record()
                    tracker.safe_point()
            seen.append("evaluated")
    assert seen == ["callback", "evaluated", "work"]


def test_work_goes_by_priority_runs_once_and_may_ask_again():
    seen = []

    def again(tracker):
        seen.append(tracker.step)
        tracker.at_safe_point(again)

    with ss.Tracker([asking_at(ss.At(1), seen, priority=-1)]) as tracker:
        for _ in tracker.steps("ab"):
            tracker.record()
            tracker.at_safe_point(again)
            tracker.at_safe_point(again)
    assert seen == [1, "work", 2, 2]


def test_outside_training_there_is_nothing_to_wait_for():
    seen = []
    ss.Tracker().at_safe_point(lambda: seen.append(1))
    assert seen == [1]


def test_an_error_in_waiting_work_names_the_callback_that_asked():
    @ss.when(ss.At(1))
    def upload(tracker):
        tracker.at_safe_point(lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError) as caught, ss.Tracker([upload]) as tracker:
        tracker.record()
    assert caught.value.__notes__ == ["raised by stepsignal's callback upload in at_safe_point"]


@pytest.mark.parametrize("function", [None, lambda one, two: None])
def test_what_cannot_be_called_is_refused_at_once(function):
    with ss.Tracker() as tracker, pytest.raises(TypeError, match="function must"):
        tracker.at_safe_point(function)
