"""A rate that is a tensor on the device stays that tensor, since a captured graph reads it."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import stepsignal as ss
from fake_torch_device import DEVICE
from stepsignal.adapters.torch import TrackerHook

SCHEDULES = {
    "none": lambda optimizer: None,
    "lambda": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 10),
    "sequence": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer), schedulers.ExponentialLR(optimizer, 0.5)], [5]
    ),
    "plateau": lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
}


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


def train(folder, schedule, steps, as_setting, rate):
    """Decay at step 2 and roll back at step 5. Return the rate of each step so far."""
    model, rate, beta = torch.nn.Linear(1, 1).to(DEVICE), as_setting(rate), as_setting(0.5)
    optimizer = Idle(model.parameters(), {"lr": rate, "betas": (beta, 0.75)})
    scheduler = SCHEDULES[schedule](optimizer)
    callbacks = [
        *ss.defaults(folder, accept_changes=["lr"]),
        ss.Decay("lr", 0.5, ss.At(2)),
        ss.Rollback(folder / "snapshots/{step}", ss.Spike()),
    ]
    tracker = ss.Tracker(callbacks, total_steps=steps, flush_every=1)
    with TrackerHook(tracker, optimizer, model=model, scheduler=scheduler):
        for _ in tracker.steps():
            if torch.is_tensor(rate):
                check_tensors(optimizer, scheduler, rate, beta)
            loss = math.nan if tracker.step == 4 else 1.0
            tracker.add(loss=loss, rate=optimizer.param_groups[0]["lr"])
            optimizer.step()
            if scheduler:
                scheduler.step(*[1.0] * (schedule == "plateau"))
    assert ("rollback/to_step" in tracker.latest) == (steps > 4)
    return ss.read_run(folder / "run.jsonl")["rate"].tolist()


def check_tensors(optimizer, scheduler, rate, beta):
    derived = []
    for group in optimizer.param_groups:
        assert group["lr"] is rate
        assert group["betas"][0] is beta
        derived.append(group.get("initial_lr", rate))
    for part in getattr(scheduler, "_schedulers", [scheduler] if scheduler else []):
        derived += [*getattr(part, "base_lrs", ()), *part.get_last_lr()]
    assert {one.device for one in derived} == {DEVICE}


@pytest.mark.parametrize(
    ("schedule", "later_rate"),
    [("none", 1.0), ("lambda", 0.25), ("cosine", 1.0), ("sequence", 0.25), ("plateau", 1.0)],
)
def test_it_outlasts_a_decay_a_resume_with_any_rate_and_a_rollback(schedule, later_rate, tmp_path):
    def rates(folder, as_setting):
        train(folder, schedule, 3, as_setting, 0.25)
        return train(folder, schedule, 8, as_setting, later_rate)

    on_device = rates(tmp_path / "tensor", lambda value: torch.tensor(value).to(DEVICE))
    assert on_device == pytest.approx(rates(tmp_path / "float", float), rel=1e-5)
