"""The thinning and smoothing that all plots share, against plain loops."""

import math

import numpy as np
import pytest

from stepsignal.plotting.curve import Curve, MovingMean
from stepsignal.plotting.run import Slides


def random_pieces(seed):
    random = np.random.RandomState(seed)
    values = random.randn(random.randint(1, 3000)).round(seed % 3)  # with many ties
    for odd in (math.nan, math.inf, -math.inf, 1e30):
        values[random.rand(len(values)) < random.choice([0, 0.002, 0.6], p=[0.5, 0.4, 0.1])] = odd
    cuts = np.unique(random.randint(1, max(2, len(values)), random.randint(30)))
    return values, [piece for piece in np.split(np.arange(len(values)), cuts) if len(piece)]


@pytest.mark.parametrize("seed", range(60))
def test_a_thinned_curve_has_the_extremes_and_the_mean_of_each_stretch(seed):
    values, pieces = random_pieces(seed)
    curve = Curve(40)
    for piece in pieces:
        curve.extend(values[piece], 10.0 * piece)
    whole = curve.points()
    points = curve.points(25)
    np.testing.assert_equal(tuple(curve.points()), tuple(whole))
    curve.shrink(25)
    np.testing.assert_equal(tuple(curve.points()), tuple(points))
    width = 2 ** max(0, math.ceil(math.log2(len(values) / 25)))
    np.testing.assert_equal(points.values, values[points.numbers])
    assert points.places.tolist() == (10 * points.numbers).tolist()
    expected = {0, len(values) - 1}
    for start in range(0, len(values), width):
        stretch = range(start, min(start + width, len(values)))
        finite = [index for index in stretch if math.isfinite(values[index])]
        expected.update([index for index in stretch if index not in finite][:1])
        if finite:
            expected.update(pick(finite, key=values.__getitem__) for pick in (min, max))
        own = points.where(points.numbers // width == start // width)
        assert own.counts.sum() == len(finite)
        assert own.sums.sum() == pytest.approx(math.fsum(values[finite]), rel=1e-9, abs=1e-9)
    assert points.numbers.tolist() == sorted(expected)


@pytest.mark.parametrize("count", [1, 2, 7, 100, 10**12])
@pytest.mark.parametrize("seed", range(8))
def test_the_moving_mean_skips_what_is_not_finite_and_forgets_a_spike(seed, count):
    values, pieces = random_pieces(seed)
    mean, seen, expected = MovingMean(count), [], []
    for value in values.tolist():
        if math.isfinite(value):
            seen.append(value)
            value = math.fsum(seen[-count:]) / len(seen[-count:])
        expected.append(value)
    found = np.concatenate([mean.of(values[piece]) for piece in pieces])
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("count", [1, 100, 101, 102, 200, 201, 202, 777, 5000])
def test_slides_are_evenly_spaced_and_have_the_first_and_the_last(count):
    slides = Slides()
    for step in range(count):
        slides.add(step, "text")
    steps = [step for step, _ in slides.kept]
    assert (steps[0], steps[-1]) == (0, count - 1)
    assert len(set(np.diff(steps[:-1]))) <= 1
    assert min(count, 50) <= len(steps) <= 100
