"""The recipe for reinforcement learning, whose rollout a resumed epoch leaves out."""

import contextlib

import pytest
import torch

import stepsignal as ss
from stepsignal.adapters.torch import TorchControls


def train(folder, own_order, shape, fails_at=None):
    torch.manual_seed(0)
    buffer, order = {"x": torch.zeros(8)}, torch.Generator().manual_seed(1)
    controls = TorchControls(model=torch.nn.Linear(1, 1), buffer=buffer, order=order)
    callbacks = [*ss.defaults(folder, snapshot=ss.Every(1)), ss.Total("frames")]
    with contextlib.suppress(ZeroDivisionError), ss.Tracker(
        callbacks, controls=controls
    ) as tracker:
        for _ in tracker.epochs(2):
            if tracker.batch == 0:
                tracker.add(frames=len(buffer["x"].uniform_()))
            drawn = torch.randperm(8, generator=order if own_order else None)
            for indices in tracker.steps(shape(drawn)):
                tracker.record(loss=buffer["x"][indices].sum() * (1 / (tracker.step != fails_at)))
    return ss.read_run(folder / "run.jsonl")["loss"].tolist(), tracker.latest["frames/total"]


@pytest.mark.parametrize("shape", [lambda order: order.split(2), torch.Tensor.tolist, torch.clone])
def test_it_resumes_exactly_and_warns_if_the_rollout_shares_the_generator(tmp_path, shape):
    train(tmp_path / "own", True, shape, fails_at=6)
    assert train(tmp_path / "own", True, shape) == train(tmp_path / "whole", True, shape)
    train(tmp_path / "shared", False, shape, fails_at=6)
    with pytest.warns(UserWarning, match="another order than before"):
        train(tmp_path / "shared", False, shape)
