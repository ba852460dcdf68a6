import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import stepsignal as ss
from helpers import ROOT, check_page, run_script
from stepsignal.adapters.torch import TorchControls, TrackerHook


def train(folder, trigger, fail_at=None, own_generator=False, wrap=lambda controls: controls):
    """With a shuffling loader, dropout, accumulation, Adam and a scheduler."""
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1) if own_generator else None
    loader = DataLoader(torch.randn(24, 4), 2, shuffle=True, generator=generator)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    optimizer, criterion = torch.optim.Adam(model.parameters(), 0.1), nn.MSELoss()
    scheduler = schedulers.LambdaLR(optimizer, lambda step: np.float64(0.9) ** step)
    path = folder / "step-{step}"
    callbacks = [ss.JsonLines(folder / "run.jsonl"), ss.Snapshot(path, trigger), ss.Resume(path)]
    controls = TorchControls(model=model, optimizer=optimizer, scheduler=scheduler, data=generator)
    tracker = ss.Tracker([*callbacks, ss.Decay("lr", 0.5, ss.At(3))], controls=wrap(controls))
    with TrackerHook(tracker, optimizer, criterion=criterion):
        for _ in tracker.epochs(3):
            for x in tracker.steps(loader):
                assert tracker.step != fail_at
                criterion(model(x), x).backward()
                if tracker.batch % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
    return ss.read_run(folder / "run.jsonl")["loss"].tolist()


@pytest.mark.parametrize("trigger", [(1, "epoch"), ss.At(6), ss.Every(4)])
def test_a_resumed_run_has_the_very_same_losses(trigger, tmp_path):
    for fail_at in (9, 14):
        with pytest.raises(AssertionError):
            train(tmp_path / "cut", trigger, fail_at)
    assert train(tmp_path / "cut", trigger) == train(tmp_path / "whole", trigger)


def test_a_loaders_own_generator_is_resumed_too(tmp_path):
    with pytest.raises(AssertionError):
        train(tmp_path / "cut", ss.At(8), 9, own_generator=True)
    resumed = train(tmp_path / "cut", ss.At(8), own_generator=True)
    assert resumed == train(tmp_path / "whole", ss.At(8), own_generator=True)


@pytest.mark.parametrize("base", [ss.Controls, object])
def test_a_wrapper_that_forwards_the_public_methods_resumes_like_the_original(base, tmp_path):
    def wrap(inner):
        public = [name for name in vars(ss.Controls) if not name.startswith("_")]
        return type("Wrapper", (base,), {name: getattr(inner, name) for name in public})()

    with pytest.raises(AssertionError):
        train(tmp_path / "cut", ss.At(8), 9, wrap=wrap)
    assert train(tmp_path / "cut", ss.At(8), wrap=wrap) == train(tmp_path / "whole", ss.At(8))
    assert (tmp_path / "cut" / "step-8" / "model.pt").exists()


def test_an_unused_hook_can_be_copied(parts):
    original = TrackerHook(ss.Tracker(), parts[1], model=parts[0])
    hook, optimizer = copy.deepcopy((original, parts[1]))
    with hook:
        optimizer.step()
    assert (hook.tracker.step, original.tracker.step) == (1, 0)


@pytest.mark.parametrize("leaves_the_loop", [False, True])
def test_a_report_between_steps_saves_the_weights_it_judged(leaves_the_loop, parts, tmp_path):
    model, optimizer = parts
    scheduler = schedulers.StepLR(optimizer, 1)
    controls = TorchControls(model=model, optimizer=optimizer, scheduler=scheduler)
    with ss.Tracker(
        [ss.Snapshot(tmp_path / "s", ss.Improved("x", mode="min"))], controls=controls
    ) as tracker:
        for _ in range(2):
            for _ in tracker.steps(range(2)):
                if not leaves_the_loop:
                    tracker.report(x=1)
                nn.init.constant_(model.bias, tracker.step + 1)
                tracker.record()
                if leaves_the_loop:
                    break
            tracker.report(x=1)
    saved = torch.load(tmp_path / "s" / "model.pt")["model"]["bias"].item()
    assert saved == 1 if leaves_the_loop else abs(saved) < 1


