"""The contract on a hand-written loop, and on adapters that are wrong on purpose."""

import math
import random

import pytest

from helpers import DictControls
from released import ReleasedSample
from stepsignal.testing import AdapterContract, ControlsContract


class TestPlainControls(ControlsContract):
    class Checked(DictControls):
        def find_non_finite(self):
            return {name: one for name, one in self.state.items() if not math.isfinite(one)}

        def learning_rates(self):
            return [self.state["lr"]]

    def make(self, job):
        controls = self.Checked(weight=job.weight, lr=job.lr, velocity=0.0)

        def step(x, state=controls.state):
            loss = (state["weight"] * x) ** 2
            state["velocity"] = job.momentum * state["velocity"] + 2 * state["weight"] * x**2
            state["weight"] -= state["lr"] * state["velocity"]
            return loss

        return controls, step, random.random


class TestHandWrittenLoop(AdapterContract, ReleasedSample):
    sample, monitors = "functions", ("OptimizerSettings",)

    def train(self, tracker, job):
        controls = DictControls(weight=job.weight, lr=job.lr, velocity=0.0)
        state = controls.state
        with tracker:
            tracker.begin("train", controls=controls)
            for _ in tracker.epochs(job.epochs):
                for x in tracker.steps(job.batches):
                    job.before_step()
                    loss = (state["weight"] * x) ** 2
                    state["velocity"] *= job.momentum
                    state["velocity"] += 2 * state["weight"] * x**2
                    state["weight"] -= state["lr"] * state["velocity"]
                    self.record(tracker, loss)
                if job.validation:
                    losses = [(state["weight"] * x) ** 2 for x in job.validation]
                    with tracker.run("eval"):
                        for loss in tracker.steps(losses):
                            tracker.record(loss=loss)
                    tracker.report({"eval/loss": sum(losses) / len(losses)})
        return state

    def evaluate_after(self, tracker, state, batches, phase):
        with tracker.run(phase):
            tracker.report(
                {"eval/loss": sum((state["weight"] * x) ** 2 for x in batches) / len(batches)}
            )

    def record(self, tracker, loss):
        tracker.record(loss=loss)


class OffByOne(TestHandWrittenLoop):
    def train(self, tracker, job):
        tracker.step += 1
        super().train(tracker, job)


class RunningMean(TestHandWrittenLoop):
    def record(self, tracker, loss):
        seen = tracker.data.setdefault("losses", [])
        seen.append(loss)
        tracker.record(loss=sum(seen) / len(seen))


class LostTail(TestHandWrittenLoop):
    """Holds each loss back until the next step, so the last is never recorded."""

    def record(self, tracker, loss):
        if "held" in tracker.data:
            tracker.record(loss=tracker.data["held"])
        tracker.data["held"] = loss


class NotClosedOnError(TestHandWrittenLoop):
    def train(self, tracker, job):
        tracker.begin("train")
        self.tracker = tracker
        super().train(tracker, job)
        tracker.end()


class IgnoresStops(TestHandWrittenLoop):
    def record(self, tracker, loss):
        tracker.record(loss=loss)
        tracker.stop_reason = None


@pytest.mark.parametrize("wrong", [OffByOne, RunningMean, LostTail])
def test_wrong_rows_fail_the_contract(wrong, tmp_path):
    with pytest.raises(AssertionError):
        wrong().test_each_step_has_its_own_loss(tmp_path, flush_every=100)


def test_a_run_left_open_fails_the_contract(tmp_path):
    suite = NotClosedOnError()
    with pytest.raises(AssertionError):
        suite.test_an_error_reaches_the_caller_and_loses_no_row(tmp_path)
    suite.tracker.end()


def test_an_ignored_stop_fails_the_contract(tmp_path):
    with pytest.raises(AssertionError):
        IgnoresStops().test_a_stop_is_obeyed_and_only_whole_epochs_count(tmp_path, (4, "step"), 4)


def test_only_known_features_may_be_lacking():
    with pytest.raises(ValueError, match="may lack only.*'the loss'"):
        type("TestLazy", (AdapterContract,), {"lacks": {"the loss": "too hard"}})


def test_controls_that_forget_the_optimizer_fail_the_contract(tmp_path, monkeypatch):
    monkeypatch.setattr(DictControls, "load", DictControls.load_weights)
    with pytest.raises(AssertionError):
        TestHandWrittenLoop().test_a_resumed_run_equals_an_uninterrupted_one(
            tmp_path, (1, "epoch"), 8
        )
