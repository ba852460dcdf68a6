"""DTensors in a snapshot: every rank writes its parts, and any number of ranks can load them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Callable

import torch

from stepsignal.adapters.torch.loading import reader_of_shards
from stepsignal.adapters.torch.states import InPlace, leaves

_MARK = "stepsignal.shard"
_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine", "DeepSpeedOptimizer")


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def is_spread(value: Any) -> bool:
    return is_dtensor(value) and bool(value.device_mesh.size() > 1)


def tensors_of(one: Any) -> list[Any]:
    """Those of a module, an optimizer or an `InPlace`. It calls no other rank."""
    if isinstance(one, torch.nn.Module):
        if any(hasattr(type(part), "unshard") for part in one.modules()):
            return [*one.state_dict().values()]  # an evaluation leaves whole weights in their place
        return [*one.parameters(), *one.buffers()]
    if hasattr(one, "param_groups"):
        return [weight for group in one.param_groups for weight in group["params"]]
    return [leaf for _, leaf in leaves(one.held, "")] if isinstance(one, InPlace) else []


def has_dtensors(one: Any) -> bool:
    return any(map(is_dtensor, tensors_of(one)))


def why_unsupported(one: Any) -> str | None:
    parts = one.modules() if isinstance(one, torch.nn.Module) else [one]
    for name in (kind.__name__ for part in parts for kind in type(part).__mro__):
        if name in _UNSUPPORTED:
            return refusal(name)
    sizes = {tensor.device_mesh.size() for tensor in tensors_of(one) if is_dtensor(tensor)}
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


def is_under_zero(one: Any) -> bool:
    """DeepSpeed marks the weights of which it keeps a partitioned copy, also outside its engine."""
    weights = one.parameters() if isinstance(one, torch.nn.Module) else ()
    return any(hasattr(each, "ds_shape") or hasattr(each, "get_full_hp_param") for each in weights)


def refusal(name: str) -> str:
    return f"no rank holds all that {name} shards; use fully_shard, or its own checkpoints"


def save(state: Any, path: str) -> Any:
    """Write the DTensors. Return the rest, with a mark in the place of each."""
    from torch.distributed import checkpoint

    found = {}

    def marked(where: tuple[Any, ...], leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        found[repr(where)] = _summed(leaf)
        return {_MARK: repr(where), "shape": list(leaf.shape), "dtype": leaf.dtype}

    rest = _mapped(marked, state, ())
    checkpoint.save(found, checkpoint_id=f"{path}.shards")
    return rest


def unspread(state: Any) -> Any:
    """A DTensor on one rank alone is saved as a plain tensor, which any mesh can take."""

    def plain(where: tuple[Any, ...], leaf: Any) -> Any:
        return leaf.to_local() if is_dtensor(leaf) and not is_spread(leaf) else leaf

    return _mapped(plain, state, ())


def load(saved: dict[str, Any], path: str, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the marks of those entries, each tensor sharded as its object's weight is now."""
    found: dict[str, Any] = {}
    weights = lru_cache(maxsize=None)(lambda name: _weights_of(objects[name]))

    def like(where: tuple[Any, ...]) -> Any:
        own = weights(where[0])
        return own.get(where[1:], own.get(where[1:3], own.get(where[2:])))

    def from_parts(where: tuple[Any, ...], leaf: Any) -> Any:
        if _is_mark(leaf):
            return found.setdefault(leaf[_MARK], _empty(leaf["shape"], leaf["dtype"], like(where)))
        return _checked_own_part(leaf, like(where), path) if is_dtensor(leaf) else leaf

    def from_whole(where: tuple[Any, ...], leaf: Any) -> Any:
        weight = like(where)
        if not (torch.is_tensor(leaf) and is_dtensor(weight)):
            return leaf
        is_count = where[-1] == "step" or 0 == leaf.ndim != weight.ndim
        return leaf if is_count else _distributed(leaf, weight)

    filled = {}
    for name, one in objects.items():
        if _has_parts(saved[name]):
            filled[name] = _mapped(from_parts, saved[name], (name,))
        elif has_dtensors(one):
            filled[name] = _mapped(from_whole, saved[name], (name,))
    if found:
        from torch.distributed import checkpoint

        alone = {} if any(map(is_dtensor, found.values())) else {"no_dist": True}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that one process loads all
            checkpoint.load(found, storage_reader=reader_of_shards(f"{path}.shards"), **alone)
    return {**saved, **filled}


def _has_parts(state: Any) -> bool:
    found: list[bool] = []
    _mapped(lambda where, leaf: found.append(_is_mark(leaf) or is_dtensor(leaf)), state, ())
    return any(found)


def _empty(shape: list[int], dtype: Any, like: Any) -> Any:
    if is_dtensor(like) and list(like.shape) == shape:
        return torch.empty_like(like, dtype=dtype)
    whole = torch.empty(shape, dtype=dtype)
    return _distributed(whole, like) if is_dtensor(like) else whole


def _distributed(whole: Any, like: Any) -> Any:
    """What has another shape than its weight, such as a factored moment, is on every rank."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    mesh, whole = like.device_mesh, whole.to(like.device_mesh.device_type)
    if whole.shape != like.shape:
        return DTensor.from_local(whole, mesh)
    return distribute_tensor(whole, mesh, like.placements)


def _summed(tensor: Any) -> Any:
    """A pending sum has no place in the whole that a rank could write its term to."""
    from torch.distributed.tensor import Replicate

    places = tuple(Replicate() if one.is_partial() else one for one in tensor.placements)
    return tensor if places == tensor.placements else tensor.redistribute(placements=places)


def _checked_own_part(saved: Any, like: Any, path: str) -> Any:
    """Of a rank that has saved alone. It remembers where in the mesh that rank was."""
    if not is_dtensor(like):
        return saved
    then, now = saved.device_mesh, like.device_mesh
    if then.shape != now.shape:
        raise ValueError(f"{path} holds one of {then.size()} parts, and there are {now.size()} now")
    if saved.to_local().shape != saved.shape and then.get_coordinate() != now.get_coordinate():
        raise ValueError(f"{path} holds only another rank's part of the model")
    return saved


def _weights_of(one: Any) -> dict[tuple[Any, ...], Any]:
    """By where they, or for an optimizer their moments, lie in its state."""
    if hasattr(one, "param_groups"):
        return {("state", index): weight for index, weight in enumerate(tensors_of(one))}
    found: dict[tuple[Any, ...], Any] = {}
    _mapped(found.setdefault, one.state_dict(), ())
    return found


def _is_mark(value: Any) -> bool:
    return isinstance(value, dict) and _MARK in value


def _mapped(function: Callable[..., Any], state: Any, where: tuple[Any, ...]) -> Any:
    if isinstance(state, dict) and not _is_mark(state):
        mapped = copy.copy(state)  # a module's state has attributes too
        for key, one in state.items():
            mapped[key] = _mapped(function, one, (*where, key))
        return mapped
    if type(state) in (list, tuple):
        return type(state)(_mapped(function, one, (*where, n)) for n, one in enumerate(state))
    return function(where, state)
