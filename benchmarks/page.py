"""The page of 30 runs of 100,000 rows and 10 names: its size, and its time beside `compare`.

If Chromium is installed, this also measures how soon a browser has drawn it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from time import perf_counter

import numpy as np
from playwright.sync_api import sync_playwright

import stepsignal as ss
from harness import measure, print_ratio, spread

RUNS, ROWS = 30, 100_000
NAMES = ["loss", *(f"{group}/{number}" for group in ("grad", "weight", "act") for number in "123")]


def make_run(folder, seed):
    curves = np.random.RandomState(seed).lognormal(0, 0.2, (ROWS, len(NAMES)))
    curves *= 0.1 + np.exp(-np.arange(ROWS) / (5000 + 1000 * seed))[:, None]
    with ss.Tracker([ss.JsonLines(f"{folder}/{seed}/run.jsonl")], config={"seed": seed}) as tracker:
        for values in curves.tolist():
            tracker.record(dict(zip(NAMES, values)))


def command(*arguments):
    subprocess.check_output([sys.executable, "-m", "stepsignal", *arguments])


def time_in_browser(browser, path):
    """Return the seconds until the first curve is drawn, and until all are."""
    page = browser.new_page(offline=True)
    start = perf_counter()
    page.goto(f"file://{path}", wait_until="commit")
    page.wait_for_selector(".chart path.js-line")
    first = perf_counter() - start
    page.wait_for_selector("body[aria-busy=false]")
    last = perf_counter() - start
    page.close()
    return first, last


with tempfile.TemporaryDirectory() as folder:
    for seed in range(RUNS):
        make_run(folder, seed)
    path = f"{folder}/runs.html"
    cases = {
        "compare": partial(command, "compare", folder, "--by", "loss"),
        "page": partial(command, "plot", folder, "-o", path),
    }
    times = measure(cases, repeats=5)
    print(f"compare takes {spread(times['compare'])} s")
    print_ratio("page / compare", times["page"], times["compare"], at_most=1.5)
    print(f"the page has {os.path.getsize(path) / 1e6:.1f} MB")
    if shutil.which("chromium"):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            first, last = zip(*(time_in_browser(browser, path) for _ in range(5)))
        print(f"Chromium shows the first curve after {spread(first)} s, all after {spread(last)} s")
