"""Finds the function that holds a value of a given type, importing no unused library."""

from __future__ import annotations

import importlib
import reprlib
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from stepsignal.arrays import numpy as numpy_arrays
from stepsignal.arrays.pending import Pending, UnsupportedValueError

Holder = Callable[[Any], Any]

# The top-level package that defines a type -> the module here that knows it.
_LIBRARIES = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "tensorflow": "tensorflow",
    "mindspore": "mindspore",
    "chainer": "chainer",
}
_BUILT_IN: dict[type, Holder] = {
    np.ndarray: numpy_arrays.hold,
    np.generic: numpy_arrays.hold,
    int: int,
    float: float,
    complex: complex,
    str: str.__str__,  # str() of an enum member would give its name
}


def hold_new_kind(value: Any) -> Any:
    """Hold a value whose type is not in `HOLDERS` yet, and put it there."""
    holder = HOLDERS[type(value)] = _find_holder(type(value))
    return holder(value)


def _find_holder(kind: type) -> Holder:
    for base, built_in in _BUILT_IN.items():
        if issubclass(kind, base):
            return built_in
    for base in kind.__mro__:
        library = _LIBRARIES.get(base.__module__.partition(".")[0])
        if library is not None:
            module = importlib.import_module(f"stepsignal.arrays.{library}")
            holder: Holder | None = module.holder_for(kind)
            return holder or _refuse
    return _refuse


def _refuse(value: Any) -> None:
    if isinstance(value, Mapping):  # the caller flattens it; its repr would read the device
        raise UnsupportedValueError("a mapping")
    if isinstance(value, (list, tuple)):
        remedy = "stack it into one array, or give each item a name"
    elif value is None:
        remedy = "leave the name out when it has no value"
    else:
        remedy = "record a number, a boolean, a string or an array"
    raise UnsupportedValueError(f"{reprlib.repr(value)} of type {type(value).__name__}; {remedy}")


#: ``HOLDERS[type(value)](value)`` is a Python scalar, a read-only array or a `Pending`.
HOLDERS: dict[type, Holder] = {
    Pending: lambda held: held,
    bool: bool,
    np.float32: float,
    np.float64: float,
}
