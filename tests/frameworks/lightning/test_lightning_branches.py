"""Branches under Lightning, beside its own uninterrupted runs."""

from contextlib import suppress

import pytest
import torch

import stepsignal as ss
from frozen_bases import CrashAt
from helpers import contents
from lightning_model import Scale, loader, pl, trainer_for
from stepsignal.adapters.lightning import TrackerCallback
from stepsignal.testing import Job


class Scheduled(Scale):
    """Its score only gets worse. ``config`` tells Lightning when to step a scheduler, if any."""

    def __init__(self, job, config=None):
        super().__init__(job)
        self.config, self.rates = config, []

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def validation_step(self, x):
        self.log("val_loss", float(self.global_step))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.config is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": scheduler, **self.config}]


def fit(folder, config=None, others=(), crash=None, start_from=None, **options):
    job = Job(folder, 4, validation=(1.0,))
    callbacks = ss.defaults(
        folder, snapshot=ss.Every(1) | ss.AtEnd(), keep=20, start_from=start_from
    )
    module, tracker = Scheduled(job, config), ss.Tracker([*callbacks, CrashAt(crash)])
    with suppress(InterruptedError):
        trainer = trainer_for(job, TrackerCallback(tracker), *others, **options)
        trainer.fit(module, loader(job.batches), loader(job.validation))
    return module


@pytest.mark.parametrize(
    ("parents", "own", "batches_per_step"),
    [
        (None, {"interval": "epoch"}, 1),
        ({"interval": "epoch"}, {"interval": "step"}, 1),
        ({"interval": "step"}, {"interval": "epoch", "frequency": 2}, 1),
        (None, {"interval": "step", "frequency": 3}, 2),
    ],
)
def test_a_branch_has_the_rates_that_its_script_has_from_the_start(
    parents, own, batches_per_step, tmp_path
):
    options = {"accumulate_grad_batches": batches_per_step}
    fit(tmp_path / "parent", parents, crash=7, **options)
    expected = fit(tmp_path / "whole", own, **options).rates
    for step in (5, 6):
        snapshot = tmp_path / f"parent/snapshots/{step}"
        branch = fit(tmp_path / str(step), own, start_from=snapshot, **options)
        assert branch.rates == expected[step:]


def test_a_branch_of_a_stopped_run_has_new_patience_and_checkpoints_of_its_own(tmp_path):
    def run(name, patience, **options):
        saving = pl.callbacks.ModelCheckpoint(tmp_path / name / "own", "{step}", monitor="val_loss")
        stopping = pl.callbacks.EarlyStopping("val_loss", patience=patience)
        options.update(others=[saving, stopping], enable_checkpointing=True)
        return fit(tmp_path / name, **options), saving, stopping

    assert run("parent", 1)[0].global_step == 6
    before = contents(tmp_path / "parent")
    options = {"start_from": tmp_path / "parent/snapshots/{step}", "max_epochs": 9}
    assert run("branch", 2, crash=8, **options)[1].best_model_path == ""
    module, saving, stopping = run("branch", 2, **options)
    assert (module.global_step, stopping.best_score) == (15, 9)
    assert saving.best_model_path == str(tmp_path / "branch/own/step=9.ckpt")
    assert contents(tmp_path / "parent") == before


def test_a_branch_must_begin_before_its_stochastic_averaging(tmp_path):
    def run(name, **options):
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, 3)
        return fit(tmp_path / name, others=[averaging], **options)

    parent = run("parent")
    with pytest.raises(ValueError, match="takes over the rate in epoch 2.*earlier snapshot"):
        run("branch", start_from=tmp_path / "parent/snapshots/7")
    assert run("branch", start_from=tmp_path / "parent/snapshots/5").weight == parent.weight
