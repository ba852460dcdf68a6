"""However a run is cut up, its rows are the same."""

import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import stepsignal as ss
from helpers import firings, recorded, timeless
from stepsignal.testing import FakeDevice

scalars = st.floats(allow_nan=False) | st.integers() | st.booleans() | st.text(max_size=3)
flush_every = st.none() | st.integers(1, 40)


def as_rows(values, epoch_size=10**9):
    return [
        {"step": index + 1, "epoch": index // epoch_size, "phase": "train", **row}
        for index, row in enumerate(values)
    ]


@given(st.lists(st.dictionaries(st.sampled_from("abc"), scalars), max_size=50), flush_every)
def test_any_flush_every(values, every):
    rows = timeless(recorded(*values, flush_every=every))
    assert rows == as_rows(values)
    for row, original in zip(rows, values):
        assert all(type(row[name]) is type(value) for name, value in original.items())


@given(st.lists(st.integers(1, 8), max_size=15), flush_every, st.booleans())
def test_any_split_into_loops(loops, every, on_device):
    def model(step):
        return {"loss": 1 / step, "tokens": 2**60 + step}

    history, device = ss.History(), FakeDevice(model, iterations_per_loop=8)
    with ss.Tracker([history], flush_every=every) as tracker:
        for n in loops:
            outputs = device.run(n)
            if not on_device:
                outputs = {name: np.array(value) for name, value in outputs.items()}
            tracker.record_loop(n, each=outputs)
    assert timeless(history.window()) == as_rows(map(model, range(1, sum(loops) + 1)))


@given(st.integers(1, 6), st.integers(1, 4), st.sets(st.integers(1, 24)), flush_every)
def test_any_points_of_saving_and_loading(size, epochs, cuts, every):
    rows, fired, epoch_ends = [], [], []

    def run_until_a_cut(state):
        steps, step_firings = firings(ss.Every(4))
        ends, end_firings = firings((1, "epoch"))
        history = ss.History()
        tracker = ss.Tracker([history, steps, ends], flush_every=every)
        if state:
            tracker.load_state_dict(json.loads(state))
        try:
            with tracker:
                for _ in tracker.epochs(epochs):
                    for item in tracker.steps(range(size), skip_done=True):
                        tracker.record(item=item)
                        if tracker.step in cuts:
                            raise InterruptedError(json.dumps(tracker.state_dict()))
        except InterruptedError as cut:
            return str(cut)
        finally:
            rows.extend(timeless(history.window()))
            fired.extend(step_firings)
            epoch_ends.extend(end_firings)
        return None

    state = run_until_a_cut(None)
    while state:
        state = run_until_a_cut(state)
    total = size * epochs
    assert rows == as_rows([{"item": index % size} for index in range(total)], size)
    assert fired == list(range(4, total + 1, 4))
    assert epoch_ends == list(range(size, total + 1, size))
