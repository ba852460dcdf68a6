"""Copies, restores and checks nested states of tensors and plain data."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Callable, Iterator

import numpy as np
import torch

from stepsignal.adapters.replaying import worst_of


class InPlace:
    """Gives ``state_dict`` and ``load_state_dict`` to a tensor or a dict of tensors and numbers."""

    def __init__(self, name: str, held: Any) -> None:
        self.name, self.held = name, held
        self.check()

    def check(self) -> None:
        for path, leaf in leaves(self.held, self.name):
            if not (leaf is None or isinstance(leaf, (torch.Tensor, int, float, str, np.number))):
                raise TypeError(f"{path} cannot be saved: use a tensor or a number, got {leaf!r}")

    def state_dict(self) -> Any:
        self.check()
        return _own_copy(self.held)

    def load_state_dict(self, saved: Any) -> None:
        with torch.no_grad():
            if isinstance(self.held, torch.Tensor):
                self.held.copy_(saved)
            else:
                _restored(self.held, saved)

    @property
    def is_trained(self) -> bool:
        return any(getattr(leaf, "requires_grad", False) for _, leaf in leaves(self.held, ""))


def _own_copy(value: Any) -> Any:
    """Return the value for saving, with each view cloned.

    For a view, ``torch.save`` would write the whole storage that it is a part of.
    """
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if _is_borrowed(value) else value.detach()
    if isinstance(value, Mapping):
        return {key: _own_copy(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_own_copy, value))
    return value


def _restored(old: Any, saved: Any) -> Any:
    """Return ``saved``, written into the dicts and tensors of ``old`` where that is safe."""
    if isinstance(old, dict) and isinstance(saved, dict):
        old.update({key: _restored(old.get(key), item) for key, item in saved.items()})
        return old
    if isinstance(old, (list, tuple)) and type(saved) is type(old) and len(old) == len(saved):
        return type(old)(map(_restored, old, saved))
    if not (isinstance(old, torch.Tensor) and isinstance(saved, torch.Tensor)):
        return saved
    if old.shape == saved.shape and (old.requires_grad or not _is_borrowed(old)):
        return old.copy_(saved)
    return saved.to(old.device)  # writing into a slice of the data set would change the data


def _is_borrowed(tensor: Any) -> bool:
    """Return whether the tensor is a view of a larger storage, or of memory such as NumPy's."""
    if hasattr(tensor, "to_local"):
        return False
    storage = tensor.untyped_storage()
    return not storage.resizable() or storage.nbytes() != tensor.numel() * tensor.element_size()


def leaves(state: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(state, (Mapping, list, tuple)):
        for key, inner in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from leaves(inner, f"{path}.{key}")
    else:
        yield path, state


def mapped(
    function: Callable[..., Any], state: Any, where: tuple[Any, ...] = (), is_leaf: Any = None
) -> Any:
    """Return a copy of a nested state, with ``function(path, leaf)`` in place of each leaf."""
    if isinstance(state, dict) and not (is_leaf and is_leaf(state)):
        result = copy.copy(state)  # a module's state has attributes too
        for key, item in state.items():
            result[key] = mapped(function, item, (*where, key), is_leaf)
        return result
    if type(state) in (list, tuple):
        items = enumerate(state)
        return type(state)(mapped(function, one, (*where, key), is_leaf) for key, one in items)
    return function(where, state)


def floats_in(state: Any) -> list[Any]:
    tensors = (leaf for _, leaf in leaves(state, "") if torch.is_tensor(leaf))
    return [
        one for one in tensors if one.is_floating_point() and not torch.nn.parameter.is_lazy(one)
    ]


def plain(state: Any) -> Any:
    """Return the state with Python numbers in place of NumPy's scalars.

    A computed learning rate may be such a scalar, and loading one would run code.
    """
    return mapped(lambda where, leaf: leaf.item() if isinstance(leaf, np.generic) else leaf, state)


def find_non_finite(states: Mapping[str, Any]) -> dict[str, float]:
    """Return NaN or an infinity, by path, for each tensor that holds one.

    Only each tensor's minimum and maximum are read. That takes one pass over the tensor, and one
    read of each device.
    """
    extremes: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, state in states.items():
        for path, tensor in leaves(state, name):
            values = _real_values(tensor)
            if values is not None and values.numel():
                extremes[values.device][path] = torch.stack(torch.aminmax(values))
    found = {}
    for of_device in extremes.values():
        pairs = torch.stack([*of_device.values()]).cpu().tolist()
        for path, (low, high) in zip(of_device, pairs):
            if not (math.isfinite(low) and math.isfinite(high)):
                found[path] = worst_of(math.isnan(low) or math.isnan(high), high == math.inf)
    return found


def local_values(leaf: Any) -> Any:
    """Return the part of a tensor that this rank holds, or None if the leaf has no such values."""
    if not isinstance(leaf, torch.Tensor) or torch.nn.parameter.is_lazy(leaf) or leaf.is_meta:
        return None
    tensor = leaf.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _real_values(leaf: Any) -> Any:
    """Return a tensor's local values as dense real floats, or None if it has no floats."""
    tensor = local_values(leaf)
    if tensor is None:
        return None
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        return None
    return tensor.float() if tensor.element_size() == 1 else tensor  # float8 has no reductions
