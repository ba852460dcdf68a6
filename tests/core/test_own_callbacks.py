"""What users write themselves: callbacks, triggers, actions, groups and array types."""

import copy
import runpy
import time
import warnings

import numpy as np
import pytest

import stepsignal as ss
from helpers import ROOT, DictControls, firings, remote_array_type
from stepsignal.testing import FakeDevice


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("step_end", "on_step_end"),
        ("on_train_batch_end", "on_step_end"),
        ("after_run", "on_step_end"),
        ("on_train_epoch_start", "on_epoch_begin"),
        ("on_train_begin", "on_begin"),
        ("on_stpe_end", "on_step_end"),
        ("onStepBegin", "on_step_begin"),
        ("on_epoch_ends", "on_epoch_end"),
        ("on_windows", "on_window"),
    ],
)
def test_a_misspelt_stage_is_warned_of_with_the_right_name(name, meant):
    with pytest.warns(UserWarning, match=rf"Mine\.{name} .* name it {meant}$") as caught:
        ss.Tracker([type("Mine", (ss.Callback,), {name: lambda *_: None})()])
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", ["on_send", "on_test_begin", "online", "log_epoch_end", "step"])
def test_a_name_that_is_only_somewhat_like_a_stage_gets_no_suggestion(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ss.Tracker([type("Mine", (ss.Callback,), {name: lambda *_: None})()])


def test_other_methods_and_private_attributes_are_the_users_own():
    names = ("on_step_end", "step_end", "_epoch_end", "reset", "window", "on_message", "on_close")
    callback = type("Mine", (ss.Callback,), dict.fromkeys(names, lambda *_: None))()
    for name in ("_label", "label", "_rows_wanted", "_step_cell", "_on_position", "state_label"):
        setattr(callback, name, "mine")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tracker = ss.Tracker([callback])
        FakeDevice().train(tracker, 2)
    assert list(tracker.state_dict()["callbacks"]) == ["Mine"]


def test_trigger_row_is_the_row_that_fired_and_otherwise_none():
    seen = []

    def look(tracker):
        row = tracker.trigger_row
        tracker.report(other=1)
        assert tracker.trigger_row is row
        seen.append(row and (row["step"], row["loss"]))

    tracker = ss.Tracker([ss.when(ss.Below("loss", 0.3) | ss.AtEnd())(look)], flush_every=10)
    FakeDevice().train(tracker, 10)
    assert (seen, tracker.trigger_row) == ([(4, 0.25), None], None)


def test_either_works_inside_a_trigger_of_ones_own():
    class AfterWarmUp(ss.Trigger):
        inner = ss.Every(4) | ss.At(7) | ss.Improved("loss")

        def after_step(self, tracker, previous_step):
            return self.inner.after_step(tracker, previous_step) and tracker.step > 4

        def after_row(self, tracker, row):
            return self.inner.after_row(tracker, row) and row["step"] == 9

    callback, steps = firings(AfterWarmUp())
    FakeDevice().train(ss.Tracker([callback]), 9)
    assert steps == [7, 8, 9]
    twin = ss.Every(4) | ss.At(7) | ss.Improved("loss")
    twin.load_state_dict(AfterWarmUp.inner.state_dict())
    assert twin.parts[2].best == 1 / 9


def test_an_unused_tracker_can_be_copied(tmp_path):
    history, controls = ss.History(), DictControls(weight=0, lr=1.0)
    callbacks = [ss.Background(history), ss.Decay("lr", 0.5, ss.Every(2)), ss.LiveProgress()]
    callbacks += [ss.JsonLines(tmp_path / "run"), ss.Snapshot(tmp_path / "s", ss.AtEnd())]
    original = ss.Tracker([*callbacks, ss.ProgressBar()], controls=controls)
    tracker, its_history = copy.deepcopy((original, history))
    FakeDevice().train(tracker, 4)
    assert (len(its_history.window()), tracker.controls.state["lr"]) == (4, 0.25)
    assert (original.step, len(history.window()), controls.state["lr"]) == (0, 0, 1)


class Export(ss.Action):
    needs = ("save",)

    def __init__(self, path):
        self.trigger, self.path = ss.At(2), path

    def act(self, tracker, controls):
        controls.save(self.path)


def test_an_action_gets_the_controls_or_fails_before_the_first_step(tmp_path):
    FakeDevice().train(ss.Tracker([Export(tmp_path / "a")], controls=DictControls(weight=7)), 2)
    assert (tmp_path / "a").read_text() == '{"weight": 7}'
    for controls, message in ((None, "Export needs"), (ss.Controls(load=print), "have no save")):
        tracker = ss.Tracker([Export(tmp_path / "b")], controls=controls)
        with pytest.raises(ValueError, match=message):
            FakeDevice().train(tracker, 2)
        assert tracker.step == 0


def test_a_group_of_ones_own_is_asked_once_a_window():
    class Mirror(ss.Group):
        size, calls = 2, []

        def connect(self):
            self.calls.append("connect")

        def exchange(self, message, merge):
            self.calls.append("exchange")
            return merge([message, message])

        def disconnect(self):
            self.calls.append("disconnect")

    group = Mirror()
    tracker = ss.Tracker([ss.StopWhen(ss.At(5))], group=group, flush_every=4)
    FakeDevice().train(tracker, 99)
    assert (tracker.group, tracker.step, ss.Tracker().group.size) == (group, 8, 1)
    assert group.calls == ["connect", *["exchange"] * 3, "disconnect"]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_registered_array_is_copied_at_once_and_fetched_by_the_window(overlap):
    kind, register, fetched = remote_array_type()
    history = ss.History()
    value = type("Subclass", (kind,), {})(np.zeros(2))
    with ss.Tracker([history], flush_every=3, overlap=overlap) as tracker:
        with pytest.raises(TypeError, match="cannot record 'x'"):
            tracker.record(x=value)
        register()
        for _ in range(4):
            value.data += 1
            tracker.record(x=value)
    assert (history.window()["x"][:, 0].tolist(), fetched) == ([1, 2, 3, 4], [3, 1])


def test_times_and_the_expected_steps():
    history, expected = ss.History(), []
    with ss.Tracker([history]) as tracker:
        for _ in tracker.epochs(3):
            for _ in tracker.steps(range(4)):
                expected.append(tracker.expected_steps)
                tracker.record()
    assert (expected[0], expected[1], ss.Tracker(total_steps=5).expected_steps) == (None, 12, 5)
    assert history.window().times.tolist() == [row["time"] for row in history.window().rows()]


def test_the_watchdog_recipe_logs_where_the_loop_hangs(caplog):
    recipe = runpy.run_path(str(ROOT / "examples/watchdog.py"))

    def load_a_batch_until_noticed():
        for _ in range(3000):
            if "in load_a_batch_until_noticed" not in caplog.text:
                time.sleep(0.01)

    with ss.Tracker([recipe["Watchdog"](0.02)]) as tracker:
        tracker.record()
        load_a_batch_until_noticed()
    assert "no step has ended for 0.02 seconds" in caplog.text
    assert "in load_a_batch_until_noticed" in caplog.text
