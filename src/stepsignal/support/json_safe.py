"""Values as data that strict JSON gives back unchanged."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_FLOAT_TAG = "__float__"


def encode(value: Any, owner: str, where: str = "") -> Any:
    if isinstance(value, (np.generic, np.ndarray)):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_TAG: repr(value)}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [encode(item, owner, where) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: encode(item, owner, f"{where}[{key!r}]") for key, item in value.items()}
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


def encode_scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays and complex numbers are left out."""
    scalars = (name for name, value in values.items() if isinstance(value, (int, float, str)))
    return {name: encode(values[name], name) for name in scalars}
