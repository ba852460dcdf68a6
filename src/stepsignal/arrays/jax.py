"""Holds JAX arrays. Dispatch is asynchronous even on the CPU, so none is read at once."""

from __future__ import annotations

import warnings
from collections import defaultdict
from operator import itemgetter
from typing import Any, Callable, Sequence

import jax
import numpy as np

from stepsignal.arrays import protocols
from stepsignal.arrays.pending import (
    Pending,
    Stacked,
    Started,
    UnsupportedValueError,
    items_of,
    size_of,
)

# Arrays are immutable, but the caller may donate this one's buffer to the next step.
_copy = jax.jit(lambda array: jax.numpy.copy(_require_reduced(array)))
# A call that JAX refuses takes milliseconds, so the shardings that it has refused are remembered.
_outside_mesh: set[Any] = set()
_unstackable: set[tuple[Any, ...]] = set()
_SCALAR_BYTES = 8  # near enough for the limit on a window's size


def _require_reduced(array: Any) -> Any:
    """Return the array, or refuse it if it is unreduced.

    Only compiled functions call this, so that the check costs nothing at each step.
    """
    sharding = getattr(array.aval, "sharding", None)
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise UnsupportedValueError("an unreduced array; sum its parts with jax.reshard first")
    return array


def on_its_devices(function: Callable[[Any], Any], array: Any) -> Any:
    """Return ``function(array)``, leaving the current mesh if the array lies outside it.

    ``jax.set_mesh`` forbids work on an array that is committed to other devices.
    """
    if not (_outside_mesh and array.sharding in _outside_mesh and _is_under_mesh()):
        try:
            return function(array)
        except ValueError:
            if not _is_under_mesh():
                raise
    with jax.set_mesh(None):
        result = function(array)
    _outside_mesh.add(array.sharding)
    return result


def _is_under_mesh() -> bool:
    return hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty


def holder_for(kind: type) -> Any:
    if issubclass(kind, jax.core.Tracer):
        return _refuse_traced
    if kind.__name__ == "PRNGKeyArray":
        return _refuse_key
    if kind is getattr(jax, "Ref", None):
        return _hold_ref
    if hasattr(kind, "aval"):
        return hold
    if issubclass(kind, jax.Array):
        warnings.warn(
            f"each array is read at once, with a wait: JAX {jax.__version__} lacks Array.aval",
            stacklevel=2,
        )
        return protocols.holder_for(kind)
    return None


def hold(array: Any) -> Pending:
    """Copy an array on its device.

    A scalar takes as few calls as it can. After a step the caches are cold, and on the CPU the
    step's own threads compete with this one.
    """
    if not (_outside_mesh or array.aval.shape):
        try:
            copy = _copy(array)
            if type(copy) is type(array):
                return Pending(copy, (), _SCALAR_BYTES, _fetch, _start)
        except (RuntimeError, ValueError):
            pass  # the general path leaves the mesh, or names the problem
    if array.aval.shape and not (array.is_fully_addressable or array.is_fully_replicated):
        raise UnsupportedValueError("an array spread over several processes; reduce it first")
    try:
        return _to_pending(on_its_devices(_copy, array), array)
    except (RuntimeError, ValueError):
        if not array.is_deleted():
            raise
    raise UnsupportedValueError("a deleted array; record it before its buffer is donated")


def _hold_ref(ref: Any) -> Any:
    try:
        array = on_its_devices(itemgetter(...), ref)
    except (RuntimeError, ValueError) as error:
        raise UnsupportedValueError(f"a Ref that cannot be read ({error})") from error
    return holder_for(type(array))(array)


def hold_batch(arrays: list[Any], expects_numbers: bool) -> tuple[Any, int] | None:
    """Copy all the scalars in one compiled call, and any other arrays one by one.

    The scalars' dtypes are examined only when that call is compiled.
    """
    if len(arrays) == 1 or (_unstackable and _shardings(arrays) in _unstackable):
        return None
    held, nbytes, stacked_count = list(arrays), 0, 0
    try:
        for indices, stack in _stack_scalars(*arrays).items():
            whole = _to_pending(stack, arrays[0])
            if len(indices) == len(arrays):
                return Stacked(whole), whole.nbytes
            nbytes, stacked_count = nbytes + whole.nbytes, stacked_count + len(indices)
            for index, item in zip(indices, items_of(whole)):
                held[index] = item
        for index, array in enumerate(arrays if stacked_count < len(arrays) else ()):
            if held[index] is array:
                held[index] = hold(array)
                nbytes += size_of(held[index])
    except (RuntimeError, ValueError, TypeError) as error:
        if isinstance(error, ValueError) and not any(array.is_deleted() for array in arrays):
            _unstackable.add(_shardings(arrays))
        return None  # they are on different devices, or `hold` can name the one that is wrong
    return held, nbytes


def _shardings(arrays: list[Any]) -> tuple[Any, ...]:
    return tuple(array.sharding for array in arrays)


def _stacks_by_dtype(*arrays: Any) -> dict[tuple[int, ...], Any]:
    """Stack the scalars of each dtype, and return the stacks keyed by their arguments' indices."""
    by_dtype = defaultdict(list)
    for index, array in enumerate(arrays):
        if not array.ndim:
            by_dtype[array.dtype].append(index)
    return {
        tuple(indices): jax.numpy.stack([_require_reduced(arrays[index]) for index in indices])
        for indices in by_dtype.values()
    }


_stack_scalars = jax.jit(_stacks_by_dtype)


def _to_pending(copy: Any, original: Any) -> Pending:
    if type(copy) is not type(original) and isinstance(copy, jax.core.Tracer):
        _refuse_traced(copy)  # a real array, but recorded from inside a traced function
    aval = copy.aval
    nbytes = aval.dtype.itemsize * (aval.size if aval.shape else 1)
    return Pending(copy, aval.shape, nbytes, _fetch, _start)


def _refuse_traced(array: Any) -> None:
    raise UnsupportedValueError(
        "a traced value; return it from the jitted function and record it outside"
    )


def _refuse_key(array: Any) -> None:
    raise UnsupportedValueError("a random key; record jax.random.key_data(key)")


def _fetch(arrays: Sequence[Any]) -> list[Any]:
    finish, _ = _start(arrays)
    return finish()


def _start(arrays: Sequence[Any]) -> Started:
    """Start each array's copy. It follows the work that computes the array, and no later work."""
    if jax.default_backend() != "cpu":  # there, NumPy reads the array's own memory
        with jax.transfer_guard_device_to_host("allow"):
            for array in arrays:
                array.copy_to_host_async()

    def finish() -> list[Any]:
        with jax.transfer_guard_device_to_host("allow"):
            return [*map(np.array, arrays)]

    return finish, lambda: all(array.is_ready() for array in reversed(arrays))
