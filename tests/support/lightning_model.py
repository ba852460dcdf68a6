"""A Lightning module of one weight, for the jobs of the adapter contract."""

import importlib
import itertools
import os

import torch

from torch_optimizers import LooksAhead

#: LIGHTNING_PACKAGE=pytorch_lightning runs the same tests on that package.
pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))


class Scale(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.weight = job, torch.nn.Parameter(torch.tensor(job.weight))

    def training_step(self, x):
        self.job.before_step()
        return (self.weight * x).square().mean()

    def validation_step(self, x):
        loss = (self.weight * x).square().mean()
        self.log("val_loss", loss, sync_dist=True)
        return loss

    def test_step(self, x):
        self.log("test_loss", (self.weight * x).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.job.lr, self.job.momentum)


def loader(batches, workers=0):
    return torch.utils.data.DataLoader(torch.tensor(batches), num_workers=workers)


def trainer_for(job, *callbacks, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    quiet.update(default_root_dir=job.folder, max_epochs=job.epochs, accelerator="cpu")
    quiet["limit_val_batches"] = None if job.validation else 0
    return pl.Trainer(callbacks=list(callbacks), **{**quiet, **options})


class Accumulating(Scale):
    def training_step(self, x, index):
        self.job.before_micro_batch()
        if index % 2:
            self.job.before_step()
        return (self.weight * x).square().mean()


class TwoOptimizers(Scale):
    def __init__(self, job):
        super().__init__(job)
        self.second = torch.nn.Parameter(torch.tensor(job.weight))
        self.automatic_optimization = False

    def training_step(self, x):
        self.job.before_step()
        losses = [(weight * x).square().mean() for weight in self.parameters()]
        for optimizer, loss in zip(self.optimizers(), losses):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        return sum(losses) / 2

    def configure_optimizers(self):
        return [torch.optim.SGD([one], self.job.lr, self.job.momentum) for one in self.parameters()]


class Scheduled(Scale):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, len(self.job.batches), 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TwoPasses(Scale):
    def on_train_batch_start(self, batch, index):
        self.job.before_step()

    def training_step(self, x):
        self.log("weight", self.weight)
        return (self.weight * x).square().mean()

    def configure_optimizers(self):
        return LooksAhead(self.parameters(), self.job.lr, self.job.momentum)


class Swap(pl.Callback):
    """Validates a running average of the weight, as callbacks for an EMA do."""

    def __init__(self, begin="on_validation_start", end="on_validation_end"):
        self.average = torch.tensor(1.0)
        vars(self).update({begin: self.swap, end: self.swap})

    def on_train_batch_end(self, trainer, module, *details):
        self.average = (self.average + module.weight.detach()) / 2

    def swap(self, trainer, module):
        held = module.weight.detach().clone()
        module.weight.data.copy_(self.average)
        self.average = held

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


def build(job, adapter):
    """The trainer, the module and the training data of the job's recipe."""
    kind, data, others, options = Scale, loader(job.batches, job.workers), [], {}
    if job.recipe == "accumulation":
        kind, data = Accumulating, loader(job.micro_batches)
        options["accumulate_grad_batches"] = 2
    elif job.recipe == "skipped update":
        scaler = torch.amp.GradScaler("cpu", 4.0)
        options["plugins"] = [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    elif job.recipe == "two optimizers":
        kind = TwoOptimizers
    elif job.recipe == "swapped weights":
        others = [Swap()]
    elif job.recipe == "own schedule":
        kind, others = Scheduled, [pl.callbacks.ModelCheckpoint(job.folder, every_n_train_steps=2)]
        options["enable_checkpointing"] = True
    elif job.recipe == "endless data":
        data = itertools.cycle(torch.tensor(job.stream)[:, None])
        options["limit_train_batches"] = len(job.batches)
    elif job.recipe == "two passes":
        kind = TwoPasses
    callbacks = [adapter, *others] if job.adapter_first else [*others, adapter]
    return trainer_for(job, *callbacks, **options), kind(job), data
