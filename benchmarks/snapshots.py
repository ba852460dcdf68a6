"""What the check for NaN adds to a large snapshot, and what a late resume loads."""

import tempfile
from functools import partial
from time import perf_counter

import torch

import stepsignal as ss
from harness import measure, print_ratio, spread
from stepsignal.adapters.torch import TorchControls


class TimedCheck(TorchControls):
    def find_non_finite(self):
        start = perf_counter()
        found = super().find_non_finite()
        self.seconds = perf_counter() - start
        return found


def save_and_check_seconds(controls):
    """Both are of one save, because the disk's speed varies more than the check takes."""
    with tempfile.TemporaryDirectory() as folder:
        snapshot = ss.Snapshot(f"{folder}/{{step}}", ss.Every(1))
        with ss.Tracker([snapshot], controls=controls) as tracker:
            start = perf_counter()
            tracker.record(loss=1.0)
            return perf_counter() - start - controls.seconds, controls.seconds


class Counted(torch.utils.data.Dataset):
    loaded = 0

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        self.loaded += 1
        return torch.ones(4)


def train(path, data, skip_done, total_steps):
    callbacks = [ss.Resume(path), ss.Snapshot(path, ss.At(9000))]
    controls = TorchControls(model=torch.nn.Linear(1, 1))
    data.loaded = 0
    with ss.Tracker(callbacks, controls=controls, total_steps=total_steps) as tracker:
        for _ in tracker.steps(torch.utils.data.DataLoader(data, shuffle=True), skip_done):
            tracker.record()


model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(100)))
controls = TimedCheck(model=model)
saves, checks = zip(*[save_and_check_seconds(controls) for _ in range(16)][1:])
print(f"  saving 100 million parameters: {spread(saves)} s; the check: {spread(checks, 3)} s")
print_ratio("the check for NaN / the rest of the save", checks, saves, at_most=0.15)

with tempfile.TemporaryDirectory() as folder:
    path, data = f"{folder}/last", {True: Counted(), "fast": Counted()}
    train(path, Counted(), False, 9000)
    times = measure({how: partial(train, path, data[how], how, None) for how in data})
for how, seconds in times.items():
    print(f"skip_done={how!r} at 9,000 of 10,000: loads {data[how].loaded}, in {spread(seconds)} s")
