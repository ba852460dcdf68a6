"""`compare` on 30 runs of 100,000 rows beside `pandas.read_json`, and on a tenth of that.

The command's time includes the start of its process. That of pandas does not.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas

import stepsignal as ss
from harness import measure, print_ratio

# A child's peak memory starts at its parent's, so the command tells its own.
COMMAND = """
import re, sys
from stepsignal.cli.main import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def make_sweep(folder, runs, rows, values):
    with ss.Tracker([ss.JsonLines(f"{folder}/0/run.jsonl")], config={"lr": 0.1}) as tracker:
        for step in range(1, rows + 1):
            tracker.record({f"value{index}": random.random() for index in range(values)})
            if step % 1000 == 0:
                tracker.report({"eval/loss": random.random()})
    for number in range(1, runs):
        shutil.copytree(f"{folder}/0", f"{folder}/{number}", copy_function=os.link)


def compare(folder, peaks):
    command = [sys.executable, "-c", COMMAND, "compare", folder, "--by", "value0", "--mode", "min"]
    peaks.append(int(subprocess.check_output(command).split()[-1]) / 1024)


def read_json(folder):
    for path in Path(folder).glob("*/run.jsonl"):
        pandas.read_json(path, lines=True)


SIZES = {"whole": (30, 100_000), "runs": (3, 100_000), "rows": (30, 10_000)}

for count in (1, 10):
    with tempfile.TemporaryDirectory() as folder:
        peaks = []
        for name, size in SIZES.items():
            make_sweep(f"{folder}/{name}", *size, count)
        cases = {name: partial(compare, f"{folder}/{name}", peaks) for name in SIZES}
        times = measure({**cases, "pandas": partial(read_json, f"{folder}/whole")}, repeats=3)
    print_ratio(f"{count}: compare / pandas", times["whole"], times["pandas"], at_most=0.75)
    for name in ("runs", "rows"):
        print_ratio(f"{count}: ten times the {name}", times["whole"], times[name], at_most=11)
    verdict = "met" if max(peaks) < 200 else "MISSED"
    print(f"{count}: {max(peaks):.0f} MB at peak; target under 200: {verdict}")
