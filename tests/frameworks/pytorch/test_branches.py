"""Branches of a plain loop, beside closed forms and uninterrupted runs."""

import math
from contextlib import suppress

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import stepsignal as ss
from frozen_bases import CrashAt, quick_searches, weights_of  # noqa: F401
from helpers import contents
from stepsignal.adapters.torch import Stepped, TrackerHook

pytestmark = pytest.mark.usefixtures("quick_searches")


def cosine(optimizer):
    return schedulers.CosineAnnealingLR(optimizer, 12)


def inverse(optimizer):
    return schedulers.LambdaLR(optimizer, lambda count: 1 / (count + 1))


def plateau(optimizer):
    return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr, 0.5)


def train(folder, schedule=None, make=sgd, every="step", epochs=3, crash=None, **options):
    """Train in shuffled epochs of three steps. Return this start's rates, and the hook's parts."""
    torch.manual_seed("start_from" in options)
    model, rates = torch.nn.Linear(2, 1), []
    optimizer = make(model)
    scheduler = schedule and schedule(optimizer)
    loader = torch.utils.data.DataLoader(torch.arange(12.0).view(6, 2) / 9, 2, shuffle=True)
    tracker = ss.Tracker(
        [
            *ss.defaults(folder, snapshot=ss.Every(1, at_start=True), keep=9, **options),
            CrashAt(crash),
        ]
    )

    def advance(moment):
        if scheduler and every == moment:
            scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))

    hook = TrackerHook(tracker, optimizer, model=model, scheduler=scheduler)
    with suppress(InterruptedError), hook:
        for _ in tracker.epochs(epochs):
            for x in tracker.steps(loader):
                optimizer.zero_grad()
                loss = model(x + torch.randn(2)).square().mean()
                loss.backward()
                hook.add(loss=loss)
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                advance("step")
            advance("epoch")
    return rates, model, optimizer


def branch(folder, *arguments, at=4, **options):
    return train(
        folder / "branch", *arguments, start_from=folder / f"parent/snapshots/{at}", **options
    )


def test_a_branch_of_the_same_script_equals_its_parent_also_if_it_is_cut_off(tmp_path):
    parent = train(tmp_path / "parent", cosine)[1]
    before = contents(tmp_path / "parent")
    for step in (5, 7, None):
        model = branch(tmp_path, cosine, crash=step)[1]
    assert weights_of(model) == weights_of(parent)
    assert contents(tmp_path / "parent") == before


STEPS = range(4, 9)
CURVES = {
    "another class": (cosine, inverse, [0.1 / (step + 1) for step in STEPS]),
    "another function": (
        inverse,
        lambda optimizer: schedulers.LambdaLR(optimizer, lambda count: 0.5**count),
        [0.1 * 0.5**step for step in STEPS],
    ),
    "a longer curve": (
        lambda optimizer: schedulers.OneCycleLR(optimizer, 1.0, 10),
        cosine,
        [0.05 * (1 + math.cos(math.pi * step / 12)) for step in STEPS],
    ),
    "no scheduler": (lambda optimizer: schedulers.OneCycleLR(optimizer, 1.0, 10), None, [0.1] * 5),
    "a first scheduler": (
        None,
        lambda optimizer: Stepped(inverse(optimizer), "step"),
        [0.1 / (step + 1) for step in STEPS],
    ),
    "new patience": (plateau, plateau, [0.1, 0.1, 0.1, 0.05, 0.05]),
    "a first plateau": (cosine, plateau, [0.1, 0.1, 0.1, 0.05, 0.05]),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_branch_has_the_scripts_curve_at_that_step(name, tmp_path):
    parents, own, expected = CURVES[name]
    train(tmp_path / "parent", parents, epochs=2)
    assert branch(tmp_path, own, crash=7)[0] == pytest.approx(expected[:3])
    rates, _, optimizer = branch(tmp_path, own)
    assert rates == pytest.approx(expected[2:])
    assert optimizer.param_groups[0]["momentum"] == 0.5


@pytest.mark.parametrize("parents", [None, plateau])
def test_a_schedule_whose_interval_nothing_tells_is_refused_until_the_script_does(
    parents, tmp_path
):
    train(tmp_path / "parent", parents, epochs=2)
    with pytest.raises(ValueError, match=r"curve of 'scheduler'.*Stepped\(scheduler"):
        branch(tmp_path, inverse, every="epoch")
    rates = branch(tmp_path, lambda one: Stepped(inverse(one), "epoch"), every="epoch")[0]
    assert rates == pytest.approx([0.1 / 2] * 2 + [0.1 / 3] * 3)


def test_stepped_checks_its_arguments():
    with pytest.raises(ValueError, match="got 'batch'"):
        Stepped(cosine(sgd(torch.nn.Linear(1, 1))), "batch")
    with pytest.raises(TypeError, match="got None"):
        Stepped(None, "step")


def test_a_branch_with_other_groups_gives_each_weight_its_own_moments(tmp_path):
    def both(model):
        return torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3}])

    train(tmp_path / "parent", inverse, lambda model: torch.optim.Adam([model.bias]), epochs=2)
    _, model, optimizer = branch(tmp_path, inverse, both)
    assert [optimizer.state[weight]["step"] for weight in model.parameters()] == [5, 9]
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.0001, 0.03])


def test_a_branch_with_another_kind_of_optimizer_starts_its_state_afresh(tmp_path):
    train(tmp_path / "parent", epochs=2)
    rates, model, optimizer = branch(tmp_path, make=lambda one: torch.optim.Adam(one.parameters()))
    assert (rates, optimizer.state[model.bias]["step"]) == ([0.001] * 5, 5)


class Counting(torch.optim.Optimizer):
    """Keeps running state among its settings, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, model, rho=1):
        super().__init__(model.parameters(), {"lr": 0.1, "rho": rho, "updates": 0})

    def step(self):
        self.param_groups[0]["updates"] += 1


class Linear:
    """A scheduler with none of PyTorch's base classes."""

    def __init__(self, optimizer):
        self.optimizer, self.base, self.count = optimizer, optimizer.param_groups[0]["lr"], 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.base * self.count

    def state_dict(self):
        return {"base": self.base, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_branch_inherits_running_state_that_lies_among_the_settings(tmp_path):
    train(tmp_path / "parent", make=Counting, epochs=2)
    group = branch(tmp_path, make=lambda model: Counting(model, rho=2))[2].param_groups[0]
    assert (group["rho"], group["updates"]) == (2, 9)


def test_a_scheduler_of_another_library_keeps_its_count_and_has_the_scripts_rate(tmp_path):
    train(tmp_path / "parent", Linear, epochs=2)
    rates = branch(tmp_path, Linear, lambda model: sgd(model, 0.01))[0]
    assert rates[1:] == pytest.approx([0.05, 0.06, 0.07, 0.08])
