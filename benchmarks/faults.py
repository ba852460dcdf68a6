"""Signals and kills at seeded random moments, then a resume: faults.py ROUNDS [FIRST_SEED].

After Ctrl-C or SIGTERM the file must hold every recorded step. In the end it must equal the file
of an uninterrupted run. Snapshots are written in the background, often for many steps.
"""

import io
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import stepsignal as ss
from stepsignal.storage.runfile.reader import iter_rows

EPOCHS, BATCHES = 4, 250
context = multiprocessing.get_context("fork")


def train(folder, seed, progress, started):
    logging.disable(logging.WARNING)
    options, model = random.Random(seed), {"weight": 0.3}
    write_seconds = options.choice([0, 0.002, 0.02])

    def write_slowly(weight, path):
        time.sleep(write_seconds)
        Path(path).write_text(repr(weight))

    controls = ss.Controls(
        stage=lambda: partial(write_slowly, model["weight"]),
        save=lambda path: Path(path).write_text(repr(model["weight"])),
        load=lambda path: model.update(weight=float(Path(path).read_text())),
    )
    sink = ss.JsonLines(folder / "run.jsonl")
    path = folder / options.choice(["last", "step-{step}"])
    trigger = ss.Every(options.choice([125, 170])) | ss.AtEnd()
    if "{step}" in path.name:
        trigger |= ss.Improved("eval/loss")
    callbacks = [ss.Background(sink) if options.random() < 0.3 else sink, progress]
    callbacks += [ss.Snapshot(path, trigger, keep=2), ss.Resume(path)]
    tracker = ss.Tracker(callbacks, controls=controls, flush_every=options.choice([1, 7, 100]))
    try:
        with redirect_stderr(io.StringIO()), tracker:  # each signal is announced there
            started.value = tracker.step
            for _ in tracker.epochs(EPOCHS) if tracker.epoch < EPOCHS else ():
                for _ in tracker.steps(range(BATCHES)):
                    model["weight"] = 3.9 * model["weight"] * (1 - model["weight"])
                    tracker.record(loss=model["weight"])
                with tracker.run("eval"):
                    tracker.record(loss=model["weight"])
                tracker.report({"eval/loss": model["weight"]})
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt as error:
        tracker.end(error)  # as the interpreter's exit would, which a forked process does not reach
        os._exit(130)


def attempt(folder, seed, fault=None, at_step=0, delay=0.0):
    """Return whether the fault came before the process had ended."""
    progress, started = ss.LiveProgress(), context.RawValue("q", -1)
    process = context.Process(target=train, args=(folder, seed, progress, started))
    process.start()
    if fault:
        while process.is_alive() and (started.value < 0 or progress.step < at_step):
            time.sleep(0.0001)
        time.sleep(delay)
        if process.is_alive():
            os.kill(process.pid, fault)
    process.join(60)
    if process.exitcode is None:
        process.kill()
    assert process.exitcode in (0, 130, -(fault or 0)), f"exit code {process.exitcode}"
    steps = ss.read_run(folder / "run.jsonl").steps.tolist()
    assert steps == list(range(1, len(steps) + 1)), "a step is missing or repeated"
    if fault != signal.SIGKILL and progress.step > started.value:
        assert len(steps) == progress.step, f"{len(steps)} rows of {progress.step} recorded"
    return process.exitcode != 0


def rows(folder):
    return [{**row, "time": 0} for row in iter_rows(folder / "run.jsonl")]


def run_round(seed, landed):
    chance = random.Random(-seed)
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as cut:
        attempt(Path(whole), seed)
        for at_step in sorted(chance.sample(range(EPOCHS * BATCHES), 3)):
            fault = chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
            landed[fault.name] += attempt(Path(cut), seed, fault, at_step, chance.random() / 500)
        attempt(Path(cut), seed)
        assert rows(Path(cut)) == rows(Path(whole)), "the rows differ from an uninterrupted run's"


if __name__ == "__main__":
    rounds, first = (*map(int, sys.argv[1:]), 0)[:2]
    landed, failed = Counter(), 0
    for seed in range(first, first + rounds):
        try:
            run_round(seed, landed)
        except AssertionError as error:
            failed += 1
            print(f"seed {seed}: {error}")
    print(f"{rounds} rounds, {failed} failed; faults that landed: {dict(landed)}")
    sys.exit(bool(failed))
