"""Saves and loads DTensors. Every rank writes its parts, and any number of ranks can load them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from stepsignal.adapters.torch.loading import reader_of_shards
from stepsignal.adapters.torch.states import InPlace, leaves, mapped

_PLACEHOLDER = "stepsignal.shard"
_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine", "DeepSpeedOptimizer")


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def is_spread(value: Any) -> bool:
    return is_dtensor(value) and bool(value.device_mesh.size() > 1)


def tensors_of(owner: Any) -> list[Any]:
    """Return the tensors of a module, an optimizer or an `InPlace`, without calling other ranks."""
    if isinstance(owner, torch.nn.Module):
        if any(hasattr(type(part), "unshard") for part in owner.modules()):
            # After an evaluation, FSDP leaves unsharded weights in place of the parameters.
            return [*owner.state_dict().values()]
        return [*owner.parameters(), *owner.buffers()]
    if hasattr(owner, "param_groups"):
        return [weight for group in owner.param_groups for weight in group["params"]]
    return [leaf for _, leaf in leaves(owner.held, "")] if isinstance(owner, InPlace) else []


def has_dtensors(owner: Any) -> bool:
    return any(map(is_dtensor, tensors_of(owner)))


def why_unsupported(owner: Any) -> str | None:
    parts = owner.modules() if isinstance(owner, torch.nn.Module) else [owner]
    for name in (kind.__name__ for part in parts for kind in type(part).__mro__):
        if name in _UNSUPPORTED:
            return refusal(name)
    sizes = {tensor.device_mesh.size() for tensor in tensors_of(owner) if is_dtensor(tensor)}
    if (
        sizes
        and torch.distributed.is_initialized()
        and min(sizes) < torch.distributed.get_world_size()
    ):
        return (
            "some DTensors lie on a mesh of only some ranks, as in a pipeline, so the ranks "
            "could load each other's weights; put them on a mesh of all ranks, or give each rank "
            "a tracker without a group and a path with {rank}"
        )
    return None


def is_under_zero(owner: Any) -> bool:
    """Return whether DeepSpeed's ZeRO keeps a partitioned copy of this module's weights.

    DeepSpeed sets attributes on such weights, so this also works outside its engine.
    """
    weights = owner.parameters() if isinstance(owner, torch.nn.Module) else ()
    return any(
        hasattr(weight, "ds_shape") or hasattr(weight, "get_full_hp_param") for weight in weights
    )


def refusal(name: str) -> str:
    return f"no rank holds all that {name} shards; use fully_shard, or its own checkpoints"


def folder_of(path: str) -> str:
    """Return the folder of the DTensors that belong to the model's file at ``path``."""
    return f"{path}.shards"


