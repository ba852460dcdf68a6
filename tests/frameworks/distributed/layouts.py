"""One rank of jobs that shard in several ways: layouts.py STEPS. All ranks see the same batches."""

import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import parallel

import stepsignal as ss
from stepsignal.adapters.torch import DistributedGroup, TorchControls, TrackerHook

LAYOUTS = ("tied", "tensor parallel", "factored", "compiled", "replicated")


class Factored(torch.optim.SGD):
    """Its moment has another shape than the weight, and each rank holds one term of it."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state, squares = self.state[weight], weight.grad.square().sum(0, keepdim=True)
                state["sums"] = state["sums"] + squares if state else squares
                weight.sub_(group["lr"] * weight.grad / state["sums"].sqrt())


def build(layout):
    torch.manual_seed(0)
    layers = [nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 3), nn.Linear(3, 3), nn.Linear(3, 3)]
    model = nn.Sequential(*layers)
    model.register_buffer("calls", torch.zeros(()))
    if layout == "tied":  # and a weight of which some ranks have nothing
        model.append(nn.Linear(3, 1))
        model[4].weight = model[3].weight
    if distributed.is_initialized():
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        if layout == "tensor parallel":
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, mesh, plan)
        elif layout == "replicated":  # as in hybrid sharding, several ranks have each shard
            names = ("replicate", "shard")
            fully_shard(model, mesh=init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=names))
        else:
            fully_shard(model, mesh=mesh)
    weights = list(model.parameters())
    groups = [{"params": weights[1::2], "lr": 0.02}, {"params": weights[::2]}]
    return model, (Factored if layout == "factored" else torch.optim.Adam)(groups, 0.05)


def train(layout, total, folder="."):
    """The weights of step 2 come back at step 7, and those of step 4 after step 9."""
    model, optimizer = build(layout)
    average = {"first": model[0].weight.detach().clone()}
    folder = os.path.join(folder, layout)
    path, early = os.path.join(folder, "last"), os.path.join(folder, "early")
    callbacks = [ss.JsonLines(folder + ".jsonl"), ss.Resume(path), ss.Snapshot(path, ss.AtEnd())]
    callbacks += [ss.Snapshot(early, ss.At(2)), ss.RestoreWeights(early, ss.At(7))]
    middle = os.path.join(folder, "middle")
    callbacks += [ss.Snapshot(middle, ss.At(4))]
    given = torch.compile(model, backend="eager") if layout == "compiled" else model
    controls = TorchControls(model=given, optimizer=optimizer, average=average)
    options = {"total_steps": total, "controls": controls, "group": DistributedGroup()}
    tracker = ss.Tracker([*callbacks, ss.GradientNorms(1)], **options)
    with TrackerHook(tracker, optimizer):
        for step in tracker.steps():
            x = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
            loss = (model(x) - x).square().mean()
            loss.backward()
            model.calls += 1
            average["first"].lerp_(model[0].weight.detach(), 0.5)
            tracker.add(loss=loss, calls=model.calls, average=average["first"].square().sum())
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model(x)  # as an evaluation does, it leaves whole weights in the model
    if total == 9:
        ss.load_snapshot(middle, TorchControls(model=model))
        assert model.calls == 4


def refusals():
    model = FullyShardedDataParallel(nn.Linear(3, 3), device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    controls = TorchControls(model=model, optimizer=optimizer)
    for callback in (ss.Snapshot("refused", ss.AtEnd()), ss.GradientNorms()):
        try:
            with ss.Tracker([callback], controls=controls, group=DistributedGroup()) as tracker:
                tracker.record()
        except ValueError as error:
            print(error)
    stages = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))
    sharded_stage = fully_shard(nn.Linear(3, 3), mesh=stages["data"])
    for stage in (sharded_stage, nn.Linear(3, 3 + distributed.get_rank())):
        options = {"controls": TorchControls(model=stage), "group": DistributedGroup()}
        try:
            with ss.Tracker([ss.Snapshot("refused", ss.AtEnd())], **options) as tracker:
                tracker.record()
        except ValueError as error:
            print(error)


if __name__ == "__main__":
    rank, size = int(os.environ["PLACE"]), int(os.environ["SIZE"])
    distributed.init_process_group("gloo", rank=rank, world_size=size)
    for layout in LAYOUTS:
        train(layout, int(sys.argv[1]))
    if size == 2:
        refusals()
    distributed.barrier()
    distributed.destroy_process_group()