def test_recording_beside_the_hook_is_warned_of(parts):
    with TrackerHook(ss.Tracker(), parts[1]) as hook:
        parts[1].step()
        hook.tracker.record()
        with pytest.warns(UserWarning, match="count twice"):
            parts[1].step()


SCHEDULERS = [
    lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer: schedulers.StepLR(optimizer, 2),
    lambda optimizer: schedulers.OneCycleLR(optimizer, 0.5, total_steps=9),
    lambda optimizer: schedulers.CyclicLR(optimizer, 0.1, 0.5, 2),
    lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 3, eta_min=0.01),
    lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer), schedulers.ExponentialLR(optimizer, 0.5)], [4]
    ),
]


@pytest.mark.parametrize("make", SCHEDULERS)
def test_a_decay_outlasts_the_scheduler_in_every_group(make):
    def rates(factor):
        groups = [{"params": nn.Linear(1, 1).parameters(), "lr": lr} for lr in (0.1, 0.2)]
        optimizer = torch.optim.SGD(groups, momentum=0.9)
        scheduler = make(optimizer)
        TorchControls(optimizer=optimizer, scheduler=scheduler).scale("lr", factor)
        for _ in range(8):
            yield [group["lr"] for group in optimizer.param_groups]
            optimizer.step()
            scheduler.step()

    np.testing.assert_allclose(list(rates(0.25)), np.array(list(rates(1))) / 4)


@pytest.fixture
def parts():
    model = nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def test_a_scheduler_that_the_controls_lack_is_refused_at_the_start(parts):
    schedulers.LambdaLR(parts[1], lambda step: 1)
    hook = TrackerHook(ss.Tracker([ss.Decay("lr", 0.5, ss.At(9))]), parts[1])
    with pytest.raises(ValueError, match="scheduler may overwrite"), hook:
        pass


def test_a_snapshot_needs_the_model(parts, tmp_path):
    hook = TrackerHook(ss.Tracker([ss.Snapshot(tmp_path / "s", ss.At(9))]), parts[1])
    with pytest.raises(ValueError, match="pass model="), hook:
        pass


def test_a_hook_inside_an_open_run_resumes_and_the_weights_open_alone(parts, tmp_path):
    model, optimizer = parts
    for expected in (1, 2):
        tracker = ss.Tracker([ss.Snapshot(tmp_path / "s", ss.Every(1)), ss.Resume(tmp_path / "s")])
        with tracker, TrackerHook(tracker, optimizer, model=torch.compile(model)):
            optimizer.step()
        assert tracker.step == expected
    assert torch.load(tmp_path / "s" / "model.pt")["model"]["weight"] == model.weight


def test_loading_runs_no_code(parts, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save({"model": Touches()}, tmp_path / "model.pt", pickle_module=pickle)
    with pytest.raises(ValueError, match="could run code"):
        TorchControls(model=parts[0]).load(tmp_path / "model.pt")
    assert not (tmp_path / "touched").exists()


def test_the_steering_example_stops_early_with_a_good_model(tmp_path):
    result = run_script(ROOT / "examples" / "steering.py", tmp_path)
    assert "Stalled('eval/accuracy', 3, mode='max') fired" in result.stdout, result.stderr
    assert ss.read_run(tmp_path / "runs/steering/run.jsonl", "report")["eval/accuracy"].max() > 0.9
    assert (tmp_path / "runs/steering/best/model.pt").exists()


def test_the_page_on_saving(tmp_path):
    check_page("docs/saving.md", tmp_path, a=20, b=15, d=15)
    assert ss.read_run(tmp_path / "runs/c").steps.tolist() == list(range(16, 26))


def test_the_readmes_example_learns(tmp_path):
    check_page("README.md", tmp_path, digits=20 * 57)
    assert ss.read_run(tmp_path / "runs/digits")["loss"][-57:].mean() < 0.1
