"""Trains a trunk at a constant rate, branches three decays from its end, and ranks them."""

import math
import subprocess
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shared
import stepsignal as ss
from stepsignal.adapters.torch import TrackerHook

FOLDER, TRUNK_EPOCHS, DECAY_EPOCHS = "runs/decays", 8, 3

#: Each takes the share of the decay that is done, and gives the share of the rate that is left.
DECAYS = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "sqrt": lambda done: 1 - math.sqrt(done),
}

training, validation = (
    TensorDataset(torch.from_numpy(images), torch.from_numpy(labels).long())
    for images, labels in shared.load_data()
)


def train(name, epochs, start_from=None):
    def share_of_rate(step):
        """A branch counts its steps from the trunk's beginning, and so does its schedule."""
        done = (step / len(loader) - TRUNK_EPOCHS) / DECAY_EPOCHS
        return DECAYS[name](done) if done > 0 else 1

    torch.manual_seed(0)
    loader = DataLoader(training, shared.BATCH_SIZE, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_rate)

    callbacks = [
        *ss.defaults(f"{FOLDER}/{name}", start_from=start_from),
        ss.OptimizerSettings("lr"),
    ]
    tracker = ss.Tracker(callbacks, config={"decay": name})
    with TrackerHook(tracker, optimizer, model=model, criterion=criterion, scheduler=scheduler):
        for _ in tracker.epochs(epochs):
            for images, labels in tracker.steps(loader):
                optimizer.zero_grad()
                criterion(model(images), labels).backward()
                optimizer.step()
                scheduler.step()
            with torch.no_grad():
                images, labels = validation.tensors
                tracker.report({"eval/loss": nn.functional.cross_entropy(model(images), labels)})


train("none", TRUNK_EPOCHS)
for decay in DECAYS:
    train(decay, TRUNK_EPOCHS + DECAY_EPOCHS, start_from=f"{FOLDER}/none")

command = ["stepsignal", "compare", FOLDER, "--by", "eval/loss"]
print("\n$", *command, flush=True)
subprocess.run([sys.executable, "-m", *command], check=True)
