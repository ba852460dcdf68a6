"""Ways to write sharpness-aware minimization. In each, the update itself is plain SGD's.

The loss is (w * x) ** 2, and a rate of 1/4 halves the weight at each step.
"""

import torch
from torch import nn

import stepsignal as ss
from stepsignal.adapters.torch import TrackerHook


def in_place(weight, amount):
    with torch.no_grad():
        weight.add_(amount)


def through_data(weight, amount):
    weight.data += amount


def by_replacing(weight, amount):
    weight.data = weight.data + amount


class Wrapping(torch.optim.Optimizer):
    """It shares its groups with a base optimizer, and has a method for each half of a step."""

    def __init__(self, weights, move):
        super().__init__(weights, {})
        self.base = torch.optim.SGD(self.param_groups, 0.25, foreach=False)
        self.param_groups, self.move = self.base.param_groups, move
        (self.weight,) = weights

    def ascend(self):
        self.gradient = self.weight.grad
        self.move(self.weight, 0.3)
        self.zero_grad()

    def descend(self):
        self.move(self.weight, -0.3)
        self.weight.grad = self.gradient
        self.base.step()

    def step(self, closure=None):
        if closure is not None:
            if self.weight.grad is None:
                closure()
            self.ascend()
            closure()
        self.descend()


def closure_for_second_pass(optimizer, run_pass):
    run_pass()
    optimizer.step(run_pass)


def closure_for_both_passes(optimizer, run_pass):
    optimizer.step(run_pass)


def two_methods(optimizer, run_pass):
    run_pass()
    optimizer.ascend()
    run_pass()
    optimizer.descend()


def step_moves_back(optimizer, run_pass):
    run_pass()
    optimizer.ascend()
    run_pass()
    optimizer.step()


def ascent_by_an_optimizer(optimizer, run_pass):
    weight = optimizer.weight
    run_pass()
    own, gradient = weight.detach().clone(), weight.grad.clone()
    torch.optim.SGD([weight], 0.1, maximize=True, foreach=False).step()
    run_pass()
    weight.data, weight.grad = own, gradient
    optimizer.base.step()


def one_pass(optimizer, run_pass):
    run_pass()
    optimizer.base.step()


WAYS = [
    closure_for_second_pass,
    closure_for_both_passes,
    two_methods,
    step_moves_back,
    ascent_by_an_optimizer,
]
OWN_LOSSES = [1, 0.25, 0.0625]


def losses_of(steps, move=through_data, source="criterion", hooks_base=False, device="cpu"):
    """Take one step in each of the given ways, and return the recorded losses."""
    weight, criterion = torch.ones(1).to(device).requires_grad_(), nn.MSELoss()
    optimizer, history = Wrapping([weight], move), ss.History()
    zero = torch.zeros(1).to(device)

    def compute():
        return criterion(weight, zero)

    if source == "compiled":
        torch.compiler.reset()
        compute = torch.compile(compute, backend="eager", fullgraph=True)

    def run_pass():
        loss = compute()
        if source.endswith("add"):
            (hook if source == "hook.add" else hook.tracker).add(loss=loss)
        loss.backward()

    hooked = optimizer.base if hooks_base else optimizer
    given = None if source.endswith("add") else criterion
    with TrackerHook(ss.Tracker([history], flush_every=9), hooked, criterion=given) as hook:
        for step in steps:
            optimizer.zero_grad()
            step(optimizer, run_pass)
    return history.window()["loss"].tolist()
