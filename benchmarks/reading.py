"""`read_run` and `summary` beside `pandas.read_json`, on 100,000 rows and 100 reports."""

import contextlib
import io
import random
import tempfile
from functools import partial

import pandas

import stepsignal as ss
from harness import measure, print_ratio
from stepsignal.cli.main import main


def summary(path):
    with contextlib.redirect_stdout(io.StringIO()):
        main(["summary", path])


for count in (1, 10):
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/run.jsonl"
        with ss.Tracker([ss.JsonLines(path)]) as tracker:
            for step in range(1, 100_001):
                tracker.record({f"value{index}": random.random() for index in range(count)})
                if step % 1000 == 0:
                    tracker.report({"eval/loss": random.random()})
        readers = {"read_run": ss.read_run, "summary": summary}
        cases = {name: partial(reader, path) for name, reader in readers.items()}
        times = measure({**cases, "pandas": partial(pandas.read_json, path, lines=True)})
    for name in readers:
        print_ratio(f"{count}: {name} / pandas", times[name], times["pandas"], at_most=0.75)
