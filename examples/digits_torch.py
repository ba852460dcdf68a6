"""A small PyTorch network on handwritten digits. The hook records the steps."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shared
import stepsignal as ss
from stepsignal.adapters.torch import TrackerHook

FOLDER = "runs/digits-torch"

torch.manual_seed(0)
train, validation = (
    TensorDataset(torch.from_numpy(images), torch.from_numpy(labels).long())
    for images, labels in shared.load_data()
)
loader = DataLoader(train, shared.BATCH_SIZE, shuffle=True)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


@torch.no_grad()
def accuracy():
    images, labels = validation.tensors
    return (model(images).argmax(dim=1) == labels).float().mean()


tracker = ss.Tracker(ss.defaults(FOLDER))
with TrackerHook(tracker, optimizer, model=model, criterion=criterion):
    for _ in tracker.epochs(shared.EPOCHS):
        for images, labels in tracker.steps(loader):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
        tracker.report({"eval/accuracy": accuracy()})

shared.summarize(FOLDER)
