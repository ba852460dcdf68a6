"""A test run is recorded, and is never taken for a validation."""

import pytest

import stepsignal as ss
from stepsignal.adapters import Adapter


def improvements(watched, validation, test):
    seen, history = [], ss.History()
    note = ss.when(ss.Improved(watched))(lambda tracker: seen.append(tracker.trigger_row[watched]))
    with ss.Tracker([history, note]) as tracker:
        Adapter(tracker).report_evaluation(dict.fromkeys(validation, 3.0))
        Adapter(tracker).report_test({test: 1.0})
        latest = dict(tracker.latest)
        Adapter(tracker).report_evaluation({watched.partition("/")[2]: 2.0})
    assert 1.0 in history.window("report")[f"eval/{test}"].tolist()
    return seen, latest


@pytest.mark.parametrize("name", ["loss", "test_loss"])
def test_the_validations_own_name_is_no_score(name):
    seen, latest = improvements(f"eval/{name}", [name], name)
    assert (seen, latest) == ([3, 2], {f"eval/{name}": 3, "test/loss": 1})


def test_nor_is_it_before_the_first_validation():
    assert improvements("eval/loss", [], "loss") == ([2], {"test/loss": 1})


@pytest.mark.parametrize(("validation", "name"), [([], "test_loss"), (["loss"], "error")])
def test_a_name_of_the_tests_own_can_be_watched(validation, name):
    seen, latest = improvements(f"eval/{name}", validation, name)
    assert (seen, latest[f"eval/{name}"]) == ([1], 1)


def test_a_report_by_a_callback_that_sees_the_test_still_counts():
    class Echo(ss.Callback):
        def on_window(self, tracker, window):
            if "eval/loss" in window:
                tracker.report(echo=1)

    with ss.Tracker([Echo()]) as tracker:
        Adapter(tracker).report_test({"loss": 1.0})
    assert tracker.latest == {"echo": 1, "test/loss": 1}
