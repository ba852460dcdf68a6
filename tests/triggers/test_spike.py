import json
import math
import statistics

import numpy as np
import pytest

import stepsignal as ss


def spikes(values, flush_every=100, state=None, **options):
    rows = []
    callback = ss.when(ss.Spike(**options))(
        lambda tracker: rows.append(tracker.trigger_row["step"])
    )
    tracker = ss.Tracker([callback], flush_every=flush_every)
    if state:
        tracker.load_state_dict(json.loads(json.dumps(state[0], allow_nan=False)))
    with tracker:
        for value in values:
            tracker.record(loss=value)
    if state is not None:
        state[:] = [tracker.state_dict()]
    return rows


def falling(count, seed=0):
    noise = np.random.RandomState(seed).randn(count)
    return (1 + 5 * np.exp(-np.arange(count) / 3000)) * (1 + 0.05 * noise)


@pytest.mark.parametrize("seed", range(3))
def test_no_false_alarm_on_20000_noisy_falling_losses(seed):
    assert spikes(falling(20_000, seed)) == []


@pytest.mark.parametrize("level", [0.0, 2.5, -1.0])
def test_no_false_alarm_on_a_constant(level):
    assert spikes([level] * 500 + [level + abs(level) * 0.059] * 5) == []


@pytest.mark.parametrize("flush_every", [1, 7, 1000])
@pytest.mark.parametrize(
    "shape", [np.full(20, 10.0), 30 * 0.8 ** np.arange(20), np.full(20, math.nan)]
)
def test_a_spike_of_20_steps_fires_once_and_the_next_one_again(shape, flush_every):
    losses = falling(1000)
    for start in (400, 700):
        losses[start : start + 20] += shape
    assert spikes(losses, flush_every) == [401, 701]


@pytest.mark.parametrize("noise", [0.001, 0.02, 0.1])
def test_the_limit_is_six_deviations_above_the_median(noise):
    values = (2 + 2 * noise * np.tile([-1, 0, 0, 1, 1, -1], 22))[:128].tolist()
    limit = 2 + 6 * max(1.4826 * 2 * noise, 0.02)
    assert [spikes([*values, limit + by]) for by in (-1e-6, 1e-6)] == [[], [129]]


def test_a_loss_that_varies_by_factors_fires_only_when_it_diverges():
    losses = 0.03 * np.exp(0.7 * np.random.RandomState(0).randn(1000))
    assert spikes([*losses, 2.3]) == [1001]


def test_before_32_values_only_what_is_not_finite_fires():
    assert spikes([1.0, math.inf, 1.0, -math.inf, *[1.0] * 29, 100.0, 100.0]) == [2, 4, 35]


def test_a_level_that_lasts_is_the_new_normal():
    assert spikes([1.0] * 50 + [5.0] * 39 + [50.0], window=40) == [51]
    assert spikes([1.0] * 50 + [5.0] * 40 + [50.0], window=40) == [51, 91]
    assert spikes([1.0] * 50 + [math.nan] * 90 + [1.0, 50.0], window=40) == [51, 142]


def by_definition(values, window, threshold):
    healthy, high, in_episode, fired = [], [], False, []
    for step, value in enumerate(values, 1):
        excess = 0
        if len(healthy) >= min(32, window):
            median = statistics.median(healthy[-window:])
            mad = statistics.median(abs(one - median) for one in healthy[-window:])
            deviation = max(1.4826 * mad, 0.01 * abs(median))
            if min(healthy[-window:]) > 0:
                by_factors = median * math.expm1(2 / 3 * threshold * deviation / median)
                deviation = max(deviation, by_factors / threshold)
            excess = (value - median) / deviation
        if math.isfinite(value) and excess <= threshold:
            healthy, high, in_episode = [*healthy, value], [], in_episode and excess > threshold / 2
            continue
        fired += [] if in_episode else [step]
        in_episode, high = True, [*high, value] if math.isfinite(value) else []
        if len(high) == window:
            healthy, high, in_episode = high, [], False
    return fired


@pytest.mark.parametrize("seed", range(40))
def test_the_quick_path_and_a_restart_change_nothing(seed):
    random = np.random.RandomState(seed)
    options = {"window": int(random.choice([3, 8, 33, 64])), "threshold": random.uniform(1, 6)}
    levels = np.repeat(random.randn(6) * random.choice([0, 1, 20]), 100)
    values = levels + random.standard_t(3, 600) * random.choice([0.01, 1])
    values[random.randint(600, size=2)] = math.nan
    values, cut, state = values.tolist(), random.randint(1, 600), []
    parts = values[:cut], values[cut:]
    found = [spikes(part, int(random.randint(1, 150)), state, **options) for part in parts]
    assert found[0] + found[1] == by_definition(values, **options)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="window must be at least 2"):
        ss.Spike(window=1)
    with pytest.raises(ValueError, match="threshold must be above 0"):
        ss.Spike(threshold=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [0.5, 0.6, 0.9])
@pytest.mark.parametrize("usual", ["zero", "rounding noise", "constant"])
def test_values_that_mostly_do_not_vary_are_no_spikes(usual, share, seed):
    random = np.random.RandomState(seed)
    level = {"zero": 0, "rounding noise": random.normal(0, 3e-9, 2000), "constant": 0.7}[usual]
    values = level + np.where(random.rand(2000) < share, 0, random.normal(0, 0.02, 2000))
    assert spikes([*values.tolist(), 50.0])[-1:] == [2001]
    assert spikes(values.tolist()) == []


def test_rounding_noise_alone_has_no_level_to_leave():
    noise = np.abs(np.random.RandomState(0).normal(0, 1e-9, 500)).tolist()
    assert spikes([*noise, 9e-9, 0.02, math.nan]) == [503]
