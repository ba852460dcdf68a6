"""The time and the peak memory of each command, on 500,000 and on 5,000,000 rows."""

import os
import subprocess
import sys
import tempfile
from time import perf_counter

import stepsignal as ss

SIZES = (500_000, 5_000_000)


def run(*arguments):
    start = perf_counter()
    command = [sys.executable, "-m", "stepsignal", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return perf_counter() - start, usage.ru_maxrss / 1024


with tempfile.TemporaryDirectory() as folder:
    for size in SIZES:
        with ss.Tracker([ss.JsonLines(f"{folder}/{size}")]) as tracker:
            for step in range(1, size + 1):
                tracker.record(loss=1 / step, lr=0.1)
    writing = ["export", "-o", f"{folder}/run.csv"], ["plot", "-o", f"{folder}/run.html"]
    for command, *options in (["summary"], *writing, ["watch"]):
        (short, _), (long, megabytes) = (run(command, f"{folder}/{n}", *options) for n in SIZES)
        print(
            f"{command}: {long:.0f} s, {long / short:.1f} times as long for 10 times the rows; "
            f"{megabytes:.0f} MB; target under 200: {'met' if megabytes < 200 else 'MISSED'}"
        )
