"""DTensors in a snapshot: every rank writes its parts, and any number of ranks can load them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Callable

import torch

_MARK = "stepsignal.shard"
_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine")


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor"


def why_unsupported(one: Any) -> str | None:
    parts = one.modules() if isinstance(one, torch.nn.Module) else [one]
    for name in (kind.__name__ for part in parts for kind in type(part).__mro__):
        if name in _UNSUPPORTED:
            return f"no rank holds all that {name} shards; use fully_shard, or its own checkpoints"
    return None


def save(state: Any, path: str) -> Any:
    """Write the DTensors. Return the rest, with a mark in the place of each."""
    from torch.distributed import checkpoint

    found = {}

    def marked(where: tuple[Any, ...], leaf: Any) -> Any:
        if not is_dtensor(leaf):
            return leaf
        found[repr(where)] = leaf
        return {_MARK: repr(where), "shape": list(leaf.shape), "dtype": leaf.dtype}

    rest = _mapped(marked, state, ())
    checkpoint.save(found, checkpoint_id=f"{path}.shards")
    return rest


def load(saved: dict[str, Any], path: str, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the marks of those objects, each sharded as its weight is now."""
    found: dict[str, Any] = {}
    weights = lru_cache(maxsize=None)(lambda name: _weights_of(objects[name]))

    def empty(where: tuple[Any, ...], leaf: Any) -> Any:
        if not (_is_mark(leaf) or is_dtensor(leaf)):
            return leaf
        own = weights(where[0])
        like: Any = own.get(where[1:], own.get(where[1:3]))
        if is_dtensor(leaf):
            return _checked_own_part(leaf, like, path)
        if is_dtensor(like) and list(like.shape) == leaf["shape"]:
            found[leaf[_MARK]] = torch.empty_like(like, dtype=leaf["dtype"])
        else:
            found[leaf[_MARK]] = torch.empty(leaf["shape"], dtype=leaf["dtype"])
        return found[leaf[_MARK]]

    filled = {name: _mapped(empty, saved[name], (name,)) for name in objects}
    if found:
        from torch.distributed import checkpoint

        alone = {} if any(map(is_dtensor, found.values())) else {"no_dist": True}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # that one process loads all
            checkpoint.load(found, checkpoint_id=f"{path}.shards", **alone)
    return {**saved, **filled}


def _checked_own_part(saved: Any, like: Any, path: str) -> Any:
    """Of a rank that has saved alone. It remembers where in the mesh that rank was."""
    is_part = is_dtensor(like) and saved.to_local().shape != saved.shape
    if is_part and saved.device_mesh.get_coordinate() != like.device_mesh.get_coordinate():
        raise ValueError(f"{path} holds only another rank's part of the model")
    return saved


def _weights_of(one: Any) -> dict[tuple[Any, ...], Any]:
    """By where they, or for an optimizer their moments, lie in its state."""
    if hasattr(one, "param_groups"):
        weights = (weight for group in one.param_groups for weight in group["params"])
        return {("state", index): weight for index, weight in enumerate(weights)}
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
