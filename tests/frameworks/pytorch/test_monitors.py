"""Settings, gradient norms and rollbacks in real loops, against values known in closed form."""

import math

import pytest
import torch
from torch import nn

import stepsignal as ss
from stepsignal.adapters.torch import TorchControls, TrackerHook


def constant_gradients(model, scale=1.0):
    """A loss under which each number of the n-th parameter has the gradient n."""
    return scale * sum(n * one.sum() for n, one in enumerate(model.parameters(), 1))


def watched(*monitors, **objects):
    history = ss.History()
    return history, ss.Tracker([history, *monitors], controls=TorchControls(**objects))


@pytest.mark.parametrize("rate", [1.0, torch.tensor(1.0)])
@pytest.mark.parametrize(
    "order", ["update schedule record", "update record schedule", "record update schedule"]
)
def test_the_rate_is_the_one_that_the_update_used(order, rate):
    weight = nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], rate * 1, momentum=0.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    monitor = ss.OptimizerSettings("lr", "momentum")
    history, tracker = watched(monitor, optimizer=optimizer, scheduler=scheduler)
    calls = {"update": optimizer.step, "schedule": scheduler.step, "record": tracker.record}
    with tracker:
        for _ in tracker.steps(range(4)):
            for name in order.split():
                calls[name]()
    assert history.window()["lr"].tolist() == [1, 0.5, 0.25, 0.125]
    assert not optimizer._optimizer_step_pre_hooks


def test_one_optimizer_of_two_is_decayed_and_shown():
    actor, critic = (torch.optim.SGD(nn.Linear(1, 1).parameters(), lr) for lr in (1.0, 8.0))
    schedules = {
        f"s{n}": torch.optim.lr_scheduler.LambdaLR(one, lambda _: 1)
        for n, one in enumerate((actor, critic))
    }
    callbacks = ss.OptimizerSettings("actor.lr", "critic.lr"), ss.Decay("critic.lr", 0.5, ss.At(1))
    history, tracker = watched(*callbacks, actor=actor, critic=critic, **schedules)
    with tracker:
        for _ in tracker.steps(range(3)):
            for one in (critic, actor, *schedules.values()):
                one.step()
            tracker.record()
    window = history.window()
    assert (window["actor.lr"].tolist(), window["critic.lr"].tolist()) == ([1] * 3, [8, 4, 4])
    with pytest.raises(ValueError, match=r"'value'.*know \['actor', 'critic'\]"):
        tracker.controls.scale("value.lr", 1.0)


@pytest.mark.parametrize("optimizers", [1, 2])
def test_the_norm_of_all_and_of_each_layer(optimizers):
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(3, 1)), "norm": nn.LayerNorm(2)})
    parts = [model] if optimizers == 1 else list(model.values())
    named = {f"o{n}": torch.optim.SGD(part.parameters(), 0.1) for n, part in enumerate(parts)}
    history, tracker = watched(ss.GradientNorms(every=2, per_layer=True), model=model, **named)
    with tracker:
        for step in tracker.steps(range(1, 5)):
            model.zero_grad()
            constant_gradients(model, step).backward()
            for optimizer in named.values():
                optimizer.step()
            tracker.record()
    window, squares = history.window(), {"grad/body.0": 3 + 4, "grad/norm_": 2 * 9 + 2 * 16}
    assert window.steps_of("grad/norm").tolist() == [2, 4]
    assert {name: window[name].tolist() for name in window.names} == {
        name: pytest.approx([step * square**0.5 for step in (2, 4)])
        for name, square in {**squares, "grad/norm": sum(squares.values())}.items()
    }


