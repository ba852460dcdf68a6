"""What a late resume loads."""

import tempfile
from functools import partial

import torch

import stepsignal as ss
from harness import measure, spread
from stepsignal.adapters.torch import TorchControls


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


with tempfile.TemporaryDirectory() as folder:
    path, data = f"{folder}/last", {True: Counted(), "fast": Counted()}
    train(path, Counted(), False, 9000)
    times = measure({how: partial(train, path, data[how], how, None) for how in data})
for how, seconds in times.items():
    print(f"skip_done={how!r} at 9,000 of 10,000: loads {data[how].loaded}, in {spread(seconds)} s")
