"""Which scores steer, which way they improve, and which model is kept as the best."""

import math
import os

import pytest

import stepsignal as ss
from helpers import DictControls, firings
from stepsignal.adapters import Adapter


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_tracker(*more, best="eval/loss", **options):
    callbacks = [*ss.defaults("run", best=best), *more]
    return ss.Tracker(callbacks, controls=DictControls(weight=0), **options)


def best_step():
    return ss.load_snapshot("run/best", DictControls()).step


def validate_each_step(tracker, scores, name="eval/loss"):
    for score in tracker.steps(scores):
        tracker.record(loss=1.0)
        tracker.report({name: score})


def evaluate(tracker, score, phase="eval"):
    with tracker.run(phase):
        tracker.report({"eval/loss": score})


class ReadsTests(ss.Trigger):
    def after_row(self, tracker, row):
        return any(name.startswith("test/") for name in row)


MAKERS = [ss.Improved, ss.Stalled, lambda name: ss.defaults("run", best=name)[-1].trigger]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "name", ["loss", "eval/val_loss", "valLoss", "top1_err", "eval/WER", "FID-50k", "L1Loss", "ppl"]
)
def test_a_loss_or_an_error_needs_no_mode(make, name):
    assert make(name).mode == "min"


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "name", ["eval/accuracy", "glossary", "answer", "fidelity", "cert", "neg_mean_squared_error"]
)
def test_any_other_name_is_refused_with_both_choices(make, name):
    with pytest.raises(ValueError, match=f'{name}.*mode="max".*mode="min"'):
        make(name)


def test_what_a_test_reports_is_named_so_and_never_steers():
    seen, steps = firings(ReadsTests())
    tracker = new_tracker(ss.Averages(), ss.StopOnNonFinite("test/nan"), seen)
    with tracker:
        validate_each_step(tracker, [0.5, 0.2, 0.9])
        with tracker.run("test"):
            tracker.record(loss=0.125)
            tracker.report({"eval/error": 0.1, "test/nan": math.nan, "accuracy": 1})
            evaluate(tracker, 0.0)
    names = [name for name in ss.read_run("run/run.jsonl", "report").names if name != "eval/loss"]
    assert names == ["test/error", "test/nan", "test/accuracy", "test/loss"]
    assert ss.read_run("run/run.jsonl", "test")["loss"].tolist() == [0.125]
    assert (best_step(), steps, tracker.stop_reason) == (2, [], None)
    assert (tracker.latest["eval/loss"], tracker.latest["test/loss"]) == (0.9, 0.0)


def test_evaluations_between_trainings_steer():
    tracker = new_tracker(ss.StopWhen(ss.Stalled("eval/loss", 2)), ss.Decay("weight", 1, ss.At(1)))
    for score in (0.5, 0.2, 0.4, 0.3, 0.1):
        with tracker:
            tracker.record(loss=1.0)
        evaluate(tracker, score)
        if tracker.stop_requested:
            break
    assert (tracker.step, best_step()) == (4, 2)


def test_one_after_a_training_with_validations_does_not_even_after_a_restart():
    for _ in range(2):
        with new_tracker(total_steps=3) as tracker:
            validate_each_step(tracker, [0.5, 0.2, 0.9])
        evaluate(tracker, 0.1)
        assert best_step() == 2


@pytest.mark.parametrize("report", [{"eval/loss": 0.5, "learning_rate": 1}, {"val": 0.5}])
def test_a_validation_is_known_by_any_of_its_names(report):
    low, steps = firings(ss.Below("val", 0.2) if "val" in report else ss.Below("eval/loss", 0.2))
    with ss.Tracker([low]) as tracker:
        tracker.record()
        tracker.report(report)
    with tracker.run("eval"):
        tracker.report(dict.fromkeys(report, 0.1))
    assert steps == []


def test_a_restart_counts_each_evaluation_between_trainings_once():
    def script(fails_after=None):
        stalled, steps = firings(ss.Stalled("eval/loss", 3))
        tracker = new_tracker(stalled)
        for stage, score in enumerate((0.2, 0.4, 0.5, 0.6, 0.7), 1):
            tracker.total_steps = stage
            with tracker:
                for _ in tracker.steps():
                    tracker.record(loss=1.0)
            if stage == fails_after:
                return steps
            evaluate(tracker, score if tracker.step == stage else 0.0)
        return steps

    assert (script(fails_after=3), script(), best_step()) == ([], [4], 1)
    assert ss.read_run("run/run.jsonl", "report")["eval/loss"].tolist() == [0.2, 0.4, 0.5, 0.6, 0.7]


