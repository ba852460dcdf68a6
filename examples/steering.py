"""Snapshots, a way back from setbacks, decay and early stopping. Interrupt it, and run it again."""

import torch
from torch import nn

import shared
import stepsignal as ss
from stepsignal.adapters.torch import TrackerHook

FOLDER = "runs/steering"

worse = ss.Stalled("eval/accuracy", mode="max")
callbacks = [
    *ss.defaults(FOLDER, best="eval/accuracy", mode="max"),
    ss.RestoreWeights(FOLDER + "/best", worse),
    ss.Decay("eps", 0.01, worse),
    ss.StopWhen(ss.Stalled("eval/accuracy", 3, mode="max")),
]

torch.manual_seed(0)
train, validation = ([torch.from_numpy(part) for part in data] for data in shared.load_data())
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adadelta(model.parameters())

tracker = ss.Tracker(callbacks)
with TrackerHook(tracker, optimizer, model=model, criterion=criterion):
    for _ in tracker.epochs(100):
        for images, labels in tracker.steps(shared.batches(*train)):
            optimizer.zero_grad()
            criterion(model(images), labels.long()).backward()
            optimizer.step()
        right = model(validation[0]).argmax(dim=1) == validation[1]
        tracker.report({"eval/accuracy": right.float().mean()})

print(f"{tracker.stop_reason}; the best accuracy was {worse.best:.1%}")
