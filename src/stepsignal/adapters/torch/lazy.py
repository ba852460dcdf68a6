"""Saves and loads the tensors of lazy modules, which have no shape until the first forward pass.

A snapshot from before that pass has a marker in place of each such tensor. A model that is still
lazy stays so when it loads one. A model that has trained goes back to the weights that the pass
gave it, which are copied to the host before the first update. A process that has loaded its weights
never had those, and initialises the module anew.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any, Iterable, Sequence

import torch
from torch.nn.parameter import is_lazy

from stepsignal.adapters.torch.gradients import before_each_update
from stepsignal.adapters.torch.random_state import devices_of, random_state, set_random_state

_MARKER = "stepsignal.lazy"
#: For each lazy module, its tensors' first values by name. One that is still awaited is None.
_FIRST_VALUES: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def watch(modules: Iterable[Any], optimizers: Sequence[Any]) -> None:
    """Have the optimizers keep the first values of the tensors that are lazy now."""
    waiting = []
    for part in (part for module in modules for part in module.modules()):
        names = [name for name, tensor in _own_tensors(part).items() if is_lazy(tensor)]
        if names:
            _FIRST_VALUES[part] = dict.fromkeys(names)
            waiting.append(weakref.ref(part))

    def keep_first_values() -> None:
        waiting[:] = [part for part in waiting if not _keep_first_values(part())]

    for optimizer in optimizers if waiting else ():
        with suppress(AttributeError):  # some wrappers of an optimizer take no hooks
            before_each_update(optimizer, keep_first_values)


def _keep_first_values(part: Any) -> bool:
    """Copy the tensors that have got their values, and return whether no more are awaited."""
    values = {} if part is None else _FIRST_VALUES[part]
    for name in [name for name in values if values[name] is None]:
        tensor = getattr(part, name)
        if not is_lazy(tensor):
            values[name] = tensor.detach().to("cpu", copy=True)
    return all(value is not None for value in values.values())


def mark(state: Any) -> None:
    """Put a marker in place of each lazy tensor in a module's state."""
    state.update({name: _MARKER for name, value in state.items() if is_lazy(value)})


def prepare_load(module: Any, saved: Any) -> None:
    """Put a tensor in place of each marker in a saved state, which the module is about to load."""
    marked = {name for name, value in saved.items() if isinstance(value, str) and value == _MARKER}
    for prefix, part in module.named_modules(remove_duplicate=False):
        tensors = _own_tensors(part)
        keys = {name: f"{prefix}.{name}".lstrip(".") for name in tensors}
        unset = [name for name in tensors if keys[name] in marked]
        if not all(is_lazy(tensors[name]) for name in unset):
            _start_again(part, prefix, unset)
        saved.update({keys[name]: tensors[name] for name in unset})
        for name in tensors.keys() - unset:
            if is_lazy(tensors[name]) and keys[name] in saved:
                _FIRST_VALUES.get(part, {}).pop(name, None)
                if getattr(part, "num_features", None) == 0:
                    # PyTorch leaves it 0 after a load, and an instance norm then refuses its input.
                    part.num_features = len(saved[keys[name]])


def _start_again(part: Any, prefix: str, names: list[str]) -> None:
    """Give these tensors of a module that was lazy the values with which it began to train."""
    tensors, first = _own_tensors(part), _FIRST_VALUES.get(part, {})
    if hasattr(part, "reset_parameters"):
        devices = devices_of(tensors.values())
        before = random_state(devices)
        part.reset_parameters()
        set_random_state(before, devices)
        # A buffer's copy is of no use then, since the first pass had already changed it.
        names = [name for name in names if isinstance(tensors[name], torch.nn.Parameter)]
    elif any(first.get(name) is None for name in names):
        raise ValueError(
            f"the snapshot is from before {prefix or 'the model'} had its first forward pass; load "
            f"it into a newly made model, or give {type(part).__name__} a reset_parameters method"
        )
    for name in names:
        if first.get(name) is not None:
            tensors[name].detach().copy_(first[name])


def _own_tensors(part: Any) -> dict[str, Any]:
    return dict((*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)))
