"""Turns values into data that strict JSON gives back unchanged."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepsignal.support import limits

_FLOAT_TAG = "__float__"
_DEEPEST = 100  # a state has levels of its own around the values in it


def encode(value: Any, owner: str, where: str = "", depth: int = 0) -> Any:
    """Return a value as JSON-safe data. ``owner`` and ``where`` name it in an error."""
    if depth > _DEEPEST:
        raise ValueError(
            f"{owner}{where[:60]} holds itself, or is nested over {_DEEPEST} levels deep"
        )
    if isinstance(value, int) and abs(value) > limits.LARGEST_INTEGER:
        raise ValueError(f"{owner}{where} holds {limits.TOO_MANY_DIGITS}, which cannot be saved")
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_TAG: repr(value)}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item, owner, where, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {
            key: encode(item, owner, f"{where}[{key!r}]", depth + 1) for key, item in value.items()
        }
    raise TypeError(
        f"{owner} holds {value!r}{where and ' at '}{where}, which cannot be saved; "
        "use numbers, strings, lists, and dicts with string keys"
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if list(value) == [_FLOAT_TAG]:
        return float(value[_FLOAT_TAG])
    return {key: decode(item) for key, item in value.items()}


def update_in_place(target: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Update a dict, refilling its inner dicts and lists, since the loop may refer to them."""
    for key, new in values.items():
        old = target.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            for gone in old.keys() - new.keys():
                del old[gone]
            update_in_place(old, new)
        elif isinstance(old, list) and isinstance(new, list):
            old[:] = new
        else:
            target[key] = new


def encode_scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    """Encode the real numbers and strings among the values, and leave out all others."""
    scalars = (name for name, value in values.items() if isinstance(value, (int, float, str)))
    return {name: encode(values[name], name) for name in scalars}
