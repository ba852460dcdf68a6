"""A step's loss is the one at its own weights, however often the loss is computed."""

import pytest
import torch
from torch import nn

import sharpness
import stepsignal as ss
from sharpness import OWN_LOSSES, WAYS, losses_of, one_pass
from stepsignal.adapters.torch import TrackerHook


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hooks_base": True},
        {"move": sharpness.in_place},
        {"move": sharpness.by_replacing},
        {"source": "hook.add"},
        {"source": "tracker.add"},
    ],
    ids=["criterion", "base", "in place", "replaced", "hook.add", "tracker.add"],
)
def test_the_loss_at_moved_weights_is_left_out(way, options):
    assert losses_of([way] * 3, **options) == pytest.approx(OWN_LOSSES)


@pytest.mark.parametrize("way", WAYS)
def test_so_it_is_if_only_a_later_step_has_two_passes(way):
    assert losses_of([one_pass, way, one_pass], hooks_base=True) == pytest.approx(OWN_LOSSES)


def test_so_it_is_for_a_compiled_criterion():
    assert losses_of([sharpness.two_methods] * 3, source="compiled") == pytest.approx(OWN_LOSSES)


@pytest.mark.parametrize("order", ["1 3 up 1 3 down", "1 up 1 down 3 up 3 down"])
@pytest.mark.parametrize(("rule", "expected"), [("mean", 5), ("sum", 10), (ss.Weighted("x"), 7)])
def test_accumulated_micro_batches_count_once_each(order, rule, expected):
    weight, history = torch.ones(1, requires_grad=True), ss.History()
    optimizer = torch.optim.SGD([weight], 0.0)
    with TrackerHook(ss.Tracker([history], reduce={"loss": rule}), optimizer) as hook:
        for _ in range(2):
            for word in order.split():
                if word.isdigit():
                    hook.add(loss=(weight * int(word)) ** 2, x=int(word))
                else:
                    weight.data += 0.123 if word == "up" else -0.123
            optimizer.step()
    assert history.window()["loss"].tolist() == pytest.approx([expected] * 2, rel=1e-5)


def test_a_small_move_of_only_the_norm_layers_is_noticed():
    torch.manual_seed(0)
    layers = nn.Linear(9, 90, bias=False), nn.LayerNorm(90), *(nn.Linear(90, 90) for _ in "abc")
    model, criterion, history = nn.Sequential(*layers), nn.MSELoss(), ss.History()
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 9)
    with TrackerHook(ss.Tracker([history]), optimizer, criterion=criterion):
        own = criterion(model(x), torch.zeros(4, 90))
        model[1].weight.data += 1e-4
        assert criterion(model(x), torch.zeros(4, 90)) != own
        optimizer.step()
    assert history.window()["loss"].tolist() == [own.item()]


def test_a_loss_after_another_optimizers_update_of_the_same_weights_counts():
    weight, criterion, history = torch.ones(1, requires_grad=True), nn.MSELoss(), ss.History()
    first, last = (torch.optim.SGD([weight], 0.25) for _ in range(2))
    with TrackerHook(ss.Tracker([history]), last, criterion=criterion):
        for optimizer in (first, last) * 2:
            optimizer.zero_grad()
            criterion(weight, torch.zeros(1)).backward()
            optimizer.step()
    assert history.window()["loss"].tolist() == [(1 + 1 / 4) / 2, (1 / 16 + 1 / 64) / 2]


def test_weights_that_cannot_be_sampled_do_not_stop_the_recording():
    weight, history = torch.eye(2).to_sparse().requires_grad_(), ss.History()
    optimizer = torch.optim.SGD([weight], 0.1)
    with TrackerHook(ss.Tracker([history]), optimizer) as hook:
        hook.add(loss=1.0)
        hook.add(loss=3.0)
        optimizer.step()
    assert history.window()["loss"].tolist() == [2]


class Wrapper(torch.optim.Optimizer):
    """It shares its groups with a base optimizer, and inherits a `state_dict` that lacks that."""

    def __init__(self, weights, shares_state):
        super().__init__(weights, {"lr": 0.1})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups
        if shares_state:
            self.state = self.base.state

    def step(self):
        self.base.step()


@pytest.mark.parametrize("shares_state", [False, True])
def test_a_wrapped_optimizer_resumes_with_its_momentum_and_still_decays(tmp_path, shares_state):
    def train(folder, steps):
        torch.manual_seed(0)
        model, criterion = nn.Linear(2, 1), nn.MSELoss()
        optimizer = Wrapper(model.parameters(), shares_state)
        callbacks = [*ss.defaults(tmp_path / folder), ss.Decay("lr", 0.1, ss.At(4))]
        tracker = ss.Tracker(callbacks, total_steps=steps)
        with TrackerHook(tracker, optimizer, model=model, criterion=criterion):
            for _ in tracker.steps():
                optimizer.zero_grad()
                criterion(model(torch.ones(2)), torch.zeros(1)).backward()
                optimizer.step()
        return model.weight.tolist(), optimizer.base.param_groups[0]["lr"]

    train("cut", 3)
    weights, rate = train("cut", 6)
    assert (weights, rate) == train("whole", 6)
    assert rate == pytest.approx(0.01)
