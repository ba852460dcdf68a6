"""A resume under other settings of the optimizer or the scheduler, beside PyTorch's own curves."""

import json
import re

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import stepsignal as ss
from helpers import contents
from stepsignal.adapters.torch import TrackerHook


def parts(schedule, **settings):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.5, **settings})
    return model, optimizer, schedule and schedule(optimizer)


def advance(scheduler):
    if scheduler:
        scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))


def train(folder, steps, schedule, *more, accepted=False, **settings):
    """Return the rate of each step so far, and the optimizer."""
    model, optimizer, scheduler = parts(schedule, **settings)
    tracker = ss.Tracker([*ss.defaults(folder, accept_changes=accepted), *more], total_steps=steps)
    with TrackerHook(tracker, optimizer, model=model, scheduler=scheduler):
        for _ in tracker.steps():
            tracker.add(loss=1.0, rate=optimizer.param_groups[0]["lr"])
            optimizer.step()
            advance(scheduler)
    return ss.read_run(folder / "run.jsonl")["rate"].tolist(), optimizer


def curve(steps, schedule, **settings):
    _, optimizer, scheduler = parts(schedule, **settings)
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        advance(scheduler)
    return rates


def warm_up_and_cosine(length):
    def make(optimizer):
        stages = schedulers.LinearLR(optimizer), schedulers.CosineAnnealingLR(optimizer, length)
        return schedulers.SequentialLR(optimizer, list(stages), [2])

    return make


SCHEDULES = {
    "T_max": lambda length: lambda optimizer: schedulers.CosineAnnealingLR(optimizer, length),
    "total_steps": lambda length: lambda optimizer: schedulers.OneCycleLR(optimizer, 1.0, length),
    "step_size": lambda length: lambda optimizer: schedulers.StepLR(optimizer, length // 4),
    "1.T_max": warm_up_and_cosine,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_longer_schedule_is_refused_and_once_accepted_goes_on_along_the_new_curve(name, tmp_path):
    short, long = map(SCHEDULES[name], (10, 20))
    train(tmp_path, 3, short)
    train(tmp_path, 6, short)  # an unchanged one is not refused
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"'scheduler.{name}' was"):
        train(tmp_path, 12, long)
    assert contents(tmp_path) == before
    train(tmp_path, 9, long, accepted=["scheduler"])
    rates, _ = train(tmp_path, 12, long)  # it need not be accepted again
    assert rates == pytest.approx(curve(6, short) + curve(12, long)[6:])


KINDS = {
    "none": None,
    "cosine": SCHEDULES["T_max"](10),
    "lambda": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 0.9**step),
    "sequence": warm_up_and_cosine(10),
    "one cycle": SCHEDULES["total_steps"](10),
    "averaging": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.05),
    "higher averaging": lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.07),
}
NEIGHBOURS = list(zip(KINDS, [*KINDS][1:]))


@pytest.mark.parametrize(("old", "new"), [*NEIGHBOURS, *(pair[::-1] for pair in NEIGHBOURS)])
def test_another_kind_of_scheduler_is_refused_and_can_be_accepted(old, new, tmp_path):
    train(tmp_path, 4, KINDS[old])
    with pytest.raises(ValueError, match="another experiment") as refusal:
        train(tmp_path, 6, KINDS[new])
    advised = json.loads(re.search(r"accept_changes=(\[.*\])", str(refusal.value))[1])
    train(tmp_path, 6, KINDS[new], accepted=advised)
    rates, _ = train(tmp_path, 8, KINDS[new])
    assert rates[4:] == pytest.approx(curve(8, KINDS[new])[4:])


def test_an_added_group_of_tensors_that_the_controls_lack_is_refused(tmp_path):
    def add_group(tracker):
        tracker.native.add_param_group({"params": torch.zeros(1, requires_grad=True)})

    train(tmp_path, 4, None, ss.when(ss.At(2))(add_group))
    with pytest.raises(ValueError, match="has 2 parameter groups.*cannot be rebuilt.*before_load"):
        train(tmp_path, 6, None)


def test_an_accepted_rate_keeps_the_schedule_and_an_earlier_decay(tmp_path):
    schedule, decay = SCHEDULES["T_max"](20), ss.Decay("lr", 0.5, ss.At(2))
    train(tmp_path, 4, schedule, decay)
    rates, _ = train(tmp_path, 8, schedule, decay, accepted=["lr"], lr=0.4)
    assert rates[4:] == pytest.approx([rate / 2 for rate in curve(8, schedule, lr=0.4)[4:]])


def test_an_accepted_rate_keeps_what_a_plateau_has_taken_off(tmp_path):
    def schedule(optimizer):
        return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

    train(tmp_path, 4, schedule)
    rates, _ = train(tmp_path, 8, schedule, accepted=["lr"], lr=0.4)
    assert rates[4:] == pytest.approx(curve(8, schedule, lr=0.4)[4:])


def test_only_the_accepted_setting_may_differ(tmp_path):
    train(tmp_path, 2, None)
    changed = {"weight_decay": 0.25, "momentum": 0.75}
    with pytest.raises(ValueError, match=r'accept_changes=\["momentum", "weight_decay"\]'):
        train(tmp_path, 4, None, accepted=["momentum"], **changed)
    _, optimizer = train(tmp_path, 4, None, accepted=list(changed), **changed)
    assert {name: optimizer.param_groups[0][name] for name in changed} == changed


@pytest.mark.parametrize("schedule", [SCHEDULES["T_max"](10), schedulers.ReduceLROnPlateau])
def test_a_scheduler_that_the_controls_lack_is_refused(schedule, tmp_path):
    model, optimizer, scheduler = parts(schedule)
    hook = TrackerHook(ss.Tracker(ss.defaults(tmp_path)), optimizer, model=model)
    with pytest.raises(ValueError, match=f"{type(scheduler).__name__}.*scheduler="), hook:
        pass
    assert not any(contents(tmp_path).values())


def test_a_schedule_that_the_loop_sets_by_hand_is_not_refused(tmp_path):
    for steps in (2, 4):
        model, optimizer, _ = parts(None)
        group = optimizer.param_groups[0]
        group["initial_lr"] = group["lr"]
        tracker = ss.Tracker(ss.defaults(tmp_path), total_steps=steps)
        with TrackerHook(tracker, optimizer, model=model):
            for step in tracker.steps():
                group["lr"] = group["initial_lr"] / (step + 1)
                tracker.add(loss=group["lr"])
                optimizer.step()
    assert ss.read_run(tmp_path / "run.jsonl")["loss"].tolist() == [0.1 / n for n in (1, 2, 3, 4)]
