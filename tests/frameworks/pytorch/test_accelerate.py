"""Accelerate's prepared objects, against the same loop without a tracker."""

import contextlib

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import GradientState
from torch import nn
from torch.utils.data import DataLoader

import stepsignal as ss
from stepsignal.adapters.torch import TorchControls, TrackerHook


class Prepared:
    """Eight batches an epoch, in groups of two, at a rate that falls with each step."""

    def __init__(self, seed=0, scaler=None):
        GradientState._reset_state()  # an earlier loop that stopped has left its loader there
        torch.manual_seed(seed)
        data = DataLoaderConfiguration(use_seedable_sampler=True)
        self.accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=2, dataloader_config=data
        )
        self.accelerator.scaler = scaler  # it makes one by itself only on an accelerator
        model, self.criterion = nn.Linear(1, 1, bias=False), nn.MSELoss()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        loader = DataLoader(torch.linspace(0.1, 1, 16)[:, None], 2, shuffle=True)
        prepared = self.accelerator.prepare(model, optimizer, scheduler, loader)
        self.parts = dict(zip(("model", "optimizer", "scheduler", "loader"), prepared))
        vars(self).update(self.parts)
        self.losses, self.rates = [], []

    def train_on(self, x):
        with self.accelerator.accumulate(self.model):
            loss = self.criterion(self.model(x), torch.zeros_like(x))
            self.losses.append(loss.item())
            self.rates.append(self.optimizer.param_groups[0]["lr"])
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    def train(self, *callbacks, fail_at=None):
        history = ss.History()
        tracker = ss.Tracker([history, *callbacks], controls=TorchControls(**self.parts))
        hook = TrackerHook(tracker, self.optimizer, criterion=self.criterion)
        with contextlib.suppress(InterruptedError), hook:
            for _ in tracker.epochs(3):
                for x in tracker.steps(self.loader):
                    if tracker.step == fail_at:
                        raise InterruptedError
                    self.train_on(x)
        return history.window()["loss"].tolist()


def test_each_update_is_a_step_with_the_mean_of_its_losses():
    plain = Prepared()
    for _ in range(3):
        for x in plain.loader:
            plain.train_on(x)
    means = [(first + second) / 2 for first, second in zip(plain.losses[::2], plain.losses[1::2])]
    assert Prepared().train() == pytest.approx(means)


def test_a_decay_holds_under_the_prepared_scheduler():
    run = Prepared()
    run.train(ss.Decay("lr", 0.5, ss.At(3)))
    expected = [0.1 / (1 + step) * (0.5 if step >= 3 else 1) for step in range(12)]
    assert run.rates[1::2] == pytest.approx(expected)


def test_an_update_that_its_scaler_skips_is_a_step():
    run, history = Prepared(scaler=torch.amp.GradScaler("cpu", 4.0)), ss.History()
    with TrackerHook(ss.Tracker([history]), run.optimizer, criterion=run.criterion):
        for x in (1, 1, 1, torch.inf, 1, 1):
            run.train_on(torch.tensor([x], dtype=torch.float32))
    assert history.window()["loss"].tolist() == [run.losses[0], torch.inf, run.losses[4]]


@pytest.mark.parametrize(("trigger", "step"), [(ss.At(2), 2), (ss.At(6), 6), ((1, "epoch"), 8)])
def test_a_resume_has_the_same_order_though_the_process_has_another_seed(trigger, step, tmp_path):
    expected = Prepared().train()
    for seed, fail_at in ((0, step + 1), (1, None)):
        callbacks = ss.Resume(tmp_path / "s"), ss.Snapshot(tmp_path / "s", trigger)
        losses = Prepared(seed).train(*callbacks, fail_at=fail_at)
    assert losses == expected[step:]
