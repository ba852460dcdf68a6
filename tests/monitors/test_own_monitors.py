import ast
import math

import numpy as np
import pytest

import stepsignal as ss
from helpers import ROOT, DictControls, firings
from stepsignal.testing import FakeDevice


class Gives(ss.Monitor):
    def __init__(self, function, **attributes):
        self.function = function
        vars(self).update(attributes)

    def measure(self, tracker, window):
        return self.function(window)


def test_triggers_sinks_and_later_monitors_see_its_values(tmp_path):
    callback, fired = firings(ss.Below("perplexity/mean", 1.3))
    perplexity = Gives(lambda window: {"perplexity": np.exp(window["loss"])})
    callbacks = [
        ss.JsonLines(tmp_path / "run"),
        callback,
        perplexity,
        ss.MovingMean("perplexity", 1),
    ]
    tracker = ss.Tracker(callbacks, flush_every=2)
    FakeDevice().train(tracker, 6)
    expected = [math.exp(1 / step) for step in range(1, 7)]
    assert ss.read_run(tmp_path / "run")["perplexity"].tolist() == pytest.approx(expected)
    assert (fired, tracker.latest["perplexity"]) == ([4], pytest.approx(expected[-1]))


def test_one_that_reads_a_later_monitors_name_is_told(caplog):
    FakeDevice().train(ss.Tracker([ss.MovingMean("loss/total", 2), ss.Total("loss")]), 3)
    assert "MovingMean runs before the monitor that gives 'loss/total'" in caplog.text


def test_a_scalar_goes_to_the_last_row_and_none_to_no_row():
    history, buffer = ss.History(), np.ones((3, 2))
    values = {"a": np.float32(2), "b": [None, "x", None], "c": {"d": buffer}, "e": None}
    with ss.Tracker([history, Gives(lambda window: values)]) as tracker:
        tracker.record_loop(3, each={"loss": np.ones(3)})
    buffer += 1
    window = history.window()
    steps = {name: window.steps_of(name).tolist() for name in window.names}
    assert steps == {"loss": [1, 2, 3], "a": [3], "b": [2], "c/d": [1, 2, 3]}
    assert (window["a"].tolist(), window["c/d"].tolist()) == ([2], [[1, 1]] * 3)


@pytest.mark.parametrize(
    ("phases", "seen"), [(None, ["train"]), (("eval", "report"), ["eval", "report"])]
)
def test_it_sees_training_unless_it_asks_for_other_phases(phases, seen):
    found = []
    monitor = Gives(
        lambda window: found.append(window.phase), **({"phases": phases} if phases else {})
    )
    with ss.Tracker([monitor]) as tracker:
        tracker.record()
        with tracker.run("eval"):
            tracker.record()
        tracker.report(a=1)
    assert found == seen


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        ({"x": [1, 2]}, "Gives gives 'x' 2 values for a window of 3 rows"),
        ({"x": np.ones(1)}, "'x' 1 values for a window of 3"),
        ({"x": 1, "loss": 1}, "Gives gives 'loss', which is already recorded"),
        ({"step": 1}, "'step' is reserved"),
        ({"x": object()}, "cannot record 'x'"),
        (3.0, "Gives.measure must return a mapping"),
    ],
)
def test_a_wrong_result_is_an_error_and_the_window_still_arrives(result, problem):
    history = ss.History()
    tracker = ss.Tracker([Gives(lambda window: result), ss.Total("loss"), history])
    with pytest.raises((ValueError, TypeError), match=problem):
        FakeDevice().train(tracker, 3)
    assert (len(history.window()), history.window().names) == (3, ("loss", "loss/total"))


def test_a_setting_that_the_loop_records_too_is_an_error():
    history = ss.History()
    tracker = ss.Tracker([ss.OptimizerSettings(), history], controls=DictControls(lr=0.1))
    with pytest.raises(ValueError, match="OptimizerSettings gives 'lr', which is already"), tracker:
        tracker.record(lr=5)
    assert history.window()["lr"].tolist() == [5]


def test_a_report_from_inside_measure_is_refused():
    history = ss.History()
    tracker = ss.Tracker([history, Gives(lambda window: tracker.report(a=1))])
    with pytest.raises(RuntimeError, match="do that in on_window"):
        FakeDevice().train(tracker, 3)
    assert len(history.window()) == 3


def test_a_wrong_phase_or_name_is_refused_at_once():
    with pytest.raises(ValueError, match="a phase of Gives must be one of.*'valid'"):
        ss.Tracker([Gives(dict, phases=["valid"])])
    with pytest.raises(TypeError, match=r"Total takes names, one to an argument.*\['a'\]"):
        ss.Total(["a"])


@pytest.mark.parametrize(
    "monitor",
    [ss.Total("lost"), ss.MovingMean("lost", 3), ss.Throughput("lost"), ss.Averages("lost")],
)
def test_a_name_that_never_appears_gets_a_warning(monitor):
    with pytest.warns(UserWarning, match="watches 'lost', which has not appeared.*'loss'"):
        FakeDevice().train(ss.Tracker([monitor]), 3)


@pytest.mark.parametrize(
    ("monitor", "controls", "problem"),
    [
        (ss.GradientNorms(), DictControls(lr=1), "GradientNorms cannot work.*PyTorch.*Chainer"),
        (ss.OptimizerSettings(), ss.Controls(save=print), "cannot work.*no get"),
        (ss.OptimizerSettings("eps"), DictControls(lr=1), "no setting 'eps'"),
        (ss.OptimizerSettings(), None, "needs Controls"),
    ],
)
def test_one_that_cannot_be_served_is_refused_before_the_first_step(monitor, controls, problem):
    tracker = ss.Tracker([monitor], controls=controls)
    with pytest.raises(ValueError, match=problem):
        FakeDevice().train(tracker, 3)
    assert tracker.step == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_no_monitor_adds_a_wait(overlap):
    def waits(*monitors):
        device = FakeDevice(lambda step: {"loss": 1 / step, "tokens": 8})
        controls = DictControls(lr=0.1)
        device.train(ss.Tracker(monitors, flush_every=25, overlap=overlap, controls=controls), 100)
        return device.waits

    running = ss.Total("tokens"), ss.MovingMean("loss", 10), ss.Averages()
    assert (
        waits(ss.Throughput("tokens"), ss.Memory(), ss.OptimizerSettings(), *running)
        == waits()
        == 4
    )


def test_the_built_in_ones_use_only_the_public_api():
    own = ("stepsignal.monitors", "stepsignal.support")
    for file in (ROOT / "src/stepsignal/monitors").glob("*.py"):
        # GradientNorms takes the norms of skipped updates out of a window, which no user can.
        for node in ast.walk(ast.parse(file.read_text())) if file.name != "updates.py" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("stepsignal"):
                assert node.module.startswith(own) or {one.name for one in node.names} <= {
                    *ss.__all__
                }
            assert getattr(node, "attr", None) not in ("internals", "table")
