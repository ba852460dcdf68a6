"""Finds the function that holds a value of a given type, importing no unused library."""

from __future__ import annotations

import importlib
import reprlib
from collections.abc import Mapping
from typing import Any, Callable, Sequence

import numpy as np

from stepsignal.arrays import numpy as numpy_arrays
from stepsignal.arrays.pending import Fetch, Pending, Start, UnsupportedValueError
from stepsignal.support import checks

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
_registered: dict[type, Holder] = {}


def register_array_type(
    kind: type, *, copy: Callable[[Any], Any], fetch: Fetch, start: Start | None = None
) -> None:
    """Let instances of ``kind``, which need ``shape`` and ``dtype.itemsize``, be recorded.

    Args:
        copy: Returns a copy that later changes cannot reach, without waiting for the device.
        fetch: Turns a list of such copies into a list of NumPy arrays, with one wait.
        start: For ``overlap``: begins that transfer, and returns the function that completes it.
    """
    checks.instance("kind", kind, type)
    for name, function in (("copy", copy), ("fetch", fetch), ("start", start or fetch)):
        checks.function(name, function)

    def fetch_all(copies: Sequence[Any]) -> list[Any]:
        return _own_arrays(fetch(copies), copies)

    def start_all(copies: Sequence[Any]) -> Callable[[], list[Any]]:
        finish = start(copies) if start else lambda: fetch(copies)
        return lambda: _own_arrays(finish(), copies)

    def hold(array: Any) -> Pending:
        shape = tuple(array.shape)
        nbytes = int(np.prod(shape)) * array.dtype.itemsize
        return Pending(copy(array), shape, nbytes, fetch_all, start_all)

    _registered[kind] = hold
    for known in [known for known in HOLDERS if issubclass(known, kind)]:
        del HOLDERS[known]


def _own_arrays(fetched: Sequence[Any], copies: Sequence[Any]) -> list[Any]:
    if len(fetched) != len(copies):
        raise ValueError(f"fetch was given {len(copies)} arrays, and returned {len(fetched)}")
    return [np.array(array) for array in fetched]


def hold_new_kind(value: Any) -> Any:
    """Hold a value whose type is not in `HOLDERS` yet, and put it there."""
    holder = HOLDERS[type(value)] = _find_holder(type(value))
    return holder(value)


def _find_holder(kind: type) -> Holder:
    for base in kind.__mro__:
        if base in _registered:
            return _registered[base]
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