def trainer_run(tracker, score=None, data=()):
    with Adapter(tracker) as adapter:
        adapter.begin_training(None, controls=DictControls(weight=0))
        tracker.record(loss=1.0)
        if score is not None:
            trainer_evaluation(tracker, score, data)


def trainer_evaluation(tracker, score, data=()):
    with Adapter(tracker) as adapter:
        adapter.begin_evaluation(None, data)
        tracker.record(loss=score)
        adapter.report_evaluation({"loss": score})


@pytest.mark.parametrize("is_in_one_run", [False, True])
def test_an_adapter_reports_a_later_evaluation_as_a_test_unless_it_has_the_same_data(is_in_one_run):
    history, data = ss.History(), [[1.0]]
    tracker = new_tracker(history, ss.Averages())
    with Adapter(tracker) as outer:
        if is_in_one_run:
            outer.begin_phase("train", None)
        trainer_run(tracker, 0.5, data)
        trainer_evaluation(tracker, 0.4, data)
        trainer_evaluation(tracker, 0.3, [[1.0]])
        trainer_run(tracker)
        assert best_step() == 1
        trainer_evaluation(tracker, 0.45)
    reports = history.window("report")
    assert reports["eval/loss"].tolist() == [0.5, 0.4, 0.45]
    assert (reports["test/loss"].tolist(), best_step()) == ([0.3], 2)


def test_an_adapter_may_learn_of_a_test_only_when_it_reports_it():
    history = ss.History()
    with new_tracker(history, ss.Averages("loss", "error")) as tracker:
        validate_each_step(tracker, [0.5])
        with tracker.run("eval"):
            tracker.record(loss=0.25, error=0.125)
            Adapter(tracker).report_test({"test_loss": 0.25})
    reports = {
        name: history.window("report")[name].tolist() for name in history.window("report").names
    }
    assert reports == {"eval/loss": [0.5], "test/loss": [0.25], "test/error": [0.125]}


@pytest.mark.parametrize(("best", "reported"), [("val_loss", "eval/loss"), ("eval/loss", "val")])
def test_a_score_that_never_comes_is_warned_of_and_then_an_error(best, reported):
    said = f"Improved watches '{best}'.*\\['{reported}'\\]"
    with pytest.raises(ValueError, match=said), new_tracker(best=best) as tracker:
        validate_each_step(tracker, [0.5], reported)
        with pytest.warns(UserWarning, match=said):
            tracker.record(loss=1.0)
    assert ss.load_snapshot("run/snapshots/{step}", DictControls()).step == 2


def test_a_validation_may_bring_it_in_its_second_report():
    with new_tracker() as tracker:
        for _ in tracker.steps(range(2)):
            tracker.record(loss=1.0)
            tracker.report(accuracy=0.5)
            tracker.report({"eval/loss": 0.5})
    assert best_step() == 1


def test_a_time_limit_may_come_before_the_score():
    with new_tracker() as tracker:
        with pytest.warns(UserWarning, match="has not appeared"):
            validate_each_step(tracker, [0.5, 0.5], "eval/other")
        tracker.request_stop("out of time")
    assert not os.path.exists("run/best")


def test_a_score_that_came_only_with_a_spike_is_not_said_to_be_missing(recwarn):
    with new_tracker(ss.Rollback("run/snapshots/{step}", ss.Above("loss", 9))) as tracker:
        for loss in tracker.steps([1.0, 10.0, 1.0]):
            tracker.record(loss=loss)
            if loss == 10:
                tracker.report({"eval/loss": 0.5})
    assert (tracker.step, os.path.exists("run/best"), list(recwarn)) == (3, False, [])


def test_a_training_without_any_validation_says_so(caplog):
    with new_tracker() as tracker:
        tracker.record(loss=1.0)
    assert "'eval/loss', which has not appeared; report it" in caplog.text


@pytest.mark.parametrize("top", [1, 2])
def test_the_best_advances_only_when_it_is_saved(top):
    improved = ss.Improved("eval/loss", top=top)
    saving = ss.Snapshot("best/{step}", improved, keep=top)
    with ss.Tracker([saving], controls=DictControls()) as tracker:
        for loss, score in tracker.steps([(1, 0.9), (1, 0.8), (math.inf, 0.2), (1, 0.3), (1, 0.4)]):
            tracker.record(loss=float(loss))
            tracker.report({"eval/loss": score})
    assert (sorted(os.listdir("best")), improved.best) == (["4", "5"][:top], 0.3)
