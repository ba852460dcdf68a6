"""Lightning's callbacks that change the model or its optimizer, beside uninterrupted runs."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import stepsignal as ss
from frozen_bases import CrashAt, weights_of
from lightning_model import pl, trainer_for
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.testing import Job


class Tuned(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        self.head = nn.Linear(2, 1)

    def training_step(self, x):
        return self.head(self.backbone(x)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class UnfreezesItself(Tuned):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.optimizers().add_param_group({"params": self.backbone[2].parameters()})


def fit(module, folder, others, crash=None, **options):
    """Train for three epochs of three steps, and return the weights."""
    callbacks = [*ss.defaults(folder, snapshot=ss.Every(1), **options), CrashAt(crash)]
    trainer = trainer_for(Job(folder, 3), TrackerCallback(ss.Tracker(callbacks)), *others)
    with suppress(InterruptedError):
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(12, 2), 4))
    return weights_of(module)


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
@pytest.mark.parametrize("kind", [Tuned, UnfreezesItself])
def test_fine_tuning_resumes_within_any_epoch(kind, tmp_path):
    def run(name, crash=None):
        tuning = pl.callbacks.BackboneFinetuning(1, train_bn=False)
        return fit(kind(), tmp_path / name, [tuning] if kind is Tuned else [], crash)

    for step in (4, 5, 8):
        run("cut", step)
    assert run("cut") == run("whole")


@pytest.mark.parametrize("name", ["WeightAveraging", "StochasticWeightAveraging"])
def test_an_average_of_a_compiled_part_resumes_in_the_plain_model(name, tmp_path):
    if not hasattr(pl.callbacks, name):
        pytest.skip(f"this Lightning has no {name}")

    def run(folder, crash=None):
        module = Tuned()
        del module.backbone[1]
        if crash:
            module.head = torch.compile(module.head, backend="eager")
            module.head.forward = module.head._orig_mod.forward  # compiling would take long
        arguments = () if name == "WeightAveraging" else (0.01, 1)
        return fit(module, tmp_path / folder, [getattr(pl.callbacks, name)(*arguments)], crash)

    run("cut", 5)
    assert run("cut") == run("whole")


def test_a_pruned_model_resumes_once_before_load_has_given_it_masks(tmp_path):
    def run(name, crash=None, has_remedy=True):
        module = Tuned()
        pruning = pl.callbacks.ModelPruning(
            "l1_unstructured",
            [(module.backbone[0], "weight"), (module.head, "weight")],
            amount=1,
            use_lottery_ticket_hypothesis=False,
        )

        def add_masks(found):
            for layer in (module.backbone[0], module.head) if found.epoch else ():
                prune.identity(layer, "weight")

        remedy = add_masks if has_remedy else None
        return fit(module, tmp_path / name, [pruning], crash, before_load=remedy)

    run("cut", 5)
    with pytest.raises(RuntimeError, match="(?s)head.weight_mask.*before_load"):
        run("cut", has_remedy=False)
    assert run("cut") == run("whole")
