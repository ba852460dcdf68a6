"""Turns numbers, arrays, summaries, random generators and containers of them into JSON and back."""

from __future__ import annotations

import copy
import sys
from collections import deque
from itertools import chain, repeat
from typing import Any, Container

import chainer
import numpy as np

from stepsignal.adapters.chainer.weights import is_array, on_host, write_array
from stepsignal.replay.randomness import generator_state, is_generator, set_generator_state

_SUMMARIES = chainer.Summary, chainer.DictSummary
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, list, tuple, set, deque, *_SUMMARIES)
}


def encode(value: Any, arrays: list[Any], skipped: Container[int]) -> Any:
    """Return JSON-safe data, and append the value's arrays. Raise ``TypeError`` for other types."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if is_generator(value):
        return ["generator", generator_state(value)]
    if isinstance(value, chainer.Variable):
        return ["Variable", encode(value.array, arrays, skipped)]
    for name, kind in _KINDS.items():
        if isinstance(value, kind) and id(value) not in skipped:
            content = vars(value) if kind in _SUMMARIES else value
            items = content.items() if isinstance(content, dict) else content
            return [name, [encode(item, arrays, skipped) for item in items]]
    if hasattr(type(value), "is_leaf") and not (value.is_leaf and value.requires_grad):
        name = f"torch:{value.device.type}"  # it is a tensor, and not a trained weight
    elif isinstance(value, (np.ndarray, np.generic)) and value.dtype != object:
        name = "array" if is_array(value) else "scalar"
    else:
        name = "device" if is_array(value) and not isinstance(value, np.ndarray) else ""
    if not name or id(value) in skipped:
        raise TypeError("it is no plain value, or is saved elsewhere")
    arrays.append(on_host(value))
    return [name, len(arrays) - 1]


def decode(data: Any, arrays: list[Any], device: Any, old: Any = None, refill: bool = False) -> Any:
    """Return the value that was encoded, in a container of the same class as ``old``.

    With ``refill`` it goes into ``old`` itself, to which other code may refer.
    """
    if not isinstance(data, list):
        return data
    name, content = data
    if name == "generator":
        set_generator_state(old, content)
        return old
    if name == "Variable":
        variable = old if refill else chainer.Variable()
        variable.array = decode(content, arrays, device)
        return variable
    if name not in _KINDS:
        return _decode_array(name, arrays[content], device, old if refill else None)
    kind = _KINDS[name]
    old = old if isinstance(old, kind) else kind()
    if kind is tuple:
        pairs = zip(content, chain(old, repeat(None)))
        items = [decode(item, arrays, device, one, refill) for item, one in pairs]
        return old if refill else tuple.__new__(type(old), items)  # it may be a named tuple
    made = old if refill else kind() if kind in _SUMMARIES else copy.copy(old)
    target: Any = vars(made) if kind in _SUMMARIES else made
    if isinstance(target, dict):
        named = {decode(key, arrays, device): item for _, (key, item) in content}
        new: Any = {key: decode(one, arrays, device, target.get(key)) for key, one in named.items()}
    else:
        new = [decode(item, arrays, device) for item in content]
    target.clear()
    (target.extend if kind in (list, deque) else target.update)(new)
    return made


def _decode_array(name: str, array: Any, device: Any, target: Any) -> Any:
    if target is not None and name != "scalar" and target.shape == array.shape:
        write_array(target, array)
        return target
    if name.startswith("torch:"):
        return sys.modules["torch"].as_tensor(array, device=name[len("torch:") :])
    return device.send(array) if name == "device" else array[()] if name == "scalar" else array
