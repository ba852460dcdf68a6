"""What the callbacks of a well-kept run add to its file, in the steps between their firings."""

import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import torch

import stepsignal as ss
from harness import measure, print_ratio, print_times, record_each

CONTROLS = ss.Controls(
    scale=lambda name, factor: None, save=lambda path: Path(path).touch(), load=lambda path: None
)


def steering(folder):
    path = f"{folder}/snapshots/{{step}}"
    return [
        ss.Resume(path),
        ss.Snapshot(path, ss.Every(10**6)),
        ss.StopOnNonFinite(),
        ss.Decay("lr", 0.5, ss.Stalled("loss", 10**6)),
    ]


def seconds(steps, more):
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [ss.JsonLines(f"{folder}/run.jsonl"), *more(folder)]
        with ss.Tracker(callbacks, controls=CONTROLS) as tracker:
            start = perf_counter()
            record_each(tracker, steps)
            return perf_counter() - start


for count in (1, 10, 100):
    names = ["loss", *(f"value{index}" for index in range(1, count))]
    steps = [dict(zip(names, row)) for row in torch.rand(50_000 // count, count)]
    cases = {"with steering": steering, "the file alone": lambda folder: []}
    times = measure({name: partial(seconds, steps, more) for name, more in cases.items()}, 21)
    print_times(times, len(steps))
    print_ratio(f"{count}: with steering / the file alone", *times.values(), at_most=1.3)
