"""One rank of an FSDP2 job: sharded.py SCENARIO. All ranks see the same batches."""

import json
import math
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import stepsignal as ss
from stepsignal.adapters.torch import DistributedGroup, TorchControls, TrackerHook, Trainable
from stores import Calls, join_toy_store

RANK, SIZE = int(os.environ.get("PLACE", 0)), int(os.environ.get("SIZE", 1))


def train(
    name,
    total,
    *more,
    poisoned=None,
    group=DistributedGroup,
    controls=TorchControls,
    only_resumes=False,
    is_frozen=False,
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1))
    if is_frozen:
        Trainable(model)[0].requires_grad_(False)
    if distributed.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    path = name + "/{step}"
    callbacks = [ss.JsonLines(name + "/run.jsonl"), ss.Resume(path), ss.GradientNorms(1, True)]
    callbacks += [ss.Snapshot(path, ss.Every(4, at_start=True), keep=1), *more]
    callbacks = [ss.Resume(path)] if only_resumes else callbacks
    parts = controls(model=model, optimizer=optimizer, scheduler=scheduler)
    tracker = ss.Tracker(callbacks, total_steps=total, controls=parts, group=group(), flush_every=2)
    with TrackerHook(tracker, optimizer):
        for step in tracker.steps():
            x = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
            loss = (model(x) - x[:, :1]).square().mean()
            loss.backward()
            tracker.add(loss=loss, clipped=nn.utils.clip_grad_norm_(model.parameters(), 1e9))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if is_frozen and step == 1 and RANK == SIZE - 1:
                bias = model[0].bias.data
                (bias.to_local() if SIZE > 1 else bias)[-1] += 1
            if step + 1 == poisoned and RANK == SIZE - 1:
                weight = model[0].weight.detach()
                (weight.to_local() if SIZE > 1 else weight).fill_(math.nan)


def train_at_url(name, total, *more):
    """Train, and note which files of shards this rank has uploaded and downloaded."""
    calls = Calls()
    train(f"{join_toy_store()}/{name}", total, *more)
    moved = [calls.urls(verb, ".distcp") for verb in ("write", "download")]
    names = [[url.rpartition("/")[2] for url in urls] for urls in moved]
    Path(f"{name} {total} {RANK}.json").write_text(json.dumps(names))


def first():
    train_at_url("cut", 5)
    for total in (5, 8):
        train_at_url("same", total, ss.RestoreWeights("toy://bucket/same/{step}", ss.At(6)))
    train("cut", 5)
    train("frozen", 5, is_frozen=True)
    train("rolled back", 8, ss.Rollback("rolled back/{step}", ss.Spike()), poisoned=1)
    train("broken", 8, poisoned=8)
    os.environ["RANK"] = str(RANK)
    for total in (5, 8):
        train("apart {rank}", total, group=ss.Group)
        train("frozen apart {rank}", total, group=ss.Group, is_frozen=True)
    distributed.barrier()
    for name in (f"alone {RANK}", "apart 0"):
        try:
            train(name, 8, group=ss.Group, only_resumes=name == "apart 0")
        except ValueError as error:
            print(error)


def death():
    class Dies(TorchControls):
        def save_part(self, path):
            if RANK == 1 and "8.stepsignal-partial" in path:
                os.kill(os.getpid(), signal.SIGKILL)
            super().save_part(path)

    train("cut", 8, controls=Dies)


def resume():
    train("cut", 8)
    train_at_url("cut", 8)
    train("frozen", 8, is_frozen=True)


if __name__ == "__main__":
    distributed.init_process_group("gloo", rank=RANK, world_size=SIZE)
    globals()[sys.argv[1]]()
    distributed.destroy_process_group()