@pytest.mark.parametrize(
    "how",
    [
        "clipped",
        "scaled",
        pytest.param("fused", marks=pytest.mark.newer_torch),
        "closure",
        "sparse",
    ],
)
def test_the_gradients_are_as_the_optimizer_receives_them(how):
    model = nn.Embedding(2, 4, sparse=True) if how == "sparse" else nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=how == "fused" or None)
    scaler = torch.amp.GradScaler("cpu", enabled=how in ("scaled", "fused"))

    def backward():
        halves = model(torch.tensor([1, 1])).sum() / 2 if how == "sparse" else None
        scaler.scale(constant_gradients(model) if halves is None else halves).backward()

    history = ss.History()
    with TrackerHook(ss.Tracker([history, ss.GradientNorms()]), optimizer, scaler=scaler):
        if how == "closure":
            optimizer.step(backward)
        else:
            backward()
            if how == "clipped":
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
    assert history.window()["grad/norm"].tolist() == pytest.approx([0.5 if how == "clipped" else 2])


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_loop_that_records_before_its_update_gets_no_other_steps_norm(is_bare):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    history, tracker = watched(ss.GradientNorms(), model=model, optimizer=optimizer)

    def train():
        for _ in range(3) if is_bare else tracker.steps(range(3)):
            tracker.record()
            constant_gradients(model).backward()
            optimizer.step()

    with tracker, pytest.warns(UserWarning, match="record after optimizer.step"):
        train()
    assert history.window().names == ()


def test_a_rollback_equals_a_loop_that_leaves_those_batches_out(tmp_path):
    """Adam's moments and an average go back. The schedule and the prefetched batch go on."""

    def run(is_poisoned):
        torch.manual_seed(0)
        model, data = nn.Linear(2, 1), torch.randn(21, 2)
        data[12] = math.nan
        average = torch.optim.swa_utils.AveragedModel(model)
        optimizer, loop = torch.optim.Adam(model.parameters(), 0.1), {"x": data[0]}
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        path = tmp_path / str(is_poisoned)
        callbacks = [ss.Snapshot(path, ss.At(10)), ss.Rollback(path, ss.Spike())]
        parts = {"average": average, "optimizer": optimizer, "scheduler": scheduler, "loop": loop}
        tracker = ss.Tracker(callbacks, controls=TorchControls(model=model, **parts), flush_every=5)
        with tracker:
            for step in tracker.steps(range(20)):
                loss = model(loop["x"]).square().sum()
                is_left_out = 10 <= step < 15 and not is_poisoned
                tracker.record(loss=0.0 if is_left_out else loss)  # before the backward pass
                if not is_left_out:
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    average.update_parameters(model)
                scheduler.step()
                loop["x"] = data[step + 1]
        return [one.tolist() for one in (*model.parameters(), *average.parameters())]

    assert run(True) == run(False)


def test_a_rollback_tells_an_average_from_data_and_running_state_from_a_setting(tmp_path):
    class Batches:
        place = 0

        def state_dict(self):
            return {"place": self.place, "buffer": torch.ones(5)}

        def load_state_dict(self, state):
            self.place = state["place"]

    model, batches, average = nn.Linear(2, 3), Batches(), {"weight": torch.zeros(3, 2)}
    optimizer = torch.optim.Optimizer(model.parameters(), {"lr": 1, "estimate": 1})
    controls = TorchControls(model=model, optimizer=optimizer, batches=batches, average=average)
    controls.save(tmp_path / "model")
    batches.place, average["weight"][:] = 7, 7
    optimizer.param_groups[0].update(lr=7, estimate=7)
    controls.roll_back(tmp_path / "model")
    assert (batches.place, controls.get("lr")) == (7, 7)
    assert (average["weight"].max(), controls.get("estimate")) == (0, 1)


def test_half_precision_norms_do_not_overflow():
    model = nn.Linear(1, 1, bias=False).half()
    model.weight.grad, optimizer = torch.full([1, 1], 448.0).half(), torch.optim.SGD([model.weight])
    norms = TorchControls(model=model, optimizer=optimizer).gradient_norms("optimizer", True)
    assert (norms[0], norms[1]["weight"]) == (448, 448)
