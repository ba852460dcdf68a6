"""Finds the function that holds a value of a given type, importing no unused library."""

from __future__ import annotations

import importlib
import reprlib
from collections.abc import Mapping
from typing import Any, Callable, Iterable, List, Optional, Sequence, Tuple

import numpy as np

from stepsignal.arrays import numpy as numpy_arrays
from stepsignal.arrays import protocols
from stepsignal.arrays.pending import Deferred, Fetch, Pending, Started, UnsupportedValueError
from stepsignal.support import checks

Holder = Callable[[Any], Any]
#: Holds a list of values in few calls. It returns the held values and their size in bytes, or None
#: if they must be held one by one. Its second argument says whether the same names gave plain
#: numbers in the preceding rows.
BatchHolder = Callable[[List[Any], bool], Optional[Tuple[Any, int]]]

# Maps the top-level package that defines a type to the module here that holds its values.
_LIBRARIES = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "tensorflow": "tensorflow",
    "mindspore": "mindspore",
    "chainer": "chainer",
    "chainerx": "chainer",
    "cupy": "cupy",
}
_BUILT_IN: dict[type, Holder] = {
    np.ndarray: numpy_arrays.hold,
    np.generic: numpy_arrays.hold,
    int: int,
    float: float,
    complex: complex,
    str: str.__str__,  # str() of an enum member would give its name
    Deferred: lambda held: held,
}
_registered: dict[type, Holder] = {}


def register_array_type(
    kind: type,
    *,
    copy: Callable[[Any], Any],
    fetch: Fetch,
    start: Callable[[Sequence[Any]], Callable[[], list[Any]] | Started] | None = None,
) -> None:
    """Let instances of ``kind``, which need ``shape`` and ``dtype.itemsize``, be recorded.

    Args:
        copy: Returns a copy that later changes cannot reach, without waiting for the device.
        fetch: Turns a list of such copies into a list of NumPy arrays, with one wait.
        start: Begins that transfer without waiting, and returns the function that completes it.
            It may return a pair instead: that function, and one that says whether the transfer
            is done. A window that the clock closes then does not wait for these arrays.
    """
    checks.instance("kind", kind, type)
    for name, function in (("copy", copy), ("fetch", fetch), ("start", start or fetch)):
        checks.function(name, function)

    def fetch_all(copies: Sequence[Any]) -> list[Any]:
        return _copy_fetched(fetch(copies), copies)

    def start_all(copies: Sequence[Any]) -> Started:
        started = start(copies) if start else lambda: fetch(copies)
        finish, is_done = (started, None) if callable(started) else started
        return lambda: _copy_fetched(finish(), copies), is_done

    def hold(array: Any) -> Pending:
        shape = tuple(array.shape)
        nbytes = int(np.prod(shape)) * array.dtype.itemsize
        return Pending(copy(array), shape, nbytes, fetch_all, start_all)

    _registered[kind] = hold
    for known in [known for known in HOLDERS if issubclass(known, kind)]:
        del HOLDERS[known]
        BATCH_HOLDERS.pop(known, None)
        NUMBER_READERS.pop(known, None)


def _copy_fetched(fetched: Sequence[Any], copies: Sequence[Any]) -> list[Any]:
    """Return copies of what a user's ``fetch`` returned, after checking that none is missing."""
    if len(fetched) != len(copies):
        raise ValueError(f"fetch was given {len(copies)} arrays, and returned {len(fetched)}")
    return [np.array(array) for array in fetched]


def hold(value: Any) -> Any:
    """Return the value as a Python scalar, a read-only array or a `Deferred`."""
    if type(value) in HOLDERS or is_array_or_scalar(type(value)):
        return HOLDERS[type(value)](value)
    remedy = (
        "record a number, a boolean, a string or an array; "
        "for an array of another library, use register_array_type"
    )
    if value is None:
        remedy = "leave the name out when it has no value"
    # The repr of a mapping would wait for the arrays in it.
    shown = "a mapping" if isinstance(value, Mapping) else reprlib.repr(value)
    raise UnsupportedValueError(f"{shown} of type {type(value).__name__}; {remedy}")


def is_array_or_scalar(kind: type) -> bool:
    """Return whether values of this type can be held. If so, add its holder to `HOLDERS`."""
    if kind not in HOLDERS and kind not in (list, tuple, type(None)):
        holder = _find_holder(kind)
        if holder is not None:
            HOLDERS[kind] = holder
    return kind in HOLDERS


def _find_holder(kind: type) -> Holder | None:
    """Return the holder for a type, or None. Add its batch holder, if any, to `BATCH_HOLDERS`."""
    for base in kind.__mro__:
        if base in _registered:
            return _registered[base]
    for base, built_in in _BUILT_IN.items():
        if issubclass(kind, base):
            return built_in
    if issubclass(kind, Mapping):
        return None
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package == "keras" and base.__name__ == "Variable":
            return _hold_keras_variable
        if package in _LIBRARIES:
            module = importlib.import_module(f"stepsignal.arrays.{_LIBRARIES[package]}")
            holder: Holder | None = module.holder_for(kind)
            if hasattr(module, "hold_batch") and holder is module.hold:
                BATCH_HOLDERS[kind] = module.hold_batch
            if hasattr(module, "read_numbers") and holder is module.hold:
                NUMBER_READERS[kind] = module.read_numbers
            return holder
    return protocols.holder_for(kind)  # type: ignore[no-any-return]


def _hold_keras_variable(variable: Any) -> Any:
    try:
        array = variable.value
    except TypeError:
        raise UnsupportedValueError(
            "a Keras variable whose value JAX has taken for the time of fit; "
            "reach it through tracker.native"
        ) from None
    return hold(array)


#: The holder of each type of array or scalar that has been seen so far.
HOLDERS: dict[type, Holder] = {
    **{kind: kind for kind in (bool, int, float, complex)},
    np.float32: float,
    np.float64: float,
}
BATCH_HOLDERS: dict[type, BatchHolder] = {}
#: Functions that read values which are expected to be scalars on the host, or else return None.
NUMBER_READERS: dict[type, Callable[[Iterable[Any]], list[Any] | None]] = {}
