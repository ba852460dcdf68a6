"""Triggers at epochs, fractions of epochs, and lists of positions."""

import math
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepsignal as ss
from helpers import DictControls, firings


def train(callbacks, size, epochs, per_step=1, fail_after=None):
    with ss.Tracker(callbacks, controls=DictControls(), total_steps=100) as tracker:
        for _ in tracker.epochs(epochs):
            for item in tracker.steps(range(1, size + 1)):
                if tracker.step == fail_after:
                    raise FloatingPointError
                if item % per_step == 0 or item == size:
                    tracker.record()


@pytest.mark.parametrize(
    ("trigger", "size", "expected"),
    [
        (lambda: ss.At(epoch=2), 3, [6]),
        (lambda: ss.At(epoch=[3, 1]), 3, [3, 9]),
        (lambda: ss.At(epoch=np.array([1, 2])), 3, [3, 6]),
        (lambda: ss.At(epoch=1.5), 2, [3]),
        (lambda: ss.At(epoch=(1.5, 2.5)), 2, [3, 5]),
        (lambda: ss.At(epoch=0.3), 10, [3]),
        (lambda: ss.At(epoch=[0.9, 1]), 3, [3]),
        (lambda: ss.At([7, 2, 4]), 3, [2, 4, 7]),
        (lambda: ss.At(range(3, 7, 3)), 3, [3, 6]),
        (lambda: ss.At(fraction=[0.07, 0.02]), 3, [2, 7]),
        (lambda: (1.5, "epoch"), 2, [3, 6]),
        (lambda: ss.Every(2.0, "epoch"), 2, [4, 8]),
        (lambda: ss.Every(0.1, "epoch"), 1, [1, 2, 3, 4]),
        (lambda: ss.Every(1 / 3, "epoch"), 6, list(range(2, 25, 2))),
    ],
)
def test_it_fires_at_these_steps(trigger, size, expected):
    callback, steps = firings(trigger())
    train([callback], size, 4)
    assert steps == expected


def test_a_whole_epoch_fires_after_its_validation_and_a_fraction_before():
    seen = []
    note = ss.when(ss.At(epoch=[0.9, 2]))(lambda tracker: seen.append(tracker.latest.get("score")))
    with ss.Tracker([note]) as tracker:
        for epoch in tracker.epochs(2):
            for _ in tracker.steps(range(3)):
                tracker.record()
            tracker.report(score=epoch + 1)
    assert seen == [None, 2]


@settings(max_examples=60)
@given(
    st.fractions(Fraction(1, 10), 3, max_denominator=10),
    st.integers(1, 9),
    st.integers(1, 3),
    st.integers(1, 12),
)
def test_every_follows_exact_arithmetic_across_a_resume(
    tmp_path_factory, period, size, per_step, cut
):
    items = sorted({*range(per_step, size, per_step), size})
    positions = [0] + [epoch + Fraction(item, size) for epoch in range(4) for item in items]
    multiples = [math.floor(position / period) for position in positions]
    expected = [step for step in range(1, len(positions)) if multiples[step] > multiples[step - 1]]

    path, fired = tmp_path_factory.mktemp("run") / "last", []
    cut = min(cut, len(positions) - 2)
    epochs, steps_in_epoch = divmod(cut, len(items))
    for fail_after in (cut, None):
        callback, steps = firings(ss.Every(float(period), "epoch"))
        moment = ss.At(cut) if steps_in_epoch else ss.At(epoch=epochs)
        saving = [ss.Resume(path), ss.Snapshot(path, moment)]
        with pytest.raises(FloatingPointError) if fail_after else nullcontext():
            train([callback, *saving], size, 4, per_step, fail_after)
        fired += steps
    assert fired == expected


def test_an_epoch_of_two_passes_is_measured_by_the_first():
    callback, steps = firings(ss.Every(0.5, "epoch"))
    with ss.Tracker([callback]) as tracker:
        for _ in tracker.epochs(2):
            for _ in range(2):
                for _ in tracker.steps(range(4)):
                    tracker.record()
    assert steps == [2, 8, 10, 16]


@pytest.mark.parametrize("has_epochs", [True, False])
def test_a_fraction_without_an_epochs_length_is_refused_before_the_first_step(has_epochs):
    tracker = ss.Tracker([firings(ss.At(epoch=0.5))[0]])
    with pytest.raises(ValueError, match="needs the epoch's length"), tracker:
        for _ in tracker.epochs(1) if has_epochs else [0]:
            for _ in tracker.steps(iter(range(4)) if has_epochs else range(4)):
                pytest.fail("a step has begun")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ss.At(epoch=0), ValueError, "epoch must be above 0"),
        (lambda: ss.At(epoch=[]), ValueError, "list for epoch is empty"),
        (lambda: ss.At(epoch="30"), TypeError, "epoch must be a number, got '30'"),
        (lambda: ss.At([1, 2.5]), TypeError, "step must be a whole number, got 2.5"),
        (lambda: ss.At(fraction=[0.5, 2]), ValueError, "at most 1, got 2"),
        (lambda: ss.At(3, epoch=1), ValueError, "'step': 3, 'epoch': 1"),
        (lambda: ss.Every(math.nan, "epoch"), ValueError, "n must be finite"),
        (lambda: ss.Every(1.5), TypeError, "whole number"),
    ],
)
def test_bad_positions_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_it_is_shown_as_it_was_written():
    for text in ("At(epoch=30)", "At(epoch=[1.5, 60])", "At([1, 2])", "Every(1.5, 'epoch')"):
        assert repr(eval(text, {"At": ss.At, "Every": ss.Every})) == text
