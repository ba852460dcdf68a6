"""Helpers for the tests of snapshots that leave a frozen base out."""

import gc

import pytest
import torch

import stepsignal as ss


def saved_names(snapshot, entry="model"):
    """Return the names of the tensors that an entry of a snapshot holds."""
    state = torch.load(snapshot / "model.pt", map_location="cpu")[entry]
    return {name for name, value in state.items() if torch.is_tensor(value)}


def trained_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def weights_of(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


class CrashAt(ss.Callback):
    """Ends the run with an error, and so without a last snapshot. With None it does nothing."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, tracker):
        if tracker.step == self.step:
            raise InterruptedError


@pytest.fixture(scope="module")
def quick_searches():
    """Each training searches all objects for schedulers, which takes longer than the job."""
    gc.freeze()
    yield
    gc.unfreeze()


def train(model, folder, steps, *callbacks, before_step=None, controlled=None):
    """Train on inputs of width 4 up to a step, saving each. Return the steps that were run."""
    from stepsignal.adapters.torch import TrackerHook

    optimizer, path, ran = torch.optim.Adam(model.parameters(), 0.05), folder / "{step}", []
    saving = [ss.Resume(path), ss.Snapshot(path, ss.Every(1, at_start=True))]
    tracker = ss.Tracker([*saving, *callbacks], total_steps=steps)
    with TrackerHook(tracker, optimizer, model=model if controlled is None else controlled) as hook:
        for step in tracker.steps():
            if before_step is not None:
                before_step(model, step)
            x = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))
            loss = (model(x) - x[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            hook.add(loss=loss)
            optimizer.step()
            ran.append(step + 1)
    return ran


def check_resume(make, folder, **options):
    """Check that a new model resumes exactly from step 3. ``make`` is told if it is that one."""
    whole, resumed = make(False), make(True)
    train(whole, folder / "whole", 5, **options)
    train(make(False), folder / "cut", 3, **options)
    assert train(resumed, folder / "cut", 5, **options) == [4, 5]
    assert weights_of(resumed) == weights_of(whole)
    return saved_names(folder / "cut/5")