def split(state: Any) -> tuple[Any, dict[str, Any]]:
    """Return the state with a placeholder instead of each DTensor, and the DTensors by name."""
    found = {}

    def replaced(where: tuple[Any, ...], leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        found[repr(where)] = _summed(leaf)
        return {_PLACEHOLDER: repr(where), "shape": list(leaf.shape), "dtype": leaf.dtype}

    return mapped(replaced, state), found


def unspread(state: Any) -> Any:
    """Return the state with each single-rank DTensor as a plain tensor, which any mesh can load."""
    return mapped(
        lambda where, leaf: leaf.to_local() if is_dtensor(leaf) and not is_spread(leaf) else leaf,
        state,
    )


def load(saved: dict[str, Any], path: str, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``saved`` with the placeholders in the entries for ``objects`` replaced by tensors.

    Each tensor is sharded in the way that the matching weight of its object is in this run.
    """
    found: dict[str, Any] = {}
    weights = lru_cache(maxsize=None)(lambda name: _weights_of(objects[name]))

    def like(where: tuple[Any, ...]) -> Any:
        by_path = weights(where[0])
        return by_path.get(where[1:], by_path.get(where[1:3], by_path.get(where[2:])))

    def from_parts(where: tuple[Any, ...], leaf: Any) -> Any:
        if _is_placeholder(leaf):
            return found.setdefault(
                leaf[_PLACEHOLDER], _empty(leaf["shape"], leaf["dtype"], like(where))
            )
        return _checked_own_part(leaf, like(where), path) if is_dtensor(leaf) else leaf

    def from_whole(where: tuple[Any, ...], leaf: Any) -> Any:
        weight = like(where)
        if not (torch.is_tensor(leaf) and is_dtensor(weight)):
            return leaf
        is_count = where[-1] == "step" or (leaf.ndim == 0 and weight.ndim != 0)
        return leaf if is_count else _distributed(leaf, weight)

    filled = {}
    for name, owner in objects.items():
        stored = leaves(saved[name], "")
        if any(where.endswith(_PLACEHOLDER) or is_dtensor(leaf) for where, leaf in stored):
            filled[name] = mapped(from_parts, saved[name], (name,), _is_placeholder)
        elif has_dtensors(owner):
            filled[name] = mapped(from_whole, saved[name], (name,))
    if found:
        from torch.distributed import checkpoint

        options = {} if any(map(is_dtensor, found.values())) else {"no_dist": True}
        with warnings.catch_warnings():
            # PyTorch warns that a single process is loading everything.
            warnings.filterwarnings("ignore", "torch.distributed is")
            checkpoint.load(found, storage_reader=reader_of_shards(folder_of(path)), **options)
    return {**saved, **filled}


def _empty(shape: list[int], dtype: Any, like: Any) -> Any:
    if is_dtensor(like) and list(like.shape) == shape:
        return torch.empty_like(like, dtype=dtype)
    whole = torch.empty(shape, dtype=dtype)
    return _distributed(whole, like) if is_dtensor(like) else whole


def _distributed(whole: Any, like: Any) -> Any:
    """Return the whole tensor as a DTensor that is sharded as the weight ``like`` is.

    A tensor of another shape than its weight, such as a factored moment, is replicated instead.
    """
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, whole = like.device_mesh, whole.to(like.device_mesh.device_type)
    if whole.shape != like.shape:
        return DTensor.from_local(whole, mesh)
    return distribute_tensor(whole, mesh, like.placements)


def _summed(tensor: Any) -> Any:
    """Return the DTensor with any pending sum across ranks carried out.

    A rank's term of such a sum is no slice of the whole tensor, so it could not be written.
    """
    from torch.distributed.tensor import Replicate

    placements = tuple(
        Replicate() if placement.is_partial() else placement for placement in tensor.placements
    )
    return tensor if placements == tensor.placements else tensor.redistribute(placements=placements)


def _checked_own_part(saved: Any, like: Any, path: str) -> Any:
    """Return a DTensor that one rank saved by itself, after checking that it fits this rank.

    The saved tensor remembers where in the mesh that rank was.
    """
    if not is_dtensor(like):
        return saved
    saved_mesh, mesh = saved.device_mesh, like.device_mesh
    if saved_mesh.shape != mesh.shape:
        raise ValueError(
            f"{path} holds one of {saved_mesh.size()} parts, and there are {mesh.size()} now"
        )
    if (
        saved.to_local().shape != saved.shape
        and saved_mesh.get_coordinate() != mesh.get_coordinate()
    ):
        raise ValueError(f"{path} holds only another rank's part of the model")
    return saved


def _weights_of(owner: Any) -> dict[tuple[Any, ...], Any]:
    """Return an object's weights by their paths in its state.

    For an optimizer, the path is that of the weight's moments.
    """
    if hasattr(owner, "param_groups"):
        return {("state", index): weight for index, weight in enumerate(tensors_of(owner))}
    found: dict[tuple[Any, ...], Any] = {}
    mapped(found.setdefault, owner.state_dict())
    return found


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and _PLACEHOLDER in value
