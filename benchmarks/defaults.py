"""What ``defaults`` adds to a run file, with ten values a step.

The run is long, because the snapshot of step 0 is written during its first steps.
"""

import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

import stepsignal as ss
from harness import measure, print_ratio, print_times


def seconds_to_train(steps, make_callbacks):
    controls = ss.Controls(save=lambda path: Path(path).touch(), load=lambda path: None)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        tracker = ss.Tracker(make_callbacks(folder), controls=controls)
        with tracker:
            start = perf_counter()
            for values in tracker.steps(steps):
                tracker.record(values)
            return perf_counter() - start


names = ["loss", *(f"value{index}" for index in range(1, 10))]
cases = {"defaults": ss.defaults, "the file alone": lambda to: [ss.JsonLines(f"{to}/run.jsonl")]}
for kind, convert in (("tensors", lambda row: row), ("floats", torch.Tensor.tolist)):
    steps = [dict(zip(names, convert(row))) for row in torch.rand(10_000, 10)] * 20
    times = measure(
        {name: partial(seconds_to_train, steps, one) for name, one in cases.items()}, 21
    )
    print_times(times, len(steps))
    print_ratio(f"defaults / ten {kind} into a file", *times.values(), at_most=1.5)
