"""How CPU time and memory grow with ten times the steps, names, snapshots, triggers or runs."""

import logging
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from time import process_time

import stepsignal as ss
from harness import measure, print_ratio

ABOUT_TENFOLD = 15


class Model(ss.Controls):
    def save(self, path):
        Path(path).write_text("weights")

    def load_weights(self, path):
        Path(path).read_text()


def train(callbacks, n, values=lambda step: {"loss": -step}, **options):
    with ss.Tracker(callbacks, controls=Model(), **options) as tracker:
        for step in tracker.steps(range(n)):
            tracker.record(values(step))


def write_and_read(folder, n):
    train([ss.JsonLines(folder / "run.jsonl")], n)
    ss.read_run(folder / "run.jsonl")["loss"]


def many_runs(folder, n):
    for run in range(n):
        callbacks = [ss.JsonLines(folder / f"{run}.jsonl"), ss.LiveProgress()]
        train(callbacks, 100)
    ss.read_runs(folder)


def one_long_string(folder, n):
    def note(step):
        return {"note": "ok" if step else "x" * (n * 2 // 5)}

    train([ss.JsonLines(folder / "run.jsonl")], n, note)
    ss.read_run(folder / "run.jsonl")["note"]


def new_names(folder, n, flush_every=None):
    sink = ss.JsonLines(folder / "run.jsonl")
    train([sink], n, lambda step: {f"value {step}": 0.5}, flush_every=flush_every)
    window = ss.read_run(sink.path)
    for name in window.names:
        window.steps_of(name)


def new_names_in_one_window(folder, n):
    new_names(folder, n, flush_every=n)


def kept_snapshots(folder, n):
    train([ss.Snapshot(folder / "{step}", ss.Every(1), keep=n)], 2 * n)


def restoring(folder, n):
    path = folder / "{step}"
    callbacks = [ss.Snapshot(path, ss.Improved("loss")), ss.RestoreWeights(path, ss.Every(2))]
    train(callbacks, n, flush_every=1)


def flushing_callback(folder, n):
    callback = ss.when(ss.Improved("loss"), flush=True)(lambda tracker: None)
    train([callback, ss.History()], 2 * n, flush_every=n, overlap=True)


def reporting_callback(folder, n):
    callback = ss.when(ss.Improved("loss"))(lambda tracker: tracker.report(loss=-tracker.step))
    train([callback, ss.History()], n, flush_every=n)


def value_triggers(folder, n):
    triggers = [ss.Below("loss", -(at % 200)) for at in range(n)]
    train([ss.when(trigger)(lambda tracker: None) for trigger in triggers], 300)


def a_trigger_for_each_name(folder, n):
    values = {f"value {at}": 0.5 for at in range(n)}
    train([ss.StopWhen(ss.Below(name, 1)) for name in values], 20, lambda step: values)


def masked_config(folder, n):
    shards = ",".join(f"https://user:secret@store/{at}.tar" for at in range(n))
    train([ss.JsonLines(folder / "run.jsonl")], 1, config={"shards": shards})


#: Each case, and its usual size.
CASES = {
    write_and_read: 20_000,
    many_runs: 10,
    one_long_string: 5000,
    new_names: 2000,
    new_names_in_one_window: 500,
    kept_snapshots: 50,
    restoring: 40,
    flushing_callback: 500,
    reporting_callback: 500,
    value_triggers: 500,
    a_trigger_for_each_name: 500,
    masked_config: 2000,
}


def cpu_seconds(case, n):
    with tempfile.TemporaryDirectory() as folder:
        start = process_time()
        case(Path(folder), n)
        return process_time() - start


def peak_bytes(case, n):
    tracemalloc.start()
    cpu_seconds(case, n)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


logging.disable(logging.WARNING)
for case, n in CASES.items():
    if case.__name__ in (sys.argv[1:] or [case.__name__]):
        sizes = {size: partial(cpu_seconds, case, size) for size in (10 * n, n)}
        label = f"{case.__name__}, {10 * n:,} / {n:,}"
        print_ratio(f"{label}, CPU time", *measure(sizes, 5).values(), at_most=ABOUT_TENFOLD)
        print(f"  peak memory: {peak_bytes(case, 10 * n) / peak_bytes(case, n):.1f}")
