"""What a run at a URL costs, on an S3 server on loopback. It needs rclone.

It measures the loop's wait for a snapshot of 400 MB against a local one, how much the upload slows
the steps that run meanwhile, and the bytes that are uploaded and downloaded.
"""

import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch

import stepsignal as ss
from harness import measure, print_ratio, spread
from saving_run import Run
from stepsignal.adapters.torch import TorchControls
from stepsignal.storage.remote import store

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from s3_server import S3Server

if not S3Server.is_installed():
    print("The benchmark is not run: it needs rclone.")
    sys.exit()

moved = Counter()


def count_bytes(write=store.write, download=store.download):
    def counted_write(url, content):
        moved["rows"] += len(content) * ("/run." in url)
        write(url, content)

    def counted_download(url, file):
        is_found = download(url, file)
        moved["down"] += is_found and os.path.getsize(file)
        return is_found

    store.write, store.download = counted_write, counted_download


def compare_waits(local, remote):
    times = measure({"local": local.wait_of_one_save, "S3": remote.wait_of_one_save}, 9)
    for name, seconds in times.items():
        print(f"  {name:<6} {spread([one * 1e3 for one in seconds], 1)} ms")
    print_ratio("the loop's wait at a URL / in a folder", times["S3"], times["local"], at_most=1.1)


def compare_steps(run):
    """The steps sleep for 10 ms, as if they waited for a device."""

    def seconds_a_step(is_over):
        start, steps = time.perf_counter(), 0
        while not is_over(steps):
            time.sleep(0.01)
            run.step()
            steps += 1
        return (time.perf_counter() - start) / steps

    during, without = [], []
    for _ in range(5):
        run.begin_save()
        during.append(seconds_a_step(lambda steps: run.is_whole))
        without.append(seconds_a_step(lambda steps: steps == 100))
    print_ratio("steps during a write and its upload / others", during, without, at_most=1.1)


def upload_rows(url, steps):
    """Return the bytes uploaded for the run file, if a snapshot comes every 1,000 steps."""
    moved.clear()
    controls = ss.Controls(save=lambda path: Path(path).touch(), load=print)
    saving = ss.Snapshot(f"{url}/{{step}}", ss.Every(1000), keep=2, background=False)
    with ss.Tracker([ss.JsonLines(f"{url}/run.jsonl"), saving], controls=controls) as tracker:
        for step in tracker.steps(range(steps)):
            tracker.record(loss=1 / (step + 1))
    size = sum(map(len, store.read_many(sorted(parts_at(f"{url}/run.jsonl.parts")))))
    print(f"  {steps:,} rows: {moved['rows']:,} bytes, {moved['rows'] / size:.3f} of the file")
    return moved["rows"]


def parts_at(folder):
    return (f"{folder}/{name}" for name in store.list_folder(folder)[1] if name.endswith(".part"))


with tempfile.TemporaryDirectory() as folder, S3Server(f"{folder}/s3") as server:
    bucket = server.bucket("bench")
    model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(100)))
    controls = TorchControls(model=model)
    count_bytes()
    with ExitStack() as runs:
        local, remote = Run(f"{folder}/local", controls), Run(f"{bucket}/run", controls)
        for each in (local, remote):
            runs.enter_context(each.tracker)
            each.step()
        compare_waits(local, remote)
        compare_steps(remote)
    moved.clear()
    with Run(f"{bucket}/run", controls).tracker:
        size = sum(weight.nbytes for weight in model.parameters())
        print(f"a resume downloads {moved['down'] / size:.3f} snapshots, of the 2 that are kept")
    usual, longer = (upload_rows(f"{bucket}/{steps}", steps) for steps in (20_000, 200_000))
    print_ratio("bytes uploaded for ten times the rows", [longer] * 2, [usual] * 2, at_most=11)
