"""The recipes on a hand-written loop: right, wrong, and refused in time or too late."""

import logging
import warnings

import pytest

from stepsignal.testing import AdapterContract


def accumulate(tracker, job, record, before_batch):
    weight, gradient = job.weight, 0.0
    with tracker.run("train"):
        for _ in tracker.epochs(job.epochs):
            for index, x in enumerate(job.micro_batches):
                before_batch(tracker)
                gradient += weight * x**2
                record(tracker, (weight * x) ** 2, is_update=index % 2 == 1)
                if index % 2 == 1:
                    weight, gradient = weight - job.lr * gradient, 0.0


def the_mean(tracker, loss, is_update):
    tracker.add(loss=loss)
    if is_update:
        tracker.record()


def the_last(tracker, loss, is_update):
    if is_update:
        tracker.record(loss=loss)


def each_batch(tracker, loss, is_update):
    tracker.record(loss=loss)


def judge(folder, record, before_batch=lambda tracker: None, refusal=None):
    class Suite(AdapterContract):
        recipes = ("accumulation",)
        refuses = {"accumulation": refusal} if refusal else {}

        def train(self, tracker, job):
            accumulate(tracker, job, record, before_batch)

    Suite().test_a_recipe_has_its_own_losses(folder, "accumulation")


def warn(text):
    warnings.warn(text, stacklevel=1)


def fail(text):
    raise ValueError(text)


SAYINGS = pytest.mark.parametrize("say", [warn, fail, logging.getLogger("stepsignal").warning])


@pytest.mark.parametrize("wrong", [the_last, each_batch])
def test_only_the_right_losses_pass(tmp_path, wrong):
    judge(tmp_path, the_mean)
    with pytest.raises(AssertionError):
        judge(tmp_path, wrong)


@SAYINGS
def test_a_refusal_counts_only_before_the_first_step(tmp_path, say):
    def after(steps):
        return lambda tracker: tracker.step == steps and say("cannot accumulate")

    judge(tmp_path, the_last, after(0), refusal="accumulate")
    with pytest.raises(ValueError if say is fail else AssertionError):
        judge(tmp_path, the_last, after(1), refusal="accumulate")


@SAYINGS
def test_other_words_are_no_refusal(tmp_path, say):
    with pytest.raises(ValueError if say is fail else AssertionError):
        judge(tmp_path, the_last, lambda tracker: say("the disk is full"), refusal="accumulate")


@pytest.mark.parametrize("member", ["recipes", "refuses"])
def test_an_unknown_recipe_is_refused(member):
    with pytest.raises(ValueError, match="the recipes are.*'distillation'"):
        type("TestOdd", (AdapterContract,), {member: {"distillation": "no"}})
