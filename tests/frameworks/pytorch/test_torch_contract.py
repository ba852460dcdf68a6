import torch
from torch import nn

from public_api import check_api
from released import ReleasedSample
from resuming import Resuming
from stepsignal.adapters.torch import TorchControls, TrackerHook
from stepsignal.testing import RECIPES, AdapterContract
from torch_optimizers import LooksAhead


class Stream:
    """It goes on from epoch to epoch, and keeps its position as torchdata's loaders do."""

    def __init__(self, job):
        self.job, self.position = job, 0

    def __iter__(self):
        for _ in range(self.position % 3, 3):
            self.position += 1
            yield self.job.batch_of(self.position)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Loop:
    def __init__(self, job):
        self.job, self.criterion = job, nn.MSELoss()
        count = 2 if job.recipe == "two optimizers" else 1
        self.layers = [nn.Linear(1, 1, bias=False) for _ in range(count)]
        self.model = self.layers[0] if count == 1 else nn.ModuleList(self.layers)
        kind = LooksAhead if job.recipe == "two passes" else torch.optim.SGD
        self.optimizers = [kind(one.parameters(), job.lr, job.momentum) for one in self.layers]
        for layer in self.layers:
            nn.init.constant_(layer.weight, job.weight)
        self.scaler = torch.amp.GradScaler("cpu", 4.0) if job.recipe == "skipped update" else None
        self.data, self.others = job.batches, {}
        if job.workers:
            self.data = torch.utils.data.DataLoader(job.batches, None, num_workers=job.workers)
        elif job.recipe == "accumulation":
            self.data = job.micro_batches
        elif job.recipe == "endless data":
            self.data = self.others["stream"] = Stream(job)
        elif job.recipe == "two optimizers":
            self.others["second"] = self.optimizers[0]
        elif job.recipe == "own schedule":
            self.others["scheduler"] = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 3, 0.5)

    def loss_of(self, x, layer=0):
        return self.criterion(self.layers[layer](torch.tensor([x])), torch.zeros(1))

    def train_on(self, x, is_first_half):
        optimizer, recipe = self.optimizers[-1], self.job.recipe
        self.job.before_micro_batch()
        if recipe == "accumulation" and is_first_half:
            optimizer.zero_grad()
            (self.loss_of(x) / 2).backward()
            return
        self.job.before_step()
        if recipe == "accumulation":
            (self.loss_of(x) / 2).backward()
            optimizer.step()
        elif recipe == "skipped update":
            optimizer.zero_grad()
            self.scaler.scale(self.loss_of(x)).backward()
            self.scaler.step(optimizer)
            self.scaler.update()
        elif recipe == "two passes":
            optimizer.step(lambda: (optimizer.zero_grad(), self.loss_of(x).backward()))
        else:
            for layer, optimizer in enumerate(self.optimizers):
                optimizer.zero_grad()
                self.loss_of(x, layer).backward()
                optimizer.step()
        if recipe == "own schedule":
            self.others["scheduler"].step()

    def validate(self, tracker):
        weight, xs = self.layers[0].weight, self.job.validation
        trained = weight.data
        if self.job.recipe == "swapped weights":
            weight.data = (trained + 1) / 2
        with tracker.run("eval"):
            for x in tracker.steps(xs):
                tracker.record(loss=self.loss_of(x))
        self.model.eval()  # with gradients left on
        mean = sum(map(self.loss_of, xs)) / len(xs)
        self.model.train()
        tracker.report({"eval/loss": mean})
        weight.data = trained


class TestPyTorch(AdapterContract, ReleasedSample, Resuming):
    sample, recipes = "pytorch", RECIPES
    monitors = ("OptimizerSettings", "GradientNorms")
    has_loader_workers = True

    def train(self, tracker, job):
        loop = Loop(job)
        parts = {"model": loop.model, "scaler": loop.scaler}
        if "scheduler" in loop.others:
            parts.update(loop.others)
        elif loop.others:
            parts["controls"] = TorchControls(optimizer=loop.optimizers[-1], **parts, **loop.others)
        with TrackerHook(tracker, loop.optimizers[-1], criterion=loop.criterion, **parts):
            for _ in tracker.epochs(job.epochs):
                for x in tracker.steps(loop.data):
                    loop.train_on(x, is_first_half=tracker.batch % 2 == 0)
                if job.validation:
                    loop.validate(tracker)
        return loop

    def evaluate_after(self, tracker, loop, batches, phase):
        with tracker.run(phase):
            tracker.report({"eval/loss": sum(map(loop.loss_of, batches)) / len(batches)})


def test_the_public_signatures_stand():
    check_api("stepsignal.adapters.torch")
