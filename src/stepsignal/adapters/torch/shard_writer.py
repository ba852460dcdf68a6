"""Writes DTensors as ``torch.distributed.checkpoint`` does, but with no message between the ranks.

PyTorch's own save has the ranks agree on a plan before they write, which only the training thread
may do. Here each rank works out by itself which shards are its own. What it has written goes to
rank 0 as a *note*, from which that rank makes the index.
"""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan

from stepsignal.staging.controls import WrittenPart

#: PyTorch keeps all of a file's tensors in host memory until the file is complete.
_FILE_BYTES = 2**30


class OwnShards:
    """The shards that this rank must write, of some DTensors by name."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        own = {
            name: one for index, (name, one) in enumerate(tensors.items()) if _is_own(one, index)
        }
        planner = DefaultSavePlanner()
        planner.set_up_planner(own, is_coordinator=True)
        self._items = planner.create_local_plan().items
        self._rank = torch.distributed.get_rank()
        self._world_size = torch.distributed.get_world_size()

    def tensors_in(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return this rank's shard of each of the DTensors that it must write."""
        return {item.index.fqn: tensors[item.index.fqn].detach().to_local() for item in self._items}

    def write(self, shards: Mapping[str, Any], folder: str) -> WrittenPart:
        """Write what `tensors_in` has returned, or a copy of it."""
        writer, results = _writer(folder), []
        files: list[str] = []
        for number, items in enumerate(self._in_files(shards)):
            # The writer names a plan's files after the plan's place in the list.
            place = number * self._world_size + self._rank
            plan = writer.prepare_local_plan(SavePlan(items))
            plan = writer.prepare_global_plan([*[SavePlan([])] * place, plan])[-1]
            results += writer.write_data(plan, _Resolver(shards)).wait()
            files += map(str, Path(folder).glob(f"__{place}_*"))
        return WrittenPart(files, pickle.dumps((self._items, results)), on_demand=files)

    def _in_files(self, shards: Mapping[str, Any]) -> list[list[Any]]:
        files: list[list[Any]] = [[]]
        size = 0
        for item in self._items:
            if size >= _FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(item)
            shard = shards[item.index.fqn]
            size += shard.numel() * shard.element_size()
        return files


def write_index(folder: str, notes: Sequence[bytes]) -> None:
    """Write the index of all ranks' shards. PyTorch raises unless they make up whole tensors."""
    items, results = zip(*map(pickle.loads, notes))
    # The planner's data says where each tensor lies in the state, which here is a flat dict.
    plans = [
        SavePlan(own, planner_data={item.index.fqn: (item.index.fqn,) for item in own})
        for own in items
    ]
    _, index = DefaultSavePlanner().create_global_plan(plans)
    _writer(folder).finish(index, list(results))


def _writer(folder: str) -> Any:
    # The snapshot syncs the files later. Copying ahead would use the device from the worker.
    return FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)


def _is_own(tensor: Any, index: int) -> bool:
    """Return whether this rank writes its shard. Ranks with the same shard take turns by index."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if not tensor.numel():
        return not any(coordinate)
    has_turn = all(
        coordinate[dimension] == index % mesh.size(dimension)
        for dimension, placement in enumerate(tensor.placements)
        if placement.is_replicate()
    )
    return has_turn and tensor.detach().to_local().numel() > 0


class _Resolver:
    """Stands in for the planner, which the writer asks for each item's tensor."""

    def __init__(self, shards: Mapping[str, Any]) -> None:
        self._shards = shards

    def resolve_data(self, item: Any) -> Any:
        return self._shards[item.index.fqn]
