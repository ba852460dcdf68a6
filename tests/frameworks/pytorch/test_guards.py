"""Skipped updates, rollbacks, what a snapshot may hold, and what a closed tracker keeps alive."""

import gc
import math
import os
import pickle
import shutil
import weakref

import pytest
import schedulefree
import torch
from torch import nn

import stepsignal as ss
from helpers import ROOT
from stepsignal.adapters.torch import TorchControls, TrackerHook


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.newer_torch)])
def test_a_scaler_that_the_hook_was_not_given_skips_an_update_without_harm(fused):
    model, criterion, history = nn.Linear(1, 1, bias=False), nn.MSELoss(), ss.History()
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.25, **({"fused": True} if fused else {}))
    rollback = ss.Rollback("run/snapshots/{step}", ss.Spike())
    scaler, plain_step = torch.amp.GradScaler("cpu", 4.0), torch.amp.GradScaler.step
    tracker = ss.Tracker([history, ss.GradientNorms(per_layer=True), *ss.defaults("run"), rollback])
    with TrackerHook(tracker, optimizer, model=model, criterion=criterion):
        for x in tracker.steps([1.0, math.inf, 1.0]):
            optimizer.zero_grad()
            scaler.scale(criterion(model(torch.tensor([x])), torch.zeros(1))).backward()
            scaler.step(optimizer)
            scaler.update()
    rows = history.window()
    assert rows["loss"].tolist() == [1, math.inf, 0.25]
    assert [rows.steps_of(name).tolist() for name in ("grad/norm", "grad/weight")] == [[1, 3]] * 2
    assert (tracker.stop_reason, sorted(os.listdir("run/snapshots"))) == (None, ["0", "3"])
    assert "rollback/to_step" not in tracker.latest
    assert torch.amp.GradScaler.step is plain_step


@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf])
def test_what_is_not_trained_may_hold_anything(value):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False))
    model.register_buffer("extra", torch.zeros(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    controls = TorchControls(model=model, optimizer=optimizer, best=torch.tensor(value))
    with ss.Tracker(ss.defaults("run"), controls=controls) as tracker:
        model.extra[0] = model[1].bias[0] = value
        tracker.record(loss=1.0)
    assert os.path.isdir("run/snapshots/1")


def test_an_infinite_moment_is_not_saved():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    tracker = ss.Tracker(ss.defaults("run"))
    with pytest.raises(RuntimeError, match="optimizer.state.0.exp_avg_sq holds inf"):  # noqa: SIM117
        with TrackerHook(tracker, optimizer, model=model):
            model(torch.tensor([1e30])).sum().backward()
            tracker.add(loss=1.0)
            optimizer.step()


def schedule_free_run(callbacks, epochs, poisoned=None):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.1)
    optimizer.train()
    controls = TorchControls(model=model, optimizer=optimizer)
    with ss.Tracker(callbacks, controls=controls, flush_every=1) as tracker:
        for epoch in tracker.epochs(epochs):
            for x in tracker.steps(torch.eye(4)):
                optimizer.zero_grad()
                loss = model(x).square().mean() * (math.nan if tracker.step == poisoned else 1)
                loss.backward()
                optimizer.step()
                tracker.record(loss=loss)
                if tracker.step % 4 == 0:
                    optimizer.eval()
                    tracker.report({"eval/loss": -epoch})
                    optimizer.train()
    return tracker, model.weight.tolist()[0]


def test_training_goes_on_from_a_snapshot_that_was_saved_in_eval_mode():
    def saving(path):
        return ss.Snapshot(path, ss.Improved("eval/loss"))

    tracker, _ = schedule_free_run([saving("a"), ss.Rollback("a", ss.Spike())], 2, poisoned=5)
    assert (tracker.step, tracker.latest["rollback/to_step"]) == (8, 4)
    assert math.isfinite(tracker.latest["loss"])
    schedule_free_run([ss.Resume("b"), saving("b")], 1)
    resumed = schedule_free_run([ss.Resume("b"), saving("b")], 2)[1]
    assert resumed == pytest.approx(schedule_free_run([], 2)[1], abs=1e-6)


def test_a_score_after_training_saves_a_model_whose_optimizer_is_gone():
    def train():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with TrackerHook(tracker, optimizer, model=model):
            tracker.add(loss=1.0)
            optimizer.step()

    model, tracker = nn.Linear(1, 1), ss.Tracker(ss.defaults("run", best="eval/loss"))
    train()
    gc.collect()
    with tracker.run("eval"):
        tracker.report({"eval/loss": 0.5})
    assert torch.load("run/best/model.pt")["model"]["weight"] == model.weight


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.mark.newer_torch
def test_the_index_of_a_sharded_snapshot_cannot_name_a_function():
    shutil.copytree(ROOT / "tests/samples/0.2/sharded/4", "4")
    with open("4/model.pt.shards/.metadata", "wb") as file:
        pickle.dump(MakesAFolder(), file)
    with pytest.raises(ValueError, match=r"\.metadata holds more than tensors"):
        TorchControls(model=nn.Linear(1, 1)).load_weights("4/model.pt")
    assert os.listdir() == ["4"]


def test_nor_can_a_file_in_an_older_format():
    torch.save({"model": MakesAFolder()}, "model.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="not in the format"):
        TorchControls(model=nn.Linear(1, 1)).load_weights("model.pt")
    assert os.listdir() == ["model.pt"]


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_trials_model_is_freed_without_the_garbage_collector(is_hooked):
    def trial(folder):
        model, criterion = nn.Linear(4, 1), nn.MSELoss()
        optimizer = torch.optim.Adam(model.parameters())
        controls = None if is_hooked else TorchControls(model=model, optimizer=optimizer)
        callbacks = [*ss.defaults(folder, best="eval/loss"), ss.GradientNorms()]
        tracker = ss.Tracker(callbacks, controls=controls)
        hook = TrackerHook(tracker, optimizer, model=model, criterion=criterion)
        with hook:
            for x in tracker.steps(torch.eye(4)):
                criterion(model(x), x[:1]).backward()
                optimizer.step()
            tracker.report({"eval/loss": 1.0})
        ss.load_snapshot(f"{folder}/best", tracker.controls)
        return weakref.ref(model.weight), is_hooked and tracker

    trial("first")  # PyTorch's first imports keep their callers' frames
    gc.collect()
    gc.disable()
    try:
        weight, kept = trial("second")
        assert weight() is None
    finally:
        gc.enable()
    assert not kept or (kept.controls, kept.native, kept.step) == (None, None, 4)
