import torch
from torch import nn

from public_api import check_api
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.torch import TrackerHook
from stepsignal.testing import AdapterContract


class TestPyTorch(AdapterContract, ReleasedSample, Resuming):
    sample = "pytorch"

    def train(self, tracker, job):
        model, criterion = nn.Linear(1, 1, bias=False), nn.MSELoss()
        nn.init.constant_(model.weight, job.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=job.lr, momentum=job.momentum)

        def loss_of(x):
            return criterion(model(torch.tensor([x])), torch.zeros(1))

        with TrackerHook(tracker, optimizer, model=model, criterion=criterion):
            for _ in tracker.epochs(job.epochs):
                for x in tracker.steps(job.batches, skip_done=True):
                    job.before_step()
                    optimizer.zero_grad()
                    loss_of(x).backward()
                    optimizer.step()
                if job.validation:
                    with tracker.run("eval"):
                        for x in tracker.steps(job.validation):
                            tracker.record(loss=loss_of(x))
                    model.eval()  # with gradients left on
                    mean = sum(map(loss_of, job.validation)) / len(job.validation)
                    model.train()
                    tracker.report({"eval/loss": mean})


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.torch")
